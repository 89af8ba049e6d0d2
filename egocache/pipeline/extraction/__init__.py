"""Computes the entries that a cache lacks: a `request` goes to the `planner`, and its jobs to the `runner`."""
