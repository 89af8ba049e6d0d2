"""Moving to `dataset`."""

from egocache.cache_schema.dataset import Batch, Stream, valid_places

__all__ = ["Batch", "Stream", "valid_places"]
