"""Backbones, the classifier, and their files."""
