"""SICNet's first step (section 2.1): RoBERTa learns the labels from the dialogue, and is then frozen."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import Example, select
from egocache.cache_schema.leaks import refuse_overlap, seen_in
from egocache.cache_schema.reader import describe_gaps
from egocache.cache_schema.recipe import Recipe
from egocache.finetuning.classifier import Classifier
from egocache.finetuning.learner import ClassifierLearner, Rows
from egocache.finetuning.settings import FineTuneSettings
from egocache.heads.training.folder import checked_folder, writing_to
from egocache.heads.training.loop import best_record, train_to_best
from egocache.heads.training.splits import check_seed, split_for_tuning
from egocache.pipeline.backbones.roberta.context_tokens import ContextTokenizer
from egocache.pipeline.backbones.roberta.dialogue import Dialogue
from egocache.pipeline.backbones.roberta.finetuned import FineTuning
from egocache.pipeline.builtin.roberta import Roberta, RobertaSettings
from egocache.pipeline.builtin.transcript import Transcript
from egocache.pipeline.extraction.extract import extract
from egocache.pipeline.extraction.graph import resolve
from egocache.pipeline.extraction.request import Request
from egocache.support.digests import digest_json, remembered_digest
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.files import write_json
from egocache.support.hardware import choose_device
from egocache.support.markers import Earlier
from egocache.support.settings import as_options
from egocache.support.terminal import log

(_TRANSCRIPT,) = Roberta.upstream
_PLAN = "finetune.json"
_CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class FineTuned:
    weights: str
    training_utterances: int
    tuning_utterances: int
    epoch: float  # how far training had got when the weights that were kept were taken
    tuning_map: float | None  # None unless the tuning split has both labels
    extract_command: str

    def describe(self) -> str:
        score = f", with {self.tuning_map:.1f} mAP on the tuning split" if self.tuning_map is not None else ""
        return (
            f"Fine-tuned on {self.training_utterances:,} utterances. {self.weights} holds the weights after "
            f"epoch {self.epoch:.3g}{score}.\nExtract with them:\n  {self.extract_command}"
        )


def finetune_roberta(
    cache: Cache, folder: str | os.PathLike[str], given: Mapping[str, object], seed: int, device: str, tensorboard: bool
) -> FineTuned:
    """Val is never read. If the folder holds this same fine-tuning, it is resumed, or left alone if it has finished."""
    check_seed(seed)
    torch_device = choose_device(device)
    out = checked_folder(folder, _PLAN, "a folder that finetune made")
    # A setting that is newer than the folder keeps the value that its training began with.
    begun = _read_plan(out)["plan"] if (out / _PLAN).exists() else FineTuneSettings.model_fields
    earlier = {key: value for key, value in Earlier.values_in(FineTuneSettings).items() if key not in begun}
    settings = FineTuneSettings.parse({**earlier, **given}, "finetune roberta")
    examples = select(cache, "train", labelled=True, unknown_speakers=settings.unknown_speakers)
    parts = split_for_tuning(cache, examples)

    settings = settings.for_size(len(parts[0]))
    start = Roberta(RobertaSettings.model_validate({"model": settings.model}))
    start.check_length(settings.max_tokens)
    seen_clips = sorted({example.clip for example in examples})
    seen = seen_in(
        cache.catalog, [cache.clip(clip) for clip in seen_clips], (cache.clip(e.clip).group for e in parts[0])
    )
    seen |= start.fitted_on() or seen
    refuse_overlap(seen, cache.catalog, (clip for clip in cache.catalog.clips.values() if clip.split == "val"), "val")
    transcript = _transcript(cache, seen_clips, device)
    tokenizer = ContextTokenizer(start.files()["tokenizer"], settings, settings.with_types)
    training, tuning = (_rows(cache, transcript, part, tokenizer, settings.context_s) for part in parts)

    plan = settings.model_dump(mode="json", exclude={"preset"}) | {
        "model": digest_json([remembered_digest(path) for path in start.files().values()]),
        "seed": seed,
        "data": digest_json([parts, training.contexts, tuning.contexts, transcript.key]),
    }
    with writing_to(out, tensorboard) as draw:
        stored = _stored_plan(out, plan)
        history = stored["history"]
        if history and (out / "config.json").exists():
            log.info("%s has already finished", out)
            draw(history)
        else:
            _refuse_foreign_weights(out, is_saving=bool(history) and (out / _CHECKPOINT).exists())
            if not tuning.contexts:
                log.warning("No group can be held out for tuning, so the last weights are kept.")
            log.info("Fine-tuning on %d utterances, tuning on %d, into %s", *map(len, parts), out)
            torch.manual_seed(seed)
            model = Classifier(start, settings, tokenizer)
            learner = ClassifierLearner(model, settings, training, tuning, seed, torch_device)
            try:
                history = train_to_best(learner, out / _CHECKPOINT, draw)
            except KeyboardInterrupt:
                log.warning("Repeat the command to resume.")
                raise
            write_json(out / _PLAN, stored | {"history": history})
            model.save(out, FineTuning(settings.context, {_TRANSCRIPT: transcript.key}, seen))
        (out / _CHECKPOINT).unlink(missing_ok=True)

    best = best_record(history)
    options = as_options({"roberta.model": out} | _unusual_settings(transcript))
    command = cache.extract_command(["roberta"], *options)
    return FineTuned(str(out), len(parts[0]), len(parts[1]), best["epoch"], best.get("tuning_map"), command)


def _transcript(cache: Cache, clips: list[str], device: str) -> Recipe:
    """The cache's current transcript, or else the default one. What the train split lacks of it is extracted."""
    recipe = cache.recipe(_TRANSCRIPT) if _TRANSCRIPT in cache.current else resolve([_TRANSCRIPT], {})[0]
    if cache.gaps(recipe, clips):
        extract(cache.store, Request(recipes=[recipe], splits=["train"]), device)
    if gaps := cache.gaps(recipe, clips):
        raise NotExtractedError(f"{describe_gaps(recipe, gaps)} Fix those clips, or take them out of the train split.")
    return recipe


def _unusual_settings(transcript: Recipe) -> dict[str, object]:
    defaults = Transcript.Settings.model_validate({}).model_dump(mode="json")
    settings = transcript.all_settings | transcript.locations
    return {f"{transcript.stage}.{key}": value for key, value in settings.items() if value != defaults.get(key)}


def _rows(
    cache: Cache, transcript: Recipe, examples: Sequence[Example], tokenizer: ContextTokenizer, context_s: float
) -> Rows:
    clips = {example.clip for example in examples}
    dialogues = {clip: Dialogue.of(cache.entry(transcript, clip), cache.clip(clip).wearer) for clip in clips}
    contexts = [tokenizer(dialogues[clip].turns(span, context_s)) for clip, span, _ in examples]
    return Rows(contexts, torch.tensor([example.label for example in examples], dtype=torch.float32))


def _stored_plan(out: Path, plan: dict[str, Any]) -> dict[str, Any]:
    """The contents of finetune.json, which is written if the folder is new. Another plan than this one is refused."""
    if not (out / _PLAN).exists():
        write_json(out / _PLAN, {"plan": plan, "history": []})
    stored = _read_plan(out)
    begun = Earlier.values_in(FineTuneSettings) | stored["plan"]
    if differing := [key for key in plan if begun.get(key) != plan[key]]:
        raise InputError(f"{out} was begun with other {', '.join(differing)}. Choose another --out.")
    return stored


def _read_plan(out: Path) -> dict[str, Any]:
    try:
        stored = json.loads((out / _PLAN).read_bytes())
        return {**stored, "plan": dict(stored["plan"]), "history": list(stored["history"])}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{out / _PLAN} is damaged. Restore it, or choose another --out.") from None


def _refuse_foreign_weights(out: Path, is_saving: bool) -> None:
    """Until its training ends, finetune writes none of the model's files, so any that are there are the user's."""
    found = [name for name in ("config.json", "model.safetensors", "tokenizer.json") if (out / name).exists()]
    if found and not is_saving:
        raise InputError(f"Fine-tuning would replace {out / found[0]}. Move that file, or choose another --out.")
