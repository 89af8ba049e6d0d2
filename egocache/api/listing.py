"""Every stage and head, with its inputs and settings. Nothing is downloaded, and no weights are loaded."""

import inspect
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from egocache.heads.head import HEADS, Head, HeadSettings
from egocache.pipeline.extraction.graph import STAGES
from egocache.pipeline.stage import Stage
from egocache.support.errors import InputError
from egocache.support.plugin_code import explained
from egocache.support.registry import BUILT_IN, Registry, is_file_reference
from egocache.support.settings import as_text, suggest

_LINE_WIDTH = 120


@dataclass(frozen=True)
class Setting:
    name: str
    default: str | None  # as `--set` takes it; None if it must be given
    description: str
    is_common: bool  # every head has it, with this default


@dataclass(frozen=True)
class Plugin:
    name: str
    provider: str
    summary: str = ""
    inputs: list[str] = field(default_factory=list)  # a head's `role=stage`; a stage's upstream and parts of a clip
    settings: list[Setting] = field(default_factory=list)
    problem: str | None = None  # why it cannot be used


@dataclass(frozen=True)
class Listing:
    stages: list[Plugin]
    heads: list[Plugin]
    is_detailed: bool

    def describe(self) -> str:
        if self.is_detailed:
            parts = [_in_detail("Stage", each) for each in self.stages] + [_in_detail("Head", h) for h in self.heads]
            return "\n\n".join(parts)
        stages, heads = ("\n".join(map(_in_brief, plugins)) for plugins in (self.stages, self.heads))
        return (
            f"Stages\n{stages}\n\nHeads\n{heads}\n\nFor all of one's settings, with their meaning: egocache list NAME"
        )


def list_plugins(name: str | None) -> Listing:
    """All that are registered, broken ones included, or the one with this name or in this file."""
    if name is None:
        stages = [_or_problem(STAGES, _stage, each) for each in STAGES.names()]
        return Listing(stages, [_or_problem(HEADS, _head, each) for each in HEADS.names()], is_detailed=False)
    is_stage, is_head = STAGES.offers(name), HEADS.offers(name)
    if is_file_reference(name) and not (is_stage or is_head):
        raise InputError(f"{name} defines no subclass of Stage or Head.")
    if not (is_stage or is_head):
        raise InputError(f"There is no stage or head '{name}'. {suggest(name, {*STAGES.names(), *HEADS.names()})}")
    return Listing([_stage(name)] if is_stage else [], [_head(name)] if is_head else [], is_detailed=True)


def _or_problem(registry: Registry[Any], describe: Callable[[str], Plugin], name: str) -> Plugin:
    try:
        return describe(name)
    except InputError as error:
        return Plugin(name, "; ".join(registry.providers(name)), problem=str(error))


def _stage(name: str) -> Plugin:
    kind = STAGES.find(name)
    with explained(f"Stage '{name}' cannot be described"):
        fields = kind.Settings.model_fields
        stage = kind(kind.Settings.model_construct(**{key: None for key in fields if fields[key].is_required()}))
        inputs = [*(f"stage {parent}" for parent in stage.upstream), *stage.reads]
        settings = [_setting(key, info, "", is_common=False) for key, info in fields.items()]
    return Plugin(name, _provider(STAGES, name), _summary(kind), inputs, settings)


def _head(name: str) -> Plugin:
    kind = HEADS.find(name)
    with explained(f"Head '{name}' cannot be described"):
        fields, roles, common = kind.Settings.model_fields, kind.Settings.roles(), HeadSettings.model_fields
        notes = {"preset": f"One of: {', '.join(['default', *kind.Settings.presets])}"}
        for role, mark in roles.items():
            notes[role] = "Optional input" if mark.optional else "Input"
            if mark.training_only:
                notes[role] += " for training"
            if mark.alternatives:
                notes[role] += f"; or {', '.join(mark.alternatives)}"
        settings = [
            _setting(key, info, notes.get(key, ""), key in common and common[key].default == info.default)
            for key, info in sorted(fields.items(), key=lambda item: (item[0] not in roles, item[0] in common))
        ]
        inputs = [f"{each.name}={each.default or '?'}" for each in settings if each.name in roles]
        if not any(info.is_required() for info in fields.values()) and kind.Settings.parse({}, name).turn_count():
            inputs.append("turns")
    return Plugin(name, _provider(HEADS, name), _summary(kind), inputs, settings)


def _provider(registry: Registry[Any], name: str) -> str:
    return "file" if is_file_reference(name) else registry.providers(name)[0]


def _summary(kind: type[Stage] | type[Head]) -> str:
    """The first paragraph of the class's own docstring, or else of its module's."""
    text = kind.__doc__ or sys.modules[kind.__module__].__doc__ or ""
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split())


def _setting(name: str, info: FieldInfo, note: str, is_common: bool) -> Setting:
    if get_origin(info.annotation) is Literal:
        note = f"One of: {', '.join(map(as_text, get_args(info.annotation)))}"
    default = None if info.is_required() else as_text(info.get_default(call_default_factory=True))
    return Setting(name, default, ". ".join(text for text in (info.description, note) if text), is_common)


def _assignment(setting: Setting) -> str:
    return f"{setting.name}={'(required)' if setting.default is None else setting.default}"


def _wrapped(first: str, text: str) -> str:
    lines = textwrap.wrap(text, max(_LINE_WIDTH - len(first), 40), break_long_words=False, break_on_hyphens=False)
    return (first + f"\n{' ' * len(first)}".join(lines)).rstrip()


def _in_brief(plugin: Plugin) -> str:
    title = f"  {plugin.name:<19} "
    if plugin.problem:
        return _wrapped(title, f"Unusable. {plugin.problem}")
    roles = {text.partition("=")[0] for text in plugin.inputs if "=" in text}
    own = [_assignment(each) for each in plugin.settings if not each.is_common and each.name not in roles]
    lines = [
        _wrapped(title, plugin.summary if plugin.provider == BUILT_IN else f"{plugin.summary} ({plugin.provider})")
    ]
    for label, items in ("inputs", plugin.inputs), ("settings", own):
        if items:
            lines.append(_wrapped(f"{'':<{len(title)}}{label + ':':<10}", ", ".join(items)))
    return "\n".join(lines)


def _in_detail(kind: str, plugin: Plugin) -> str:
    lines = [f"{kind} {plugin.name} ({plugin.provider})", _wrapped("", plugin.summary)]
    lines += [
        _wrapped("Inputs: ", ", ".join(plugin.inputs) or "none"),
        "Settings:" if plugin.settings else "Settings: none",
    ]
    width = min(max((len(_assignment(each)) for each in plugin.settings), default=0), 48)
    lines += [_wrapped(f"  {_assignment(each):<{width}}  ", each.description) for each in plugin.settings]
    return "\n".join(line for line in lines if line)
