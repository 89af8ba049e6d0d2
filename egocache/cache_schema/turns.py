"""Moving to `views`."""

from egocache.cache_schema.views import TURNS, WEARER, Turns

__all__ = ["TURNS", "WEARER", "Turns"]
