"""What a stage declares about its features, for readers, which cannot import the stage."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

Role = Literal["detection", "words", "landmarks", "training noise", "evaluation noise"]

# "named faces" are faces named after the speakers of utterances that the dataset gives.
Detects = Literal["faces", "named faces", "utterances"]


class Traits(msgspec.Struct, frozen=True, kw_only=True):
    """Stored with a recipe, outside its key. `Stage` explains the fields that it has under the same names."""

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


def undeclared_traits(stage: str | None, settings: Mapping[str, Any]) -> Traits:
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
