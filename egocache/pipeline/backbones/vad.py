"""Silero VAD: the probability of speech in each 32 ms of sound.

The package supplies the weights and is never imported, as that sets torch to one thread for the whole process. Its own
model also takes one step per call, where this one takes a whole waveform.
"""

from collections.abc import Callable

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from egocache.pipeline.backbones.weights import SILERO_VAD
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform
from egocache.support.arrays import Array

STEP_SAMPLES = 512
STEP_S = STEP_SAMPLES / SAMPLE_RATE_HZ
_CONTEXT_SAMPLES = 64
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}


class VoiceDetector:
    """Runs Silero VAD on the CPU in float32. The network is too small to gain from anything else."""

    def __init__(self) -> None:
        self._weights = load_file(SILERO_VAD.files()["vad"])
        self._lstm = nn.LSTM(128, 128).eval()
        cell = {name: tensor for name, tensor in self._weights.items() if name.startswith("lstm_cell.")}
        self._lstm.load_state_dict({f"{name.removeprefix('lstm_cell.')}_l0": tensor for name, tensor in cell.items()})

    def __call__(self, waveform: Waveform) -> Array:
        """16 kHz mono [samples] to [ceil(samples / 512)]."""
        return self.listener()(waveform) if len(waveform) else np.zeros(0, np.float32)

    def listener(self) -> Callable[[Waveform], Array]:
        """A function to call on consecutive pieces of a long sound. All but the last must be whole steps long."""
        context, state = torch.zeros(_CONTEXT_SAMPLES), None

        def hear(piece: Waveform) -> Array:
            nonlocal context, state
            with torch.inference_mode(), torch.autocast("cpu", enabled=False):
                padded = functional.pad(torch.tensor(piece, dtype=torch.float32), (0, -len(piece) % STEP_SAMPLES))
                samples = torch.cat([context, padded])
                context = samples[-_CONTEXT_SAMPLES:]
                steps = samples.unfold(0, _CONTEXT_SAMPLES + STEP_SAMPLES, STEP_SAMPLES)
                hidden, state = self._lstm(self._encode(steps), state)
                return self._convolve("final_conv", hidden.relu()[..., None]).sigmoid().flatten().numpy()

        return hear

    def _encode(self, steps: Tensor) -> Tensor:
        """[step, 576] to [step, 128]."""
        mirrored = functional.pad(steps[:, None], (0, _CONTEXT_SAMPLES), "reflect")
        features = torch.hypot(*self._convolve("stft_conv", mirrored, stride=128).chunk(2, dim=1))
        for name, stride in _STRIDES.items():
            features = self._convolve(name, features, stride, padding=1).relu()
        return features[..., 0]

    def _convolve(self, name: str, inputs: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        return functional.conv1d(inputs, weight, bias, stride, padding)
