"""Being moved."""

from egocache.pipeline.extraction.job import Task

__all__ = ["Task"]
