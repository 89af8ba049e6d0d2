"""Moving to `base`."""

from egocache.pipeline.sources.base import NOTICE_FILE

__all__ = ["NOTICE_FILE"]
