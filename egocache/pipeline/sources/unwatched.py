"""Moving to `ingest`."""

from egocache.pipeline.sources.ingest import watch_every_dataset

__all__ = ["watch_every_dataset"]
