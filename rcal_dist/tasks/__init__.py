"""What is trained: one file for each method, built from tensors and settings."""
