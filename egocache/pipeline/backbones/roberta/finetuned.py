"""How weights were fine-tuned, and on what. It is kept in their config.json, so that every copy has it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from egocache.cache_schema.seen import Seen
from egocache.support.errors import InputError

CONFIG_KEY = "egocache"


class FineTuning(msgspec.Struct, frozen=True):
    settings: dict[str, Any]  # those of the stage's that the weights were trained with
    upstream: dict[str, str]  # stage -> key of the recipe that they were trained on
    seen: Seen

    @classmethod
    def in_config(cls, config: Mapping[str, Any], model: str) -> "FineTuning | None":
        try:
            return msgspec.convert(config[CONFIG_KEY], cls) if CONFIG_KEY in config else None
        except msgspec.ValidationError as error:
            raise InputError(f"The config.json of '{model}' is damaged ({error}). Restore it.") from None
