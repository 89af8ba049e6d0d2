"""Whisper's text for whole encoder windows: greedy, without timestamps, and safe from repetition loops."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from egocache.pipeline.backbones.kernels import linear_with, pack_linears
from egocache.pipeline.backbones.model_config import loading
from egocache.pipeline.backbones.runtime import Runtime
from egocache.pipeline.backbones.whisper.steps import Decoding

_TOKENS_PER_S = 25  # fast speech in a script that takes several tokens for a letter; English needs about 5
_SPARE_TOKENS = 16
_LOOP_TOKENS = 16  # people do say "yeah" three times: a loop is this long as well
_LOOP_REPEATS = 3


class WhisperDecoder:
    def __init__(self, decoder: Any, files: Mapping[str, Path], runtime: Runtime) -> None:
        with loading(files["tokenizer"]):
            self._tokenizer = Tokenizer.from_file(str(files["tokenizer"]))
        with loading(files["generation"]):
            rules = json.loads(files["generation"].read_bytes())
            self._start, self._end = rules["decoder_start_token_id"], rules["eos_token_id"]
            self._never = [*rules["suppress_tokens"], *range(self._end + 1, decoder.config.vocab_size)]
            self._never_first = list(rules["begin_suppress_tokens"])
            # An English-only model has tokens for neither language nor task.
            self._languages = {token.strip("<|>"): number for token, number in rules.get("lang_to_id", {}).items()}
            self._task = [rules["task_to_id"]["transcribe"]] if self._languages else []
            self._task.append(rules["no_timestamps_token_id"])

        vocabulary = linear_with(decoder.embed_tokens.weight, None)
        self._decoder = pack_linears(runtime.prepare(decoder))
        self._vocabulary = pack_linears(runtime.prepare(nn.Sequential(vocabulary)))
        self._runtime = runtime

    @property
    def languages(self) -> list[str]:
        return list(self._languages) or ["en"]

    def language_probabilities(self, window: Tensor, weights: Tensor) -> dict[str, float]:
        """How likely each language is, for a batch of one from the encoder's `whole_windows`."""
        if not self._languages:
            return {"en": 1.0}
        with self._runtime.inference():
            decoding = Decoding(self._decoder, window.to(self._runtime.dtype), weights)
            logits = self._vocabulary(decoding.after(self._tokens([self._start], 1)))[0]
            probabilities = logits[list(self._languages.values())].float().softmax(-1)
        return dict(zip(self._languages, probabilities.tolist(), strict=True))

    def __call__(
        self, windows: Tensor, weights: Tensor, durations_s: Sequence[float], language: str | None
    ) -> list[str]:
        """The text of each of the encoder's `whole_windows`. With no `language`, each takes its likeliest.

        A row leaves the batch when its text ends, so a long one does not slow the others.
        """
        longest = self._decoder.config.max_target_positions - 2 - len(self._task)
        limits = [min(_SPARE_TOKENS + math.ceil(seconds * _TOKENS_PER_S), longest) for seconds in durations_s]
        written: list[list[int]] = [[] for _ in limits]
        with self._runtime.inference():
            decoding = Decoding(self._decoder, windows.to(self._runtime.dtype), weights)
            logits = self._prompt(decoding, len(written), language)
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

    def _prompt(self, decoding: Decoding, row_count: int, language: str | None) -> Tensor:
        """The logits that follow the tokens for the start, the language and the task."""
        allowed = [number for code, number in self._languages.items() if language in (None, code)]
        start, languages, task = (self._tokens(each, row_count) for each in ([self._start], allowed, self._task))
        if len(allowed) < 2:
            return self._vocabulary(decoding.after(torch.cat([start, languages, task], dim=1)))
        logits = self._vocabulary(decoding.after(start))
        likeliest = languages.gather(1, logits.gather(1, languages).argmax(1, keepdim=True))
        return self._vocabulary(decoding.after(torch.cat([likeliest, task], dim=1)))

    def _tokens(self, tokens: list[int], row_count: int) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self._runtime.device).expand(row_count, -1)


def extend(tokens: list[int], token: int) -> bool:
    """Append a token. If that completes a loop, cut the loop back to its first round and return False."""
    tokens.append(token)
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        repeats = max(_LOOP_REPEATS, math.ceil(_LOOP_TOKENS / period))
        if tokens[-1 - period] == token and tokens[-period * repeats :] == tokens[-period:] * repeats:
            del tokens[-period * (repeats - 1) :]
            return False
    return True
