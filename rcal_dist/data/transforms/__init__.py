"""From an image to the views that a model sees."""
