"""Recipes: everything but the clip that decides a stage's output. The key is the content."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

import msgspec

from egocache.cache_schema.annotations import Facet
from egocache.cache_schema.seen import Seen
from egocache.support.digests import digest_json
from egocache.support.registry import CODE
from egocache.support.settings import as_text

# A track is one utterance, or one person over the whole clip. Every step belongs to a track.
Tracks = Literal["utterance", "person"]

Role = Literal["detection", "words", "landmarks", "training noise", "evaluation noise"]
# "named faces" are faces named after the speakers of utterances that the dataset gives.
Detects = Literal["faces", "named faces", "utterances"]

IMPORTED = "imported"  # among a recipe's files and locations, the one that `egocache import` took its features from


class Column(msgspec.Struct, frozen=True):
    """One array of an entry: a row of this type and shape for every step."""

    dtype: str = "float16"
    axes: tuple[tuple[str, int], ...] = ()  # (name, size) of each axis after `step`

    @classmethod
    def of(cls, dtype: str, **axes: int) -> "Column":
        """For example `Column.of("float16", variant=4, feature=768)`."""
        return cls(dtype, tuple(axes.items()))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.axes)


class Traits(msgspec.Struct, frozen=True, kw_only=True):
    """What a stage declares, stored outside the key for readers, which cannot import it. `Stage` explains each."""

    role: Role | None = None
    detects: Detects | None = None
    decodes: tuple[Literal["picture", "sound"], ...] | None = None
    follows: str | None = None
    covers_wearer: bool = True
    context_setting: str | None = None
    unshared_settings: tuple[str, ...] = ()
    evaluation_noise: str | None = None
    snr_db: tuple[float, ...] = ()
    lip_margin: float | None = None
    earlier_values: dict[str, Any] = {}  # a recipe leaves out the settings that have these values
    reduced_precision: bool = False  # whether the stage may run in float16 or bfloat16


class Recipe(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """A stage with all its settings, weights and upstream recipes. Equal keys mean equal features."""

    stage: str
    version: int
    settings: dict[str, Any]  # resolved, without those that name files
    files: dict[str, str]  # setting -> digest of the weights or side files that it names
    upstream: dict[str, "Recipe"]
    reads: tuple[Facet, ...]
    tracks: Tracks
    rate_hz: float | None  # None: one step per track
    columns: dict[str, Column]
    locations: dict[str, Any] = {}  # where `files` were found. Not part of the key.
    fitted_on: Seen | None = None  # what its weights saw. Their digest is in the key, so this need not be.
    declared: Traits | None = None  # read it as `traits`. Not part of the key.

    @cached_property
    def key(self) -> str:
        # Spelled out, so that adding a field to this class cannot change a stored key.
        return digest_json(
            {
                "stage": self.stage,
                "version": self.version,
                "settings": self.settings,
                "files": self.files,
                "upstream": {name: recipe.key for name, recipe in self.upstream.items()},
                "reads": sorted(self.reads),
                "tracks": self.tracks,
                "rate_hz": self.rate_hz and float(self.rate_hz),
                "columns": {name: [column.dtype, column.axes] for name, column in self.columns.items()},
            }
        )

    @property
    def name(self) -> str:
        """How users pick this recipe among its stage's."""
        return f"{self.stage}@{self.key[:8]}"

    @cached_property
    def traits(self) -> Traits:
        """What the stage declares about these features."""
        is_built_in = CODE not in self.files and (IMPORTED not in self.files or bool(self.settings))
        return self.declared or _undeclared_traits(self.stage if is_built_in else None, self.settings)

    @property
    def is_detection(self) -> bool:
        """Whether it serves to find boxes or utterances. Its entries cannot be read by utterance."""
        return self.traits.role == "detection"

    @property
    def context_s(self) -> float | None:
        """For how long before each utterance's end it has steps of every person. None if only during speech."""
        setting = self.traits.context_setting
        return self.all_settings[setting] if setting and self.tracks == "person" else None

    @property
    def all_settings(self) -> dict[str, Any]:
        """`settings`, with those that the key leaves out because they have their earlier value."""
        return self.traits.earlier_values | self.settings

    @property
    def backbone_settings(self) -> dict[str, Any]:
        """Those that a follower of this recipe must share."""
        return {key: value for key, value in self.all_settings.items() if key not in self.traits.unshared_settings}

    def has_backbone_of(self, leader: "Recipe") -> bool:
        """Whether it comes from the same backbone, as noisy features must if they are to stand in for clean ones."""
        wanted = self.traits.earlier_values | leader.backbone_settings
        own = leader.traits.earlier_values | self.all_settings
        return leader.files.items() <= self.files.items() and wanted.items() <= own.items()

    @property
    def lineage(self) -> list["Recipe"]:
        """This recipe and all that it builds on, upstream first."""
        return [*in_order(self.upstream.values()), self]

    @cached_property
    def _all_reads(self) -> set[Facet]:
        return {facet for recipe in self.lineage for facet in (*recipe.reads, *recipe.decodes)}

    @property
    def decodes(self) -> tuple[Facet, ...]:
        """Which of a clip's picture and sound it depends on, so that a change to one spares the other's features."""
        if "media" not in self.reads or IMPORTED in self.files:
            return ()
        if self.traits.decodes is not None:
            return self.traits.decodes
        if "framing" in self.reads:
            return ("picture",)
        is_audio = self.tracks == "utterance" and "faces" not in self.reads and not self.is_detection
        return ("sound",) if is_audio else ("picture", "sound")

    def inputs(self, facets: Mapping[Facet, str]) -> dict[Facet, str]:
        """Of a clip's digests, those that this recipe depends on, directly or through its upstream."""
        return {facet: digest for facet, digest in facets.items() if facet in self._all_reads}

    def entry_key(self, facets: Mapping[Facet, str]) -> str:
        return digest_json({"recipe": self.key, "inputs": self.inputs(facets)})

    def has_settings(self, wanted: Mapping[str, object]) -> bool:
        """Whether it has these values, given as text. `STAGE.KEY` names a setting of an upstream stage."""
        spellings = {
            f"{recipe.stage}.{key}": (as_text(value), f"{value:g}" if isinstance(value, float) else str(value))
            for recipe in self.lineage
            for key, value in (recipe.locations | recipe.all_settings).items()
        }
        return all(text in spellings.get(k if "." in k else f"{self.stage}.{k}", ()) for k, text in wanted.items())

    def changes_from(self, other: "Recipe") -> list[str]:
        """How this differs from another recipe of its stage, in words."""
        earlier = other.traits.earlier_values | self.traits.earlier_values
        old, new = ({"version": recipe.version} | earlier | recipe.settings for recipe in (other, self))
        changed = [key for key in sorted(old | new) if old.get(key) != new.get(key)]
        changes = [f"{self.stage}: {key} {old.get(key)} -> {new.get(key)}" for key in changed]
        files = {label for label, _ in self.files.items() ^ other.files.items()}
        changes += [f"{self.stage}: {label} changed" for label in sorted(files)]
        for name in sorted(self.upstream.keys() & other.upstream.keys()):
            changes += self.upstream[name].changes_from(other.upstream[name])
        return changes


def _undeclared_traits(stage: str | None, settings: Mapping[str, Any]) -> Traits:
    """The traits of a recipe that was stored without any. `stage` is None unless the stage is built in.

    This table describes what is in old caches and runs, so it does not change when a stage does.
    """
    snr_db = tuple(settings.get("snr_db", ())) if stage else ()
    by_stage: dict[str | None, dict[str, Any]] = {
        "faces": {"role": "detection", "detects": "faces", "decodes": ("picture",)},
        "speaker-faces": {"role": "detection", "detects": "named faces"},
        "speakers": {"role": "detection", "detects": "utterances"},
        "voice": {"role": "detection", "decodes": ("sound",)},
        "transcript": {"role": "words", "follows": "whisper"},
        "landmarks": {"role": "landmarks"},
        "clip": {"lip_margin": settings.get("margin")},
        "whisper": {"evaluation_noise": "whisper-noisy-eval"},
        "whisper-noisy": {"role": "training noise", "follows": "whisper", "snr_db": snr_db},
        "whisper-noisy-eval": {"role": "evaluation noise", "follows": "whisper", "snr_db": snr_db},
    }
    return Traits(
        covers_wearer=bool(settings.get("wearer", True)),
        context_setting="context_s" if "context_s" in settings else None,
        unshared_settings=("wearer",) if "wearer" in settings else (),
        reduced_precision=settings.get("precision") == "auto",
        **by_stage.get(stage, {}),
    )


def in_order(recipes: Iterable[Recipe]) -> list[Recipe]:
    """The recipes and all that they build on, each once, upstream first."""
    return list({ancestor.key: ancestor for recipe in recipes for ancestor in recipe.lineage}.values())
