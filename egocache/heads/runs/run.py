"""A run's folder. It holds JSON and safetensors only, so opening one unpickles nothing."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.seen import Seen
from egocache.heads.head import HEADS
from egocache.heads.runs.scorer import Scorer
from egocache.support.digests import digest_file, digest_json
from egocache.support.errors import InputError
from egocache.support.files import write_atomically, write_json
from egocache.support.settings import as_options, command

FORMAT = 1


class Config(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    head: str  # a name, or the path of the user's file
    code: str  # digest of its code, unless it is built in
    settings: dict[str, Any]  # resolved
    given: dict[str, str]  # those that the user set
    training_only: list[str]  # roles
    seed: int
    cache: str
    data: str  # digest of the training utterances, their labels and their entries
    skip_incomplete: bool = False


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.weights = self.path / "model.safetensors"  # written last: it marks the run as finished
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.metrics = self.path / "metrics.jsonl"

    @property
    def exists(self) -> bool:
        return (self.path / "config.json").is_file()

    def start(self, config: Config, recipes: dict[str, Recipe], seen: Seen) -> None:
        for name, document in ("config", config), ("recipes", recipes), ("seen", seen):
            write_json(self.path / f"{name}.json", msgspec.to_builtins(document))

    @property
    def config(self) -> Config:
        if not self.exists:
            raise InputError(f"{self.path} is not a run: it has no config.json. Name a folder made by train-head.")
        stored = self._read("config", dict[str, Any])
        if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
            raise InputError(f"{self.path} has run format {stored['format']}, newer than {FORMAT}. Upgrade egocache.")
        return self._read("config", Config)

    @property
    def recipes(self) -> dict[str, Recipe]:
        """By role."""
        return self._read("recipes", dict[str, Recipe])

    @property
    def scoring_recipes(self) -> dict[str, Recipe]:
        training_only = self.config.training_only
        return {role: recipe for role, recipe in self.recipes.items() if role not in training_only}

    @property
    def seen(self) -> Seen:
        return self._read("seen", Seen)

    def _read(self, name: str, kind: Any) -> Any:
        try:
            return msgspec.json.decode((self.path / f"{name}.json").read_bytes(), type=kind)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(f"{self.path / name}.json is not part of a whole run ({error}). Restore it.") from None

    def resume_command(self) -> str:
        config = self.config
        options = as_options(config.given) + ["--skip-incomplete"] * config.skip_incomplete
        place = "--out", self.path, "--cache", config.cache
        return command("train-head", config.head, *place, "--seed", config.seed, *options)

    def load(self) -> Scorer:
        config = self.config
        if not self.weights.exists():
            raise InputError(f"{self.path} has not finished training. Resume it with: {self.resume_command()}")
        if code_of(config.head) != config.code:
            raise InputError(
                f"{config.head} has changed since {self.path} was trained, or code that it imports has. "
                "Restore it, or train a new run."
            )
        scorer = Scorer(config.head, config.settings, self.recipes)
        try:
            scorer.load_state_dict(read_tensors(self.weights)[0])
        except RuntimeError as error:
            raise InputError(f"{self.weights} does not fit head '{config.head}' as it is now: {error}") from None
        return scorer


def code_of(head: str) -> str:
    """The digest of a head's code, unless it is built in."""
    files = HEADS.outside_code(HEADS.find(head)).values()
    return digest_json([digest_file(path) for path in files]) if files else ""


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: object = None) -> None:
    on_cpu = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}  # untied
    write_atomically(path, safetensors.torch.save(on_cpu, {"notes": json.dumps(notes)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            notes = json.loads((file.metadata() or {}).get("notes", "null"))
            return {name: file.get_tensor(name).clone() for name in file.keys()}, notes  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or train a new run.") from None
