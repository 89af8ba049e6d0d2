"""Readers of dataset layouts, one module each, with `recognises(path)` and `read(path)`."""
