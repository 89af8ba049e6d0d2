"""The built-in heads: one module each, named after the head."""
