"""The metrics log in a run's folder, and its delivery to MLflow."""
