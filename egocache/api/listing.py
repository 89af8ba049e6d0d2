"""Every stage and head, with its inputs and settings. Nothing is downloaded, and no weights are loaded."""

import inspect
import sys
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from egocache.heads.head import HEADS, HeadSettings, Input
from egocache.pipeline.extraction.graph import STAGES
from egocache.support.errors import InputError
from egocache.support.registry import BUILT_IN, Registry, explained, is_file_reference
from egocache.support.settings import as_text, suggest
from egocache.support.terminal import table


@dataclass(frozen=True)
class Setting:
    name: str
    default: str | None  # as `--set` takes it; None if it must be given
    description: str
    is_common: bool  # every head has it, with this default

    def __str__(self) -> str:
        return f"{self.name}={'(required)' if self.default is None else self.default}"


@dataclass(frozen=True)
class Plugin:
    name: str
    provider: str
    summary: str = ""
    inputs: list[str] = field(default_factory=list)  # a head's `role=stage`; a stage's upstream and parts of a clip
    settings: list[Setting] = field(default_factory=list)
    problem: str | None = None  # why it cannot be used

    def in_brief(self) -> str:
        if self.problem:
            return f"Unusable. {self.problem}"
        summary = self.summary if self.provider == BUILT_IN else f"{self.summary} ({self.provider})"
        own = [str(each) for each in self.settings if not each.is_common and str(each) not in self.inputs]
        return f"{summary}\ninputs: {', '.join(self.inputs) or 'none'}\nsettings: {', '.join(own) or 'none'}"

    def in_detail(self) -> str:
        settings = table(("Setting", "Meaning"), [(each, each.description) for each in self.settings])
        return f"{self.name} ({self.provider})\n{self.summary}\nInputs: {', '.join(self.inputs) or 'none'}\n{settings}"


@dataclass(frozen=True)
class Listing:
    stages: list[Plugin]
    heads: list[Plugin]
    is_detailed: bool

    def describe(self) -> str:
        kinds = ("Stage", self.stages), ("Head", self.heads)
        if self.is_detailed:
            return "\n\n".join(f"{kind} {plugin.in_detail()}" for kind, plugins in kinds for plugin in plugins)
        tables = [table((kind, ""), [(each.name, each.in_brief()) for each in plugins]) for kind, plugins in kinds]
        return "\n\n".join([*tables, "For all of one's settings, with their meaning: egocache list NAME"])


def list_plugins(name: str | None) -> Listing:
    """All that are registered, broken ones included, or the one with this name or in this file."""
    if name is None:
        stages, heads = ([_or_problem(each, known) for known in each.names()] for each in (STAGES, HEADS))
        return Listing(stages, heads, is_detailed=False)
    stages, heads = ([_plugin(each, name)] if each.offers(name) else [] for each in (STAGES, HEADS))
    if is_file_reference(name) and not (stages or heads):
        raise InputError(f"{name} defines no subclass of Stage or Head.")
    if not (stages or heads):
        raise InputError(f"There is no stage or head '{name}'. {suggest(name, {*STAGES.names(), *HEADS.names()})}")
    return Listing(stages, heads, is_detailed=True)


def _or_problem(registry: Registry[Any], name: str) -> Plugin:
    try:
        return _plugin(registry, name)
    except InputError as error:
        return Plugin(name, "; ".join(registry.providers(name)), problem=str(error))


def _plugin(registry: Registry[Any], name: str) -> Plugin:
    kind = registry.find(name)
    fields = kind.Settings.model_fields
    required = [key for key, info in fields.items() if info.is_required()]
    with explained(f"{registry.kind.capitalize()} '{name}' cannot be described"):
        if registry is STAGES:
            stage = kind(kind.Settings.model_construct(**dict.fromkeys(required)))
            inputs = [*(f"stage {parent}" for parent in stage.upstream), *stage.reads]
            settings = [_setting(key, info) for key, info in fields.items()]
        else:
            roles, common = kind.Settings.roles(), HeadSettings.model_fields
            notes = {role: _describe_input(mark) for role, mark in roles.items()}
            notes["preset"] = f"One of: {', '.join(['default', *kind.Settings.presets])}"
            settings = [
                _setting(key, info, notes.get(key, ""), key in common and common[key].default == info.default)
                for key, info in sorted(fields.items(), key=lambda item: (item[0] not in roles, item[0] in common))
            ]
            inputs = [str(setting) for setting in settings if setting.name in roles]
            if not required and kind.Settings.parse({}, name).turn_count():
                inputs.append("turns")
    docstring = inspect.cleandoc(kind.__doc__ or sys.modules[kind.__module__].__doc__ or "")
    summary = " ".join(docstring.partition("\n\n")[0].split())
    return Plugin(name, "file" if is_file_reference(name) else registry.providers(name)[0], summary, inputs, settings)


def _describe_input(mark: Input) -> str:
    text = ("Optional input" if mark.optional else "Input") + (" for training" if mark.training_only else "")
    return f"{text}; or {', '.join(mark.alternatives)}" if mark.alternatives else text


def _setting(name: str, info: FieldInfo, note: str = "", is_common: bool = False) -> Setting:
    if get_origin(info.annotation) is Literal:
        note = f"One of: {', '.join(map(as_text, get_args(info.annotation)))}"
    default = None if info.is_required() else as_text(info.get_default(call_default_factory=True))
    return Setting(name, default, ". ".join(text for text in (info.description, note) if text), is_common)
