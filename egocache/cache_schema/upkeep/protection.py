"""Moving to `garbage`."""

from egocache.cache_schema.upkeep.garbage import protect

__all__ = ["protect"]
