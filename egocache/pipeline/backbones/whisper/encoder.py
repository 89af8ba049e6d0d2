"""Whisper's encoder on single utterances, each as if zero-padded to 30 s.

The padding cannot be cut, as speech attends to it. It can be thinned: a few of its steps are kept, and attention
weighs each as the number of steps that it stands for.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import gelu
from torch.nn.utils.rnn import pad_sequence

from egocache.pipeline.backbones.kernels import Block, linear_with, speed_up_linears
from egocache.pipeline.backbones.runtime import Runtime, to_numpy
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform
from egocache.support.arrays import Array

_WINDOW_STEPS = 1500
_STEP_SAMPLES = 320
WINDOW_SAMPLES = _WINDOW_STEPS * _STEP_SAMPLES
_RINGING_STEPS = 5  # this far into the padding, the spectrogram and convolutions have become constant
_DENSE_PADDING_STEPS = 25  # never thinned
_RAMP_STEPS = 160  # after those, the stride grows to its full size over this many


class WhisperEncoder:
    def __init__(
        self, encoder: Any, weights: Path, runtime: Runtime, padding_stride: int, precision: str, layer: int = -1
    ) -> None:
        """Takes over transformers' encoder. `layer` counts as its `hidden_states` do: only the last is normalised."""
        if 0 < layer < len(encoder.layers):
            encoder.layers, encoder.layer_norm = encoder.layers[:layer], nn.Identity()
        encoder.layers = nn.ModuleList(map(_block, encoder.layers))
        speed_up_linears(runtime.prepare(encoder), weights, precision, runtime)
        self.network = encoder
        self._log_mel = transformers.WhisperFeatureExtractor(feature_size=encoder.config.num_mel_bins)
        self._runtime, self._stride = runtime, padding_stride
        # Encoders with equal identities give the same steps.
        self.identity = weights.resolve(), len(encoder.layers), padding_stride, runtime.precision

    def __call__(self, waveforms: Sequence[Waveform]) -> list[Array]:
        """[steps, width] for each waveform: the steps that hold sound, without those of the padding."""
        return without_padding(self._encode(waveforms, max(map(_step_count, waveforms))), waveforms)

    def whole_windows(self, waveforms: Sequence[Waveform]) -> tuple[Tensor, Tensor]:
        """For the decoder: all tokens [batch, tokens, width], and the steps that each stands for [batch, tokens]."""
        if self._runtime.device.type == "cpu":  # one window at a time stays in its cache
            tokens = pad_sequence([self._encode([each], _WINDOW_STEPS)[0] for each in waveforms], batch_first=True)
        else:
            tokens = self._encode(waveforms, _WINDOW_STEPS)
        weights = [_thin(_step_count(waveform), self._stride)[1] for waveform in waveforms]
        return tokens, self._runtime.upload(pad_sequence(weights, batch_first=True))

    def _encode(self, waveforms: Sequence[Waveform], token_count: int) -> Tensor:
        """The first `token_count` of the steps that thinning keeps."""
        device = self._runtime.device
        lengths = list(map(_step_count, waveforms))
        computed_steps = min(max(lengths) + _RINGING_STEPS, _WINDOW_STEPS)
        mel = self._log_mel(
            list(waveforms),
            sampling_rate=SAMPLE_RATE_HZ,
            max_length=computed_steps * _STEP_SAMPLES,
            return_tensors="pt",
            device=str(device),
        ).input_features.to(device)

        kept, weights = zip(*(_thin(length, self._stride) for length in lengths), strict=True)
        positions = self._runtime.upload(pad_sequence(list(kept), batch_first=True))  # [batch, tokens]
        bias = None if self._stride == 1 else _bias(pad_sequence(list(weights), batch_first=True), self._runtime)

        with self._runtime.inference():
            hidden = self._embed(mel, positions)
            *layers, last = self.network.layers
            for layer in layers:
                hidden = layer(hidden, bias=bias)
            return self.network.layer_norm(last(hidden, token_count, bias))

    def _embed(self, mel: Tensor, positions: Tensor) -> Tensor:
        """The input of the first layer at `positions`, from a spectrogram that stops a little way into the padding.

        Later padding repeats the last step but one. The last differs, as its convolutions reach past the edge.
        """
        steps = gelu(self.network.conv2(gelu(self.network.conv1(mel)))).transpose(1, 2)
        edge = steps.shape[1] - 1
        source = torch.where(positions == _WINDOW_STEPS - 1, edge, positions.clamp(max=edge - 1))
        # The float32 position table starts a float32 residual stream; in bfloat16 some steps are ruined.
        return steps.take_along_dim(source[..., None], dim=1) + self.network.embed_positions.weight[positions]


def without_padding(steps: Tensor, waveforms: Sequence[Waveform]) -> list[Array]:
    """Each waveform's steps without its padding. They are copied, so that the padding can be freed."""
    counts = list(map(_step_count, waveforms))
    return [row[:count].copy() for row, count in zip(to_numpy(steps[:, : max(counts)]), counts, strict=True)]


def _step_count(waveform: Waveform) -> int:
    return math.ceil(len(waveform) / _STEP_SAMPLES)


def _thin(length: int, stride: int) -> tuple[Tensor, Tensor]:
    """The positions to keep, and how many steps each stands for. Speech attends most to the nearest padding."""
    dense = min(length + _DENSE_PADDING_STEPS, _WINDOW_STEPS)
    edges = list(range(dense + 1))
    while edges[-1] < _WINDOW_STEPS:
        gap = min(2 + (stride - 1) * (edges[-1] - dense) // _RAMP_STEPS, stride)
        edges.append(min(edges[-1] + gap, _WINDOW_STEPS))
    counts = torch.tensor(edges).diff()
    return torch.tensor(edges[:-1]) + counts // 2, counts.float()


def _bias(weights: Tensor, runtime: Runtime) -> Tensor:
    """From tokens' weights [batch, tokens], what to add to attention's logits. Weight 0 masks a token.

    To itself a token counts once, since steps attend to themselves far more than to their neighbours. Counted
    in full, it fails to become one of the attention sinks that Whisper forms in the padding, and steps of
    speech turn into sinks in its place.
    """
    bias = runtime.upload(weights.log()).to(runtime.dtype)[:, None].repeat(1, weights.shape[1], 1)
    bias.diagonal(dim1=1, dim2=2).zero_()
    return bias


def _block(layer: Any) -> Block:
    attention = layer.self_attn
    query, key, value = attention.q_proj, attention.k_proj, attention.v_proj
    weight = torch.cat([query.weight, key.weight, value.weight])
    bias = torch.cat([query.bias, torch.zeros_like(query.bias), value.bias])  # the keys have none
    return Block(
        project=nn.Sequential(layer.self_attn_layer_norm, linear_with(weight, bias)),
        head_count=attention.num_heads,
        after_attention=attention.out_proj,
        feed_forward=nn.Sequential(layer.final_layer_norm, layer.fc1, layer.activation_fn, layer.fc2),
    )
