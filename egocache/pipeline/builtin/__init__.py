"""The built-in stages: one module each, named after the stage."""
