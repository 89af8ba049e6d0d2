"""Moving to `garbage`."""

from platformdirs import user_cache_path

from egocache.cache_schema.upkeep.garbage import predictions_root

__all__ = ["predictions_root", "user_cache_path"]
