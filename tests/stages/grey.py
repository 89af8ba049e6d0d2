"""A cheap face stage downstream of `colour`."""

from egocache.cache_schema.recipe import Column
from egocache.pipeline.stage import FaceStage


class Grey(FaceStage):
    upstream = ("colour",)

    def columns(self):
        return {"values": Column.of("float32", feature=1)}

    def encode(self, faces, upstream):
        return {"values": upstream["colour"].columns["values"].mean(axis=1, keepdims=True, dtype="float32")}
