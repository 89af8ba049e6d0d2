"""WavLM, wav2vec 2.0 or HuBERT on single utterances."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import nn

from egocache.pipeline.backbones.model_config import loading
from egocache.pipeline.backbones.pretrained import load_pretrained
from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform
from egocache.support.arrays import Array

_STEP_SAMPLES = 320
_FIRST_STEP_SAMPLES = 400  # the convolutions are not padded, and need this many for one step


class WaveformEncoder:
    def __init__(self, files: Mapping[str, Path], runtime: Runtime, layer: int) -> None:
        used = ("feature_", "encoder.")  # not the embedding that masks steps in training
        model = load_pretrained(transformers.AutoModel, files["weights"], used)
        if 0 < layer < len(model.encoder.layers):
            model.encoder.layers = model.encoder.layers[:layer]
            if model.config.do_stable_layer_norm:  # such a model normalises after its last layer
                model.encoder.layer_norm = nn.Identity()
        with loading(files["preprocessor"]):
            self._normalise = transformers.Wav2Vec2FeatureExtractor.from_json_file(files["preprocessor"])
        # Rounding would build up in the residual stream, so it stays in float32.
        model.encoder.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
        self._model, self._runtime = runtime.prepare(model), runtime

    def __call__(self, waveform: Waveform) -> Array:
        """Steps [ceil(samples / 320), width]. It takes no batch, as the base models would normalise over its padding.

        The last step or two, which the convolutions do not reach, repeat the one before.
        """
        samples = self._normalise(waveform, sampling_rate=SAMPLE_RATE_HZ).input_values[0]
        samples = np.pad(samples, (0, max(_FIRST_STEP_SAMPLES - len(samples), 0)))
        with self._runtime.inference():
            steps = to_numpy(self._model(torch.from_numpy(samples)[None].to(self._runtime.device)).last_hidden_state[0])
        return steps[np.arange(math.ceil(len(waveform) / _STEP_SAMPLES)).clip(max=len(steps) - 1)]
