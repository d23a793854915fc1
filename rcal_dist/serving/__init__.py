"""A finished model at work: predictions, and its forms for other runtimes."""
