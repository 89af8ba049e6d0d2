"""From sound to text with Whisper: greedy, without timestamps, and safe from repetition loops."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from egocache.pipeline.backbones.kernels import linear_with, pack_linears
from egocache.pipeline.backbones.model_config import load_pretrained, loading
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.backbones.vad import VoiceDetector
from egocache.pipeline.backbones.whisper.encoder import WINDOW_SAMPLES, WhisperEncoder, without_padding
from egocache.pipeline.media.audio import SAMPLE_RATE_HZ, Waveform
from egocache.support.arrays import Array

_TOKENS_PER_S = 25  # fast speech in a script that takes several tokens for a letter; English needs about 5
_SPARE_TOKENS = 16
_LOOP_TOKENS = 16  # people do say "yeah" three times: a loop is this long as well
_LOOP_REPEATS = 3
# The detector's mean over 128 ms. Single steps will not do, as it starts with a spike on any sudden sound.
_VOICE_STEPS = 4
_MIN_VOICE = 0.4
# Whisper takes some accented English for Welsh or German, but seldom by this margin once it has a few seconds.
_ODDS_FOR_ENGLISH = 5


class Transcriber:
    """Whisper answers silence and noise with words, so it is given only sound that has a voice."""

    def __init__(self, files: Mapping[str, Path], runtime: Runtime, padding_stride: int, precision: str) -> None:
        model = load_pretrained(transformers.WhisperModel, files["weights"])
        self.encoder = WhisperEncoder(model.encoder, files["weights"], runtime, padding_stride, precision)
        with loading(files["tokenizer"]):
            self._tokenizer = Tokenizer.from_file(str(files["tokenizer"]))
        with loading(files["generation"]):
            rules = json.loads(files["generation"].read_bytes())
            self._start, self._end = rules["decoder_start_token_id"], rules["eos_token_id"]
            self._never = [*rules["suppress_tokens"], *range(self._end + 1, model.config.vocab_size)]
            self._never_first = list(rules["begin_suppress_tokens"])
            # An English-only model has tokens for neither language nor task.
            self.languages = {token.strip("<|>"): number for token, number in rules.get("lang_to_id", {}).items()}
            self._task = [rules["task_to_id"]["transcribe"]] if self.languages else []
            self._task.append(rules["no_timestamps_token_id"])

        vocabulary = linear_with(model.decoder.embed_tokens.weight, None)
        self._decoder = pack_linears(runtime.prepare(model.decoder))
        self._vocabulary = pack_linears(runtime.prepare(nn.Sequential(vocabulary)))
        self._runtime, self._detector = runtime, VoiceDetector()

    def __call__(self, waveforms: Sequence[Waveform], language: str) -> list[tuple[str, Array | None]]:
        """Each waveform's text and the encoder's steps; without a voice, neither. `language` is a code, or `auto`."""
        voiced = {index: waveform for index, waveform in enumerate(waveforms) if self._has_voice(waveform)}
        heard = {}
        if speech := list(voiced.values()):
            windows = self.encoder.whole_windows(speech)
            languages = self._languages_of(*windows) if language == "auto" else [language] * len(speech)
            texts = self._texts(*windows, [len(waveform) / SAMPLE_RATE_HZ for waveform in speech], languages)
            heard = dict(zip(voiced, zip(texts, without_padding(windows[0], speech), strict=True), strict=True))
        return [heard.get(index, ("", None)) for index in range(len(waveforms))]

    def language_of(self, waveforms: Sequence[Waveform]) -> str:
        """English, unless the first 30 s of the waveforms that have a voice are clearly in another language."""
        if not (voiced := list(filter(self._has_voice, waveforms))):
            return "en"
        window = self.encoder.whole_windows([np.concatenate(voiced)[:WINDOW_SAMPLES]])
        return self._languages_of(*window, _ODDS_FOR_ENGLISH)[0]

    def _has_voice(self, waveform: Waveform) -> bool:
        return bool(np.convolve(self._detector(waveform), np.ones(_VOICE_STEPS)).max() >= _MIN_VOICE * _VOICE_STEPS)

    def _languages_of(self, windows: Tensor, weights: Tensor, english_odds: float = 1) -> list[str]:
        """The language of each of the encoder's `whole_windows`. English counts `english_odds` times."""
        if not self.languages:
            return ["en"] * len(windows)
        codes = list(self.languages)
        with self._runtime.inference():
            decoding = Decoding(self._decoder, windows.to(self._runtime.dtype), weights)
            start = torch.full((len(windows), 1), self._start, device=windows.device)
            logits = self._vocabulary(decoding.after(start))[:, list(self.languages.values())].float()
            logits[:, codes.index("en")] += math.log(english_odds)
        return [codes[index] for index in logits.argmax(-1).tolist()]

    def _texts(self, windows: Tensor, weights: Tensor, durations_s: list[float], languages: list[str]) -> list[str]:
        """The text of each window. A row leaves the batch when its text ends, so a long one slows no other."""
        spoken = [[self.languages[code]] if self.languages else [] for code in languages]
        prompts = torch.tensor([[self._start, *each, *self._task] for each in spoken], device=windows.device)
        longest = self._decoder.config.max_target_positions - 2 - len(self._task)
        limits = [min(_SPARE_TOKENS + math.ceil(seconds * _TOKENS_PER_S), longest) for seconds in durations_s]
        written: list[list[int]] = [[] for _ in limits]
        with self._runtime.inference():
            decoding = Decoding(self._decoder, windows.to(self._runtime.dtype), weights)
            logits = self._vocabulary(decoding.after(prompts))
            logits[:, self._never_first] = -math.inf
            rows = list(range(len(written)))
            while True:
                logits[:, self._never] = -math.inf
                tokens = logits.argmax(-1, keepdim=True)
                going = [
                    place
                    for place, (row, token) in enumerate(zip(rows, tokens[:, 0].tolist(), strict=True))
                    if token != self._end and extend(written[row], token) and len(written[row]) < limits[row]
                ]
                if not going:
                    return [text.strip() for text in self._tokenizer.decode_batch(written)]
                if len(going) < len(rows):
                    decoding.keep(torch.tensor(going, device=tokens.device))
                    rows, tokens = [rows[place] for place in going], tokens[going]
                logits = self._vocabulary(decoding.after(tokens))


def extend(tokens: list[int], token: int) -> bool:
    """Append a token. If that completes a loop, cut the loop back to its first round and return False."""
    tokens.append(token)
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        repeats = max(_LOOP_REPEATS, math.ceil(_LOOP_TOKENS / period))
        if tokens[-1 - period] == token and tokens[-period * repeats :] == tokens[-period:] * repeats:
            del tokens[-period * (repeats - 1) :]
            return False
    return True


class Decoding:
    """One batch in progress, on thinned windows. transformers' own loop cannot weigh their tokens.

    It keeps each layer's keys and values, as [2, batch, heads, tokens, dim].
    """

    def __init__(self, decoder: Any, windows: Tensor, weights: Tensor) -> None:
        """Attention counts each token of `windows` [batch, tokens, width] `weights` [batch, tokens] times."""
        self._decoder = decoder
        self._bias = weights.log().to(windows.dtype)[:, None, None]
        self._of_sound = [_keys_and_values(layer.encoder_attn, windows) for layer in decoder.layers]
        self._of_text = [each[..., :0, :] for each in self._of_sound]

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows of the batch."""
        self._bias = self._bias[rows]
        self._of_sound, self._of_text = (
            [each.index_select(1, rows) for each in kind] for kind in (self._of_sound, self._of_text)
        )

    def after(self, tokens: Tensor) -> Tensor:
        """Takes the next tokens [batch, count], and gives the last one's state [batch, width]."""
        known, count = self._of_text[0].shape[-2], tokens.shape[1]
        is_earlier = torch.ones(count, known + count, dtype=torch.bool, device=tokens.device).tril(known)
        hidden = self._decoder.embed_tokens(tokens) + self._decoder.embed_positions.weight[known : known + count]
        for index, layer in enumerate(self._decoder.layers):
            normed = layer.self_attn_layer_norm(hidden)
            self._of_text[index] = torch.cat([self._of_text[index], _keys_and_values(layer.self_attn, normed)], dim=-2)
            hidden += _attend(layer.self_attn, normed, self._of_text[index], is_earlier)
            hidden += _attend(
                layer.encoder_attn, layer.encoder_attn_layer_norm(hidden), self._of_sound[index], self._bias
            )
            hidden += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        return self._decoder.layer_norm(hidden[:, -1])


def _by_head(attention: Any, projected: Tensor) -> Tensor:
    return projected.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)


def _keys_and_values(attention: Any, hidden: Tensor) -> Tensor:
    return torch.stack([_by_head(attention, project(hidden)) for project in (attention.k_proj, attention.v_proj)])


def _attend(attention: Any, hidden: Tensor, keys_and_values: Tensor, mask: Tensor) -> Tensor:
    query, (keys, values) = _by_head(attention, attention.q_proj(hidden)), keys_and_values
    return attention.out_proj(scaled_dot_product_attention(query, keys, values, mask).transpose(1, 2).flatten(2))
