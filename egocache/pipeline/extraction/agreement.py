"""Being moved."""

from egocache.pipeline.extraction.worker import TOLERANCES, difference

__all__ = ["TOLERANCES", "difference"]
