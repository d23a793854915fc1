"""Datasets: making them, and reading them in a reproducible order."""
