"""Settings that several backbones share, and a transformers model's config.json. None of it imports torch."""

import json
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import Field

from egocache.pipeline.backbones.weights import hub_file
from egocache.support.errors import InputError
from egocache.support.markers import Exact, FormerDefault, FullPrecision

Layer = Annotated[int, Field(description="The layer whose output is kept, from 1; -1 is the last")]
FastPrecision = Annotated[
    Literal["int8", "fast", "auto", "float32"],
    Field(description="`auto` is the device's fastest float. `fast` adds int8 on a CPU with VNNI, and `int8` on any"),
    FormerDefault("auto"),
    Exact("auto"),
    FullPrecision("float32"),
]


def read_config(model: str, model_types: Collection[str], sizes: Collection[str], example: str) -> dict[str, Any]:
    """The config of a model of one of these types, in which each of `sizes` is a positive integer."""
    path = hub_file(model, "config.json")
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}). Restore it, or download the model again.") from None
    if not isinstance(config, dict) or str(config.get("model_type")) not in model_types:
        raise InputError(f"'{model}' is not a {' or '.join(model_types)} model, going by {path}. Try {example}.")
    for size in sizes:
        if not isinstance(config.get(size), int) or config[size] < 1:
            raise InputError(f"{path} has no valid '{size}'. Restore it, or download the model again.")
    return config


def check_layer(layer: int, layer_count: int, model: str) -> None:
    if layer != -1 and not 1 <= layer <= layer_count:
        raise InputError(f"'{model}' has no layer {layer}. Choose from 1 to {layer_count}, or -1 for the last.")
