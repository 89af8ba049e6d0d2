"""A run's folder. Opening one unpickles nothing, and runs no code that the user has not trusted."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import safetensors.torch
from msgspec.json import Decoder
from safetensors import SafetensorError
from torch import Tensor

from egocache.cache_schema.recipe import Recipe, in_order
from egocache.cache_schema.seen import Seen
from egocache.heads.head import HEADS
from egocache.heads.runs import code
from egocache.heads.runs.scorer import Scorer
from egocache.support.errors import InputError
from egocache.support.files import write_atomically, write_json
from egocache.support.registry import CODE, is_file_reference
from egocache.support.settings import as_options, command

FORMAT = 1
Document = TypeVar("Document")


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """config.json. A field that is added later needs a default, which runs that lack it get."""

    format: int = FORMAT
    head: str  # a name, or the path that the user's file had
    code: str  # digest of its code, unless it is built in
    version: int = 1  # of the built-in head that it is, or builds on
    settings: dict[str, Any]  # resolved
    given: dict[str, str]  # those that the user set
    stand_ins: dict[str, str] = {}  # for each role that fell back to another stage, a sentence that says so
    training_only: list[str]  # roles
    seed: int
    cache: str
    cache_from_run: str = ""  # the same, relative to the run's folder
    data: str = ""  # digest of the training utterances, their labels and their entries
    skip_incomplete: bool = False


class Folds(msgspec.Struct, frozen=True):
    """folds.json: each labelled utterance of the train split, scored by the run that was trained without its fold."""

    count: int  # of folds
    scores: dict[str, float]  # each utterance's probability, by its id


class Run:
    """The files of a trained head.

    Args:
        trust_code: whether to run head and stage files that came with the run, and that this user has not run before.
    """

    def __init__(self, path: str | os.PathLike[str], trust_code: bool = False) -> None:
        self.path, self._trust_code = Path(path).expanduser(), trust_code
        self.weights = self.path / "model.safetensors"  # written last: it marks the run as finished
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.metrics = self.path / "metrics.jsonl"

    @property
    def exists(self) -> bool:
        return (self.path / "config.json").is_file()

    def start(self, config: Config, recipes: dict[str, Recipe], seen: Seen) -> None:
        """Writes what the folder lacks. A file that is there stays as it is, since its user may have edited it."""
        from_run = os.path.relpath(Path(config.cache).resolve(), self.path.resolve())
        self.write_missing("config", msgspec.structs.replace(config, cache_from_run=from_run))
        self.write_missing("recipes", recipes)
        self.write_missing("seen", seen)
        if is_file_reference(config.head):
            code.keep(code.head_files(config.head), self.path / code.HEAD_FOLDER)
        for recipe in in_order(recipes.values()):
            if CODE in recipe.locations and not (folder := self.path / "code" / recipe.name).exists():
                code.keep(code.stage_files(recipe), folder)

    def write_missing(self, name: str, document: object) -> None:
        if not (path := self.path / f"{name}.json").exists():
            write_json(path, msgspec.to_builtins(document))

    def append_epochs(self, history: list[dict[str, Any]]) -> None:
        """Adds the epochs that metrics.jsonl does not have yet."""
        new = history[max((epoch.get("epoch", 0) for epoch in self.epochs), default=0) :]
        with self.metrics.open("a") as file:
            file.write("".join(json.dumps(epoch) + "\n" for epoch in new))

    @property
    def epochs(self) -> list[dict[str, Any]]:
        """Each epoch's losses and time. A head with nothing to learn has none."""
        return self._read(self.metrics.name, Decoder(dict[str, Any]).decode_lines) if self.metrics.exists() else []

    @property
    def config(self) -> Config:
        if not self.exists:
            raise InputError(f"{self.path} is not a run: it has no config.json. Name a folder made by train-head.")
        stored = self._read("config.json", Decoder(dict[str, Any]).decode)
        if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
            raise InputError(f"{self.path} has run format {stored['format']}, newer than {FORMAT}. Upgrade egocache.")
        return self._read("config.json", Decoder(Config).decode)

    @property
    def recipes(self) -> dict[str, Recipe]:
        """The recipe of each role."""
        return self._read("recipes.json", Decoder(dict[str, Recipe]).decode)

    @property
    def scoring_recipes(self) -> dict[str, Recipe]:
        return {role: recipe for role, recipe in self.recipes.items() if role not in self.config.training_only}

    @property
    def seen(self) -> Seen:
        return self._read("seen.json", Decoder(Seen).decode)

    @property
    def fold_count(self) -> int:
        """0 unless the run was cross-validated."""
        return self._read("folds.json", Decoder(Folds).decode).count if (self.path / "folds.json").exists() else 0

    @property
    def fold_scores(self) -> dict[str, float]:
        return self._read("folds.json", Decoder(Folds).decode).scores

    def recipes_to_extract(self) -> list[Recipe]:
        """The recipes that scoring needs, with users' stages pointing at code that is there and may be run."""

        def runnable(recipe: Recipe) -> Recipe:
            locations = dict(recipe.locations)
            if CODE in locations:
                file = code.runnable(self.path, f"code/{recipe.name}", Path(locations[CODE]), self._trust_code)
                locations[CODE] = str(file)
            upstream = {name: runnable(parent) for name, parent in recipe.upstream.items()}
            return msgspec.structs.replace(recipe, locations=locations, upstream=upstream)

        return [runnable(recipe) for recipe in self.scoring_recipes.values()]

    def _read(self, name: str, decode: Callable[[bytes], Document]) -> Document:
        try:
            return decode((self.path / name).read_bytes())
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(f"{self.path / name} is not part of a whole run ({error}). Restore it.") from None

    def resume_command(self, *options: object) -> str:
        config = self.config
        skipping = ["--skip-incomplete"] if config.skip_incomplete else []
        common = "--out", self.path, "--cache", config.cache, "--seed", config.seed
        return command("train-head", config.head, *common, *as_options(config.given), *skipping, *options)

    def load(self) -> Scorer:
        """The trained head. It is refused if its code has changed, because its scores might then change too."""
        config, head = self.config, self.config.head
        if not self.weights.exists():
            raise InputError(f"{self.path} has not finished training. Resume it with: {self.resume_command()}")
        if is_file_reference(head):
            head = str(code.runnable(self.path, code.HEAD_FOLDER, Path(head), self._trust_code))
        if code.digest_of_head(head) != config.code:
            raise InputError(
                f"{config.head} has changed since {self.path} was trained, or code that it imports has. "
                f"Restore it, in its place or in {self.path / code.HEAD_FOLDER}, or train a new run."
            )
        if (version := HEADS.find(head).built_in_version()) != config.version:
            raise InputError(
                f"{self.path} was trained with version {config.version} of its head, and this egocache has version "
                f"{version}, which scores differently. Use the egocache that trained it, or train a new run."
            )
        scorer = Scorer(head, config.settings, self.recipes)
        try:
            scorer.load_state_dict(read_tensors(self.weights)[0])
        except RuntimeError as error:
            raise InputError(f"{self.weights} does not fit head '{config.head}' as it is now: {error}") from None
        return scorer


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
