"""Compares what a stage gives in reduced precision with what it gives in float32."""

import math
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any, TypeVar, cast

import numpy as np

from egocache.cache_schema.entry import Steps
from egocache.pipeline.stage.detection import Detection
from egocache.support.arrays import Array

Output = TypeVar("Output")

# The largest `difference` that counts as agreement. For embeddings, 0.05 is a cosine of 0.999, and 0.1 of 0.995.
TOLERANCES = {"float16": 0.05, "bfloat16": 0.05, "int8": 0.1}
_TEXT_WEIGHT = 0.25  # one token that flips can change the rest of its utterance


def in_memory(output: Output) -> Output:
    """A stage's output with its generators run to their ends, so that it can be read twice."""
    if isinstance(output, Detection):
        return cast(Output, output._replace(steps=list(output.steps)))
    return cast(Output, list(output)) if isinstance(output, Iterator) else output


def difference(reduced: object, exact: object) -> float | None:
    """How far two outputs' `values` are apart: the rows' mean distance, as a share of the exact rows' mean length.

    It is infinite if the reduced values are not finite or have other steps. It is None if there is nothing to judge
    by: no steps, no words, only zeros, or values that are not finite in float32 either.
    """
    ours, theirs = (list(_values_in(output)) for output in (reduced, exact))
    if [rows.shape for rows in ours] != [rows.shape for rows in theirs]:
        return math.inf
    if not sum(rows.size for rows in theirs):
        return None
    left, right = np.concatenate(ours), np.concatenate(theirs)
    if right.dtype.kind in "OUT":
        heard, said = (" ".join(texts.flat).split() for texts in (left, right))
        return _TEXT_WEIGHT * (1 - SequenceMatcher(a=heard, b=said, autojunk=False).ratio()) if heard or said else None
    left, right = (rows.astype(float).reshape(len(rows), -1) for rows in (left, right))
    distance, length = (float(np.linalg.norm(rows, axis=1).mean()) for rows in (left - right, right))
    if not 0 < length < math.inf:
        return None
    return distance / length if math.isfinite(distance) else math.inf


def _values_in(output: Any) -> Iterator[Array]:
    """The unmasked rows of `values` in each piece of what `encode`, `compute` or `detect` returned."""
    if isinstance(output, Steps):
        yield from _values_in({**output.columns, "present": output.present})
    elif isinstance(output, Mapping):
        # An `UtteranceStage` names its windows' arrays as it likes.
        values = np.atleast_1d(output["values"] if "values" in output else next(iter(output.values()), []))
        yield values[np.broadcast_to(np.asarray(output.get("present", True), bool), len(values))]
    else:
        for piece in output.steps if isinstance(output, Detection) else output:
            yield from _values_in(piece)
