"""Typed settings, and the `KEY=VALUE` text that users give for them."""

import difflib
import json
import shlex
from collections.abc import Iterable, Mapping
from typing import Self

import pydantic

from egocache.support.errors import InputError


class Settings(pydantic.BaseModel):
    """Validated on construction, immutable, and strict about unknown names."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, protected_namespaces=()
    )

    @classmethod
    def parse(cls, values: Mapping[str, object], owner: str) -> Self:
        for key in values:
            if key not in cls.model_fields:
                raise InputError(f"{owner} has no setting '{key}'. {suggest(key, cls.model_fields)}")
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems = [
                f"{e['loc'][0]}={e['input']}: {e['msg']}" if e["loc"] else e["msg"] for e in error.errors()
            ]
            raise InputError(f"Bad setting for {owner}. {'; '.join(problems)}.") from None


def suggest(wrong: str, choices: Iterable[str]) -> str:
    names = sorted(choices)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return (f"Did you mean '{nearest[0]}'? " if nearest else "") + f"Choose from: {', '.join(names)}."


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """`KEY=VALUE` pairs. Values stay text, for the setting's type to convert, except `[1, 2]` lists."""
    values: dict[str, object] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"--set {assignment}: write it as KEY=VALUE.")
        is_list = text.startswith("[") and text.endswith("]")
        values[key] = [item.strip() for item in text[1:-1].split(",") if item.strip()] if is_list else text
    return values


def as_options(values: Mapping[str, object]) -> list[str]:
    """The `--set` options that `parse_assignments` turns back into these values."""
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    return [word for key, text in texts.items() for word in ("--set", f"{key}={text}")]


def command(*words: object) -> str:
    """An egocache command line that is safe to paste into a shell."""
    return shlex.join(["egocache", *map(str, words)])
