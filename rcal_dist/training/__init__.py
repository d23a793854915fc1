"""The training loop, its engines, the optimizer and checkpoints. What is trained is in `tasks`."""
