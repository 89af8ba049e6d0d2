"""Moving to `batching`."""

from egocache.heads.batching import in_memory_if_small

__all__ = ["in_memory_if_small"]
