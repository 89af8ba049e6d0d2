"""RoBERTa on the dialogue that leads up to each utterance: SICNet's conversational context (section 2.1)."""

from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
import numpy as np
from pydantic import Field

from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.recipe import Column
from egocache.cache_schema.sealed import TEXT
from egocache.cache_schema.seen import Seen
from egocache.pipeline.backbones.model_config import FastPrecision, loading, read_config
from egocache.pipeline.backbones.roberta.dialogue import (
    TURN_TYPES,
    Context,
    ContextSettings,
    ContextTokenizer,
    Dialogue,
)
from egocache.pipeline.backbones.weights import ROBERTA_BASE, hub_file
from egocache.pipeline.stage import DerivedStage
from egocache.pipeline.stage.clip_data import ClipData
from egocache.support.arrays import Array
from egocache.support.errors import InputError
from egocache.support.settings import as_text
from egocache.support.terminal import log

if TYPE_CHECKING:
    from egocache.pipeline.backbones.runtime import Runtime

ROBERTA = ROBERTA_BASE.repository
CONFIG_KEY = "egocache"  # of the `FineTuning` in a config.json

_SIZES = ("hidden_size", "num_hidden_layers", "max_position_embeddings", "type_vocab_size")
_REMEMBERED_CONTEXTS = 8192  # the clips of one conversation, each with another wearer, share many


class FineTuning(msgspec.Struct, frozen=True):
    """How weights were fine-tuned, and on what. It is kept in their config.json, so that every copy has it."""

    settings: dict[str, Any]  # those of the stage's that the weights were trained with
    upstream: dict[str, str]  # stage -> key of the recipe that they were trained on
    seen: Seen


class RobertaSettings(ContextSettings):
    model: str = Field(ROBERTA, description="A Hugging Face name, a local folder, or the output of `finetune`")
    precision: FastPrecision = "fast"


class Roberta(DerivedStage):
    Settings: ClassVar[type[RobertaSettings]] = RobertaSettings
    upstream = ("transcript",)
    file_settings = ("model",)
    batch_sizes: ClassVar[Mapping[str, int]] = {"cpu": 16, "cuda": 256}
    reads = ("spans", "wearer")
    tracks = "utterance"
    rate_hz = None

    def __init__(self, settings: RobertaSettings) -> None:
        self._given = settings

    @cached_property
    def settings(self) -> RobertaSettings:
        """Fine-tuned weights bring the context settings that they were trained with, and accept no others."""
        fixed = self._fine_tuning.settings if self._fine_tuning else {}
        for key in sorted(fixed.keys() & self._given.model_fields_set):
            if getattr(self._given, key) != fixed[key]:
                raise InputError(
                    f"'{self._given.model}' was fine-tuned with {key}={as_text(fixed[key])}. Leave roberta.{key} "
                    f"out, or fine-tune again with --set {key}={as_text(getattr(self._given, key))}."
                )
        settings = RobertaSettings.parse(self._given.model_dump() | fixed, "stage 'roberta'")
        self.check_length(settings.max_tokens)
        return settings

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_config(self._given.model, ["roberta"], _SIZES, ROBERTA)

    @cached_property
    def _fine_tuning(self) -> FineTuning | None:
        with loading(hub_file(self._given.model, "config.json"), "is damaged", "Restore it."):
            return msgspec.convert(self.config.get(CONFIG_KEY), FineTuning | None)

    def check_length(self, max_tokens: int) -> None:
        if max_tokens > (most := self.config["max_position_embeddings"] - 2):  # positions start at 2
            raise InputError(f"'{self._given.model}' takes at most {most} tokens. Lower max_tokens to that.")

    def fitted_on(self) -> Seen | None:
        return self._fine_tuning.seen if self._fine_tuning else None

    def files(self) -> dict[str, Path]:
        names = {"config": "config.json", "tokenizer": "tokenizer.json", "weights": "model.safetensors"}
        return {label: hub_file(self._given.model, name) for label, name in names.items()}

    def columns(self) -> dict[str, Column]:
        return {"values": Column.of("float16", feature=self.config["hidden_size"]), "context": Column(TEXT)}

    def load(self, runtime: "Runtime") -> None:
        from egocache.pipeline.backbones.kernels import speed_up_linears
        from egocache.pipeline.backbones.roberta.encoder import RobertaEncoder

        files = self.files()
        with_types = self._fine_tuning is not None and self.config["type_vocab_size"] == len(TURN_TYPES)
        self._tokenize = ContextTokenizer(files["tokenizer"], self.settings, with_types)
        self.encoder = runtime.prepare(RobertaEncoder(files["weights"], self._tokenize))
        speed_up_linears(self.encoder, files["weights"], self.settings.precision, runtime)
        self._runtime = runtime
        self._features: dict[Context, Array] = {}
        self._warn_once = cache(log.warning)

    def compute(self, clip: ClipData, upstream: Mapping[str, Entry]) -> Iterator[Steps]:
        """One step for each utterance. The wearer's own are masked, as is a context with neither words nor marks."""
        self._check_transcript(upstream["transcript"])
        dialogue, spans = Dialogue.of(upstream["transcript"], clip.wearer), clip.spans
        contexts = {
            track: context
            for track, span in enumerate(spans)
            if span.speaker != clip.wearer
            and (context := self._tokenize(dialogue.turns(span, self.settings.context_s))).text
        }
        new = sorted({*contexts.values()} - self._features.keys(), key=lambda context: (len(context.ids), context))
        self._runtime.in_batches(len(new), lambda batch: self._encode(new[batch]))
        values = np.zeros((len(spans), self.config["hidden_size"]), np.float32)
        text = np.full(len(spans), "", object)
        for track, context in contexts.items():
            values[track], text[track] = self._features[context], context.text
        self._features = dict(list(self._features.items())[-_REMEMBERED_CONTEXTS:])
        time_s = np.array([span.start_ms / 1000 for span in spans])
        yield Steps(np.arange(len(spans)), time_s, text != "", {"values": values, "context": text})

    def _encode(self, contexts: list[Context]) -> None:
        with self._runtime.inference():
            self._features.update(zip(contexts, self.encoder(contexts).float().cpu().numpy(), strict=True))

    def _check_transcript(self, transcript: Entry) -> None:
        if len(transcript) and not transcript.present_count(transcript.rows_in_order):
            self._warn_once("Some clips have neither sound nor text, so `roberta` sees only who spoke in them.")
        trained_on = self._fine_tuning.upstream.get("transcript") if self._fine_tuning else None
        if trained_on and trained_on != transcript.recipe.key:
            self._warn_once(
                f"{self.settings.model} was fine-tuned on transcript@{trained_on[:8]}, and now reads "
                f"{transcript.recipe.name}, which has other settings."
            )
