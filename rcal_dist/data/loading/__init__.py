"""Reading a dataset's images in a reproducible order, ahead of their use."""
