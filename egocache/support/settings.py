"""Typed settings, and the `KEY=VALUE` text that users give for them."""

import difflib
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import pydantic

from egocache.support.errors import InputError

Values = Mapping[str, object]  # settings as the user gave them
StageSettings = Mapping[str, dict[str, object]]  # by stage, and then by key


class Settings(pydantic.BaseModel):
    """Validated on construction, immutable, and strict about unknown names."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, protected_namespaces=()
    )

    @classmethod
    def parse(cls, values: Values, owner: str) -> Self:
        for key in values:
            if key not in cls.model_fields:
                raise InputError(f"{owner} has no setting '{key}'. {suggest(key, cls.model_fields)}")
        try:
            return cls.model_validate({k: str(v) if isinstance(v, Path) else v for k, v in values.items()})
        except pydantic.ValidationError as error:
            problems = [f"{e['loc'][0]}={e['input']}: {e['msg']}" if e["loc"] else e["msg"] for e in error.errors()]
            raise InputError(f"Bad setting for {owner}. {'; '.join(problems)}.") from None


def as_list(value: object) -> object:
    """For list settings, so that `5` and `0,5` do as well as `[0,5]`."""
    if isinstance(value, str):
        return [item.strip() for item in value.strip("[]").split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


def suggest(wrong: str, choices: Iterable[str]) -> str:
    names = sorted(choices)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return (f"Did you mean '{nearest[0]}'? " if nearest else "") + f"Choose from: {', '.join(names)}."


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """`KEY=VALUE` pairs. Values stay text, for the setting's type to convert."""
    values: dict[str, object] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"--set {assignment}: write it as KEY=VALUE.")
        values[key] = text
    return values


def by_stage(values: Values) -> StageSettings:
    """Settings named `STAGE.KEY`, split at the dot."""
    stages: dict[str, dict[str, object]] = {}
    for name, value in values.items():
        stage, dot, key = name.partition(".")
        if not dot:
            raise InputError(f"--set {name}={value}: name the stage too, as in --set STAGE.{name}={value}.")
        stages.setdefault(stage, {})[key] = value
    return stages


def read_settings(path: Path) -> dict[str, object]:
    """A YAML or JSON file of settings. A key that is repeated, at any depth, is refused."""
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node, lines = super().compose_mapping_node(anchor), dict[str, int]()
            for key, _ in node.value:
                name, line = str(key.value), key.start_mark.line + 1
                if name in lines:
                    raise InputError(f"{path} has '{name}' twice, on lines {lines[name]} and {line}. Keep one of them.")
                lines[name] = line
            return node

    try:
        values = yaml.load(path.read_bytes(), Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read as YAML or JSON: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold settings, one `key: value` to a line.")
    return {str(key): value for key, value in values.items()}


def as_options(values: Values) -> list[str]:
    """The `--set` options that `parse_assignments` turns back into these values."""
    return [word for key, value in values.items() for word in ("--set", f"{key}={as_text(value)}")]


def as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_text, value))}]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def command(*words: object) -> str:
    """An egocache command line that is safe to paste into a shell."""
    return shlex.join(["egocache", *map(str, words)])
