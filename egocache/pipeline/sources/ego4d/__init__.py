"""Readers of Ego4D's download, its test set and the baseline's prepared files."""
