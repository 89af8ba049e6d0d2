"""The base classes of a head and of its settings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import Field
from torch import Tensor, nn

from egocache.cache_schema.dataset import Batch, Example, UtteranceDataset
from egocache.cache_schema.reader import Reader
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.views import View
from egocache.heads.conversation import WithWordCues
from egocache.heads.layers import Standardise, masked_mean
from egocache.support.errors import InputError
from egocache.support.markers import Earlier
from egocache.support.registry import Registry
from egocache.support.settings import Settings, suggest

POOL_BATCHES = 16
AS_IN_PAPERS = {"unknown_speakers": True, "weight_decay": 0, "calibrate": False}  # for presets
_OFF = ("none", "false", "off", "")


@dataclass(frozen=True)
class Input:
    """Marks a setting as naming a stage: `audio: Annotated[str | None, Input()] = "whisper"`.

    The setting's name is the input's role, by which a batch is indexed. `none` switches it off.
    """

    alternatives: tuple[str, ...] = ()  # suggested when the cache lacks the default
    fallback: str = ""  # taken, with a notice, when the default cannot be had and nobody named a stage for the role
    training_only: bool = False  # given to `loss`, and not needed for scoring
    follows: str = ""  # a role whose backbone this one must share
    optional: bool = False  # by default, the first of the stage and its alternatives that the cache has, or none
    marks_wearer: bool = False  # the stage's values depend on which of the earlier utterances were the wearer's
    axes: int = 1  # of a step's values: 1 for a vector, 2 for variants of one
    rate_hz: float | None = None  # if the head works at one rate only


# A head gives a common setting another default, and keeps its help text, as in `batch_size: BatchSize = 64`.
Patience = Annotated[int, Field(ge=1, description="Stop after this many epochs with no gain on the tuning split")]
FinalEpochs = Annotated[int, Field(ge=0, description="Further epochs from the best one, with the tuning split added")]
BatchSize = Annotated[int, Field(ge=1, description="Utterances in a batch. Long ones get smaller batches")]
PoolBatches = Annotated[int, Field(ge=1, description="Utterances are sorted by length among this many batches")]
MixedPrecision = Annotated[bool, Field(description="Train with bfloat16 matrix products, where the device has them")]
LearningRate = Annotated[float, Field(gt=0, description="AdamW's learning rate")]
WeightDecay = Annotated[float, Field(ge=0, description="AdamW's weight decay")]


class HeadSettings(Settings):
    """The settings that every head has. Subclass it to add inputs and settings.

    Write, if the head needs them: `view`, `turn_count`, `reads_word_cues`, `inputs` and `presets`.
    Leave the class methods alone.
    """

    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {}

    preset: str = Field("default", description="A named set of values, which other settings override")
    epochs: int = Field(40, ge=1, description="The most passes over the training utterances")
    patience: Patience = 10
    final_epochs: FinalEpochs = 0
    batch_size: BatchSize = 16
    pool_batches: PoolBatches = POOL_BATCHES
    mixed_precision: MixedPrecision = False
    learning_rate: LearningRate = 3e-4
    weight_decay: WeightDecay = 0.01
    max_gradient_norm: float = Field(1.0, gt=0, description="Longer gradients are scaled down to this norm")
    calibrate: bool = Field(True, description="Fit scores to probabilities on the tuning split")
    swap_overconfident: bool = Field(True, description="Weaken fine-tuned inputs to what they are worth on new data")
    unknown_speakers: bool = Field(False, description='Also train on the utterances of speaker "-1"')

    @classmethod
    def roles(cls) -> dict[str, Input]:
        """The settings that name a stage."""
        return {name: m for name, field in cls.model_fields.items() for m in field.metadata if isinstance(m, Input)}

    @classmethod
    def fallbacks(cls, given: Mapping[str, object]) -> dict[str, str]:
        """The stage to fall back to, for each role in use that neither the user nor their preset has named."""
        settings = cls.parse(given, "the head")
        open_roles = [role for role in settings.inputs() if role not in settings.model_fields_set]
        return {role: stage for role in open_roles if (stage := cls.roles()[role].fallback)}

    @classmethod
    def from_stored(cls, stored: Mapping[str, object]) -> Self:
        """A run's settings. One that was added since takes its `Earlier` value, which means the earlier behaviour."""
        return cls.parse({**Earlier.values_in(cls), **stored}, "the run's head")

    def inputs(self) -> dict[str, str]:
        """The stage for each role that is in use."""
        return {role: stage for role in self.roles() if (stage := getattr(self, role))}

    def view(self, role: str) -> View:
        """How a role is read: with context, with other people, on a common rate, or pooled."""
        return View()

    def turn_count(self) -> int:
        """Above 0, `batch["turns"]` has the times and speakers of up to this many of the latest utterances."""
        return 0

    def reads_word_cues(self) -> bool:
        """If true, `batch["words"]` has a few cues from the dataset's text of each utterance."""
        return False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        preset = str(values.get("preset", "default"))
        if preset != "default" and preset not in cls.presets:
            raise ValueError(f"there is no preset '{preset}'. {suggest(preset, ['default', *cls.presets])}".rstrip("."))
        return {**cls.presets.get(preset, {}), **values}

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _switch_off(cls, value: object, info: pydantic.ValidationInfo) -> object:
        return None if info.field_name in cls.roles() and str(value).lower() in _OFF else value

    @pydantic.model_validator(mode="after")
    def _require_an_input(self) -> Self:
        if self.roles() and not (self.inputs() or self.turn_count()):
            raise ValueError("every input is switched off")
        return self


class Head(nn.Module, ABC):
    """A model on cached features. Subclass it in a file that is named after the head.

    Write:
        `Settings`: a subclass of `HeadSettings`, which declares the inputs.
        `__init__`: call `super().__init__`, and build the layers.
        `forward`: from a batch to logits.

    Write only if the default does not fit: `loss`, `fit` and `needs_context`.

    Leave to training: batching, devices, precision, the optimiser, early stopping, calibration, saving and scoring.
    Keep everything that is fitted or drawn at random in parameters or buffers, because only those are saved.
    """

    Settings: ClassVar[type[HeadSettings]] = HeadSettings
    version: ClassVar[int] = 1  # for built-in heads: raise it when an edit changes the scores of stored weights
    needs_context: ClassVar[bool] = False  # it cannot score isolated segments, such as Ego4D's test set

    def __init__(self, settings: Any, widths: Mapping[str, int]) -> None:
        """`widths` has the feature size of each role in use."""
        super().__init__()
        self.settings = settings

    @classmethod
    def built_in_version(cls) -> int:
        """A user's code is identified by its digest, so only the version of the built-in head under it counts."""
        built_in = next(each for each in cls.__mro__ if each.__module__.startswith("egocache."))
        return getattr(built_in, "version", 1)

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Logits of talking to the wearer: [batch] for utterances, or [batch, frames] for their frames."""

    def fit(self, data: UtteranceDataset) -> None:
        """Take statistics from the training utterances before the first step. Keep them in buffers."""
        for layer in self.modules():
            if isinstance(layer, Standardise):
                layer.fit(data)

    def loss(self, batch: Batch) -> Tensor:
        """What training minimises; by default, binary cross-entropy. No other method may read `batch.labels`."""
        return nn.functional.binary_cross_entropy_with_logits(per_utterance(self(batch), batch), batch.labels)


def per_utterance(logits: Tensor, batch: Batch) -> Tensor:
    """One logit for each utterance. Frames' logits are averaged, as Ego4D's baseline averages its chunks."""
    size, found = len(batch.ids), tuple(logits.shape) if isinstance(logits, Tensor) else logits
    if found not in ((size,), (size, 1), batch.frames.shape):
        raise InputError(
            f"The head's `forward` gives {found}. It must give logits of shape (batch,) or (batch, frames), here "
            f"{tuple(batch.frames.shape)}. Pool steps with `masked_mean`, or read them with View(rate_hz=30)."
        )
    return logits if logits.ndim == 1 else masked_mean(logits, batch.frames)


def dataset_for(
    settings: HeadSettings,
    cache: Reader,
    recipes: Mapping[str, Recipe],
    examples: list[Example],
    skip_incomplete: bool = False,
    fix: str | None = None,
) -> UtteranceDataset:
    """The examples, read as a head with these settings asks. `fix` is the command to suggest for missing features."""
    views = {role: settings.view(role) for role in recipes}
    kind = WithWordCues if settings.reads_word_cues() else UtteranceDataset
    return kind(cache, recipes, examples, skip_incomplete, fix, views, settings.turn_count())


HEADS = Registry("head", "egocache.heads.builtin", Head)  # type: ignore[type-abstract]
