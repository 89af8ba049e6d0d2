"""Whisper's encoder on single utterances, each as if zero-padded to 30 s."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from egocache.cache_schema.sealed import Array
from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform
from egocache.support.errors import InputError

_WINDOW_STEPS = 1500
_STEP_SAMPLES = 320
_RINGING_STEPS = 5  # this far into the padding, the spectrogram and convolutions have become constant
_DENSE_PADDING_STEPS = 25  # never thinned


class WhisperEncoder:
    def __init__(self, folder: Path, runtime: Runtime) -> None:
        transformers.logging.disable_progress_bar()
        model, report = transformers.WhisperModel.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
        if missing := [key for key in report["missing_keys"] if key.startswith("encoder.")]:
            raise InputError(f"{folder} lacks Whisper weights, such as {missing[0]}. Name a whole model.")
        self._encoder = runtime.prepare(model.encoder)
        self._log_mel = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
        self._runtime = runtime

    def __call__(self, waveforms: Sequence[Waveform], padding_stride: int) -> list[Array]:
        """[steps, width] for each waveform: the steps that hold sound, without those of the padding."""
        device = self._runtime.device
        lengths = [math.ceil(len(waveform) / _STEP_SAMPLES) for waveform in waveforms]
        computed_steps = min(max(lengths) + _RINGING_STEPS, _WINDOW_STEPS)
        mel = self._log_mel(
            list(waveforms),
            sampling_rate=SAMPLE_RATE_HZ,
            max_length=computed_steps * _STEP_SAMPLES,
            return_tensors="pt",
            device=str(device),
        ).input_features.to(device)

        kept, weights = zip(*(_thin(length, padding_stride) for length in lengths), strict=True)
        positions = pad_sequence(list(kept), batch_first=True).to(device)  # [batch, tokens]
        # A token's log weight in attention lets it stand for its dropped neighbours; weight 0 masks it.
        log_weights = pad_sequence(list(weights), batch_first=True).log().to(device)[:, None, None, :]
        bias = None if padding_stride == 1 else log_weights.to(self._runtime.dtype)

        with self._runtime.inference():
            hidden = self._embed(mel, positions)
            *layers, last = self._encoder.layers
            for layer in layers:
                hidden = _apply(layer, hidden, bias, hidden.shape[1])
            output = to_numpy(self._encoder.layer_norm(_apply(last, hidden, bias, max(lengths))))
        return [steps[:length] for steps, length in zip(output, lengths, strict=True)]

    def _embed(self, mel: Tensor, positions: Tensor) -> Tensor:
        """Padding beyond `mel` repeats its last step but one; the very last step feels the window's edge."""
        steps = gelu(self._encoder.conv2(gelu(self._encoder.conv1(mel)))).transpose(1, 2)
        edge = steps.shape[1] - 1
        source = torch.where(positions == _WINDOW_STEPS - 1, edge, positions.clamp(max=edge - 1))
        # The float32 position table starts a float32 residual stream; in bfloat16 some steps are ruined.
        return steps.take_along_dim(source[..., None], dim=1) + self._encoder.embed_positions.weight[positions]


def _thin(length: int, stride: int) -> tuple[Tensor, Tensor]:
    """The positions to keep, and how many steps each stands for."""
    dense = min(length + _DENSE_PADDING_STEPS, _WINDOW_STEPS)
    starts = torch.cat([torch.arange(dense), torch.arange(dense, _WINDOW_STEPS, stride)])
    counts = starts.diff(append=torch.tensor([_WINDOW_STEPS]))
    return starts + counts // 2, counts.float()


def _apply(layer: Any, hidden: Tensor, bias: Tensor | None, query_count: int) -> Tensor:
    """One encoder layer, for the first `query_count` tokens only."""
    attention = layer.self_attn
    normed = layer.self_attn_layer_norm(hidden)
    query, key, value = (
        projected.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        for projected in (
            attention.q_proj(normed[:, :query_count]),
            attention.k_proj(normed),
            attention.v_proj(normed),
        )
    )
    attended = scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)
    hidden = hidden[:, :query_count] + attention.out_proj(attended)
    return hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
