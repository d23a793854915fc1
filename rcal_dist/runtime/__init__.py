"""Ranks, the training loop, its engines, checkpoints, signals and tracking."""
