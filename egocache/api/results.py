from egocache.api.scoring import report

__all__ = ["report"]
