"""Settings that several backbones share, and the reading of a model's files. It is cheap to import."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from egocache.pipeline.backbones.weights import hub_file
from egocache.support.errors import InputError
from egocache.support.markers import Exact, FormerDefault, FullPrecision

_RESTORE = "Restore it, or download the model again."

Layer = Annotated[int, Field(description="The layer whose output is kept, from 1; -1 is the last")]
FastPrecision = Annotated[
    Literal["int8", "fast", "auto", "float32"],
    Field(description="`auto` is the device's fastest float. `fast` adds int8 on a CPU with VNNI, and `int8` on any"),
    FormerDefault("auto"),
    Exact("auto"),
    FullPrecision("float32"),
]


@contextmanager
def loading(path: Path, fault: str = "cannot be loaded", advice: str = _RESTORE) -> Iterator[None]:
    """Turn whatever a library raises on a model's files into an `InputError` that names them."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # unpicklers and tokenizers raise nearly anything on a foreign file
        if "out of memory" in str(error):  # a GPU's
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise InputError(f"{path} {fault} ({cause}). {advice}") from None


def read_config(model: str, model_types: Collection[str], sizes: Collection[str], example: str) -> dict[str, Any]:
    """A transformers model's config.json. Its type must be among `model_types`, and its `sizes` must be positive."""
    path = hub_file(model, "config.json")
    with loading(path, "cannot be read as JSON"):
        config = json.loads(path.read_bytes())
    if not isinstance(config, dict) or str(config.get("model_type")) not in model_types:
        raise InputError(f"'{model}' is not a {' or '.join(model_types)} model, going by {path}. Try {example}.")
    for size in sizes:
        if not isinstance(config.get(size), int) or config[size] < 1:
            raise InputError(f"{path} has no valid '{size}'. {_RESTORE}")
    return config


def check_layer(layer: int, layer_count: int, model: str) -> None:
    if layer != -1 and not 1 <= layer <= layer_count:
        raise InputError(f"'{model}' has no layer {layer}. Choose from 1 to {layer_count}, or -1 for the last.")


def load_pretrained(model_class: Any, weights: Path, used: str | tuple[str, ...] = "", **options: object) -> Any:
    """Load a transformers model in float32. A missing tensor is an error, where transformers would make it random.

    Only tensors whose names begin with `used` must be in the file, and a pooler's need not.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the tensors of task heads that we leave out
    try:
        with loading(weights.parent):
            model, report = model_class.from_pretrained(
                weights.parent,
                dtype="float32",
                use_safetensors=weights.suffix == ".safetensors",
                trust_remote_code=False,
                use_kernels=False,  # on a GPU it would download code from the Hub and run it
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # refused below, by name
                **options,
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    unfilled = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    if names := [name for name in unfilled if name.startswith(used) and not name.startswith("pooler.dense.")]:
        raise InputError(
            f"{weights} lacks tensors that fit its config.json, such as {names[0]}. Name a whole model, or download "
            "it again."
        )
    return model
