"""A trained head, and the folder that stores it."""
