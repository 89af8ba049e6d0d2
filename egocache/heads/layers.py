"""Layers and losses that heads share. None lets padding or a batch's other rows change a result."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from egocache.cache_schema.dataset import Stream, UtteranceDataset

WINDOW_FRAMES = 900  # 30 s

_STATISTICS_UTTERANCES = 2000
_MOST_KEPT_LOGITS = 1 << 22  # plain products keep a layer's logits for the backward pass; the fused kernel keeps none


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the steps of [batch, steps, ...] where `mask` [batch, steps] is true; 0 if there are none."""
    mask = mask.reshape(*mask.shape, *[1] * (values.ndim - 2))
    return values.where(mask, 0).sum(dim=1) / mask.sum(dim=1).clamp(min=1)


def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    """The focal loss of each element (Lin et al., 2017). `alpha` weighs the positives."""
    log_right = nn.functional.logsigmoid(logits * (2 * labels - 1))
    log_wrong = nn.functional.logsigmoid(logits * (1 - 2 * labels))
    return -(labels * alpha + (1 - labels) * (1 - alpha)) * (gamma * log_wrong).exp() * log_right


def hold_on_frames(stream: Stream, frame_count: int) -> Stream:
    """Gives a stream of 30 Hz or less one step for each frame: the latest step at or before that frame."""
    frames = torch.arange(frame_count, device=stream.frame.device).repeat(len(stream.frame), 1)
    step = torch.searchsorted(stream.frame.where(stream.valid, frame_count), frames, right=True) - 1
    step = step.clamp(min=0)
    places = step + stream.values.shape[1] * torch.arange(len(step), device=step.device)[:, None]
    values = stream.values.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, step.shape)
    return Stream(values, stream.present.gather(1, step), stream.valid.gather(1, step), frames)


def pool_on_frames(values: Tensor, frame: Tensor, valid: Tensor, frame_count: int) -> Tensor:
    """The mean of the steps that begin in each frame: [batch, steps, dim] to [batch, frames, dim]."""
    # A product, unlike scatter_add, gives the same result on every run on a GPU.
    weights = (frame[:, None] == torch.arange(frame_count, device=frame.device)[:, None]) & valid[:, None]
    return (weights.to(values.dtype) @ values).to(values.dtype) / weights.sum(dim=2, keepdim=True).clamp(min=1)


class Windows:
    """Cuts utterances into consecutive windows of 30 s, each a row of a larger batch, and joins the results again.

    Attention over windows costs time in proportion to an utterance's length, and needs positions for 30 s only.
    """

    def __init__(self, frames: Tensor) -> None:
        self._batch_size, self._frame_count = frames.shape
        self._count = math.ceil(self._frame_count / WINDOW_FRAMES)

    def split(self, steps: Tensor, length: int = WINDOW_FRAMES) -> Tensor:
        """[batch, steps, ...] to [batch * windows, at most `length`, ...]. `length` is the steps in 30 s."""
        if self._count == 1:
            return steps[:, :length]
        padding = (0, 0) * (steps.ndim - 2) + (0, self._count * length - steps.shape[1])
        return nn.functional.pad(steps, padding).reshape(-1, length, *steps.shape[2:])

    def keys(self, valid: Tensor, length: int = WINDOW_FRAMES) -> Tensor:
        """Splits a mask for attention. A window past an utterance's end keeps one key, so that it stays finite."""
        return nn.functional.pad(self.split(valid, length)[:, 1:], (1, 0), value=True)

    def first_frames(self, device: torch.device) -> Tensor:
        """[batch * windows, 1]: the frame of its utterance at which each window begins."""
        return WINDOW_FRAMES * torch.arange(self._count, device=device).repeat(self._batch_size)[:, None]

    def join(self, steps: Tensor) -> Tensor:
        """[batch * windows, frames, ...] back to [batch, frames, ...]."""
        return steps.reshape(self._batch_size, -1, *steps.shape[2:])[:, : self._frame_count]


class Standardise(nn.Module):
    """Gives each feature of a role zero mean and unit variance. `Head.fit` fits it on the training split."""

    mean: Tensor
    scale: Tensor

    def __init__(self, role: str, width: int) -> None:
        super().__init__()
        self.role = role
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, data: UtteranceDataset) -> None:
        count, total, squares = 0, np.zeros(len(self.mean)), np.zeros(len(self.mean))
        for example in data.examples[:: len(data) // _STATISTICS_UTTERANCES + 1]:
            features = data.read(self.role, example)
            values = features.values[features.present].astype(np.float64)
            count += len(values)
            total += values.sum(axis=0)
            squares += np.square(values).sum(axis=0)
        if count:
            deviation = np.sqrt((squares / count - np.square(total / count)).clip(min=0))
            self.mean.copy_(torch.from_numpy(total / count))
            self.scale.copy_(torch.from_numpy(np.where(deviation > 1e-4, deviation, 1)))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean).div_(self.scale)


def attend(query: Tensor, key: Tensor, value: Tensor, valid: Tensor) -> Tensor:
    """Scaled dot-product attention on [batch, heads, steps, dim], to the keys that are `valid` [batch, steps]."""
    valid = valid[:, None, None, :]
    if not (query.is_cpu and query.dtype == torch.bfloat16):
        return nn.functional.scaled_dot_product_attention(query, key, value, valid)
    # A CPU's fused kernel is slower in bfloat16 than in float32, and plain products beat both while they are small.
    if query.shape[:3].numel() * key.shape[2] > _MOST_KEPT_LOGITS:
        with torch.autocast("cpu", enabled=False):
            return nn.functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), valid)
    logits = (query * query.shape[-1] ** -0.5) @ key.mT
    has_key = valid.any(dim=-1, keepdim=True)  # without one, the fused kernel gives zeros
    return (logits.add_((valid | ~has_key).to(logits.dtype).log()).softmax(dim=-1) @ value) * has_key


class Attention(nn.Module):
    """Multi-head attention (Eq. 17 of EgoAdapt) with pre-normalisation and a residual connection."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.output = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))

    def forward(self, queries: Tensor, context: Tensor | None, valid: Tensor) -> Tensor:
        """`valid` [batch, steps] masks the context, which is the queries themselves if None."""
        normed = self.norm(queries)
        projected = self.query(normed), *self.key_value(normed if context is None else context).chunk(2, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in projected)
        attended = attend(query, key, value, valid)
        return queries + self.output(attended.transpose(1, 2).flatten(2))


class SelfAttentionBlock(nn.Module):
    """One transformer layer: self-attention, then a feed-forward network."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.attention = Attention(width, heads, dropout)
        wide = nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), *wide, nn.Dropout(dropout))
        self.norm = nn.LayerNorm(width)

    def forward(self, steps: Tensor, valid: Tensor) -> Tensor:
        steps = self.attention(steps, None, valid)
        return self.norm(steps + self.feed_forward(steps))
