"""Loads a transformers model. A tensor that its file lacks is an error, where transformers would make it random."""

from pathlib import Path
from typing import Any

import torch
import transformers

from egocache.pipeline.backbones.model_config import loading
from egocache.support.errors import InputError


def load_pretrained(model_class: Any, weights: Path, used: str | tuple[str, ...] = "", **options: object) -> Any:
    """Load in float32. Only tensors whose names begin with `used` must be in the file, and a pooler's need not."""
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the tensors of task heads that we leave out
    try:
        with loading(weights.parent):
            model, report = model_class.from_pretrained(
                weights.parent,
                dtype=torch.float32,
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
