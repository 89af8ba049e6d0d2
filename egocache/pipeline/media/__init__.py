"""Decoding with PyAV: by timestamp, upright, and in memory that does not grow with the file."""
