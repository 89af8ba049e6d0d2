"""SICNet's first step (section 2.1): RoBERTa learns the labels from the dialogue, and is then frozen."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from egocache.cache_schema.cache import Cache, describe_gaps
from egocache.cache_schema.dataset import Example, select
from egocache.cache_schema.recipe import Recipe
from egocache.cache_schema.seen import Seen, tuning_groups
from egocache.finetuning import FineTuned
from egocache.finetuning.classifier import Classifier
from egocache.finetuning.loop import Rows, Trainer
from egocache.finetuning.settings import FineTuneSettings
from egocache.heads.training.selection import best_record
from egocache.pipeline.backbones.roberta.context_tokens import ContextTokenizer
from egocache.pipeline.backbones.roberta.dialogue import Dialogue
from egocache.pipeline.backbones.roberta.finetuned import FineTuning
from egocache.pipeline.builtin.roberta import Roberta, RobertaSettings
from egocache.pipeline.builtin.transcript import Transcript
from egocache.pipeline.extraction.extract import extract
from egocache.pipeline.extraction.graph import resolve
from egocache.support.digests import digest_json, remembered_digest
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.files import write_json
from egocache.support.hardware import choose_device
from egocache.support.settings import as_options
from egocache.support.terminal import log

_PLAN = "finetune.json"
_CHECKPOINT = "checkpoint.safetensors"


def finetune_roberta(cache: Cache, out: Path, given: Mapping[str, object], seed: int, device: str) -> FineTuned:
    settings = FineTuneSettings.parse(given, "finetune roberta")
    torch_device = choose_device(device)
    _refuse_foreign(out)
    examples = select(cache, "train", labelled=True, unknown_speakers=False)
    held_out = tuning_groups(cache.catalog)
    parts = [
        [e for e in examples if (cache.clip(e.clip).group in held_out) == is_tuning] for is_tuning in (False, True)
    ]
    if len({example.label for example in parts[0]}) < 2:
        raise InputError(
            "Fine-tuning needs both labels, 1 and 0, outside the groups held out for tuning. Label more utterances "
            "in the train split, and ingest again."
        )

    settings = settings.for_size(len(parts[0]))
    start = Roberta(RobertaSettings.model_validate({"model": settings.model}))
    start.check_length(settings.max_tokens)
    seen_clips = sorted({example.clip for example in examples})
    seen = Seen.of([cache.clip(clip) for clip in seen_clips], (cache.clip(e.clip).group for e in parts[0]))
    seen |= start.fitted_on() or seen
    seen.refuse_overlap((clip for clip in cache.catalog.clips.values() if clip.split == "val"), "val")
    transcript = _transcript(cache, seen_clips, device)
    tokenizer = ContextTokenizer(start.files()["tokenizer"], settings, settings.with_types)
    training, tuning = (_rows(cache, transcript, part, tokenizer, settings.context_s) for part in parts)

    plan = settings.model_dump(mode="json", exclude={"preset"}) | {
        "model": digest_json([remembered_digest(path) for path in start.files().values()]),
        "seed": seed,
        "data": digest_json([parts, training.contexts, tuning.contexts, transcript.key]),
    }
    with _claim(out, plan) as history:
        if (out / "config.json").exists() and history:
            log.info("%s has already finished", out)
        else:
            if not tuning.contexts:
                log.warning("No group can be held out for tuning, so the last weights are kept.")
            log.info("Fine-tuning on %d utterances, tuning on %d, into %s", *map(len, parts), out)
            torch.manual_seed(seed)
            model = Classifier(start, settings, tokenizer)
            history = Trainer(model, settings, torch_device).fit(training, tuning, out / _CHECKPOINT, seed)
            write_json(out / _PLAN, {"plan": plan, "history": history})
            model.save(out, FineTuning(settings.context, {"transcript": transcript.key}, seen))
        (out / _CHECKPOINT).unlink(missing_ok=True)

    best = best_record(history)
    options = as_options({"roberta.model": out} | _unusual_settings(transcript))
    command = cache.extract_command(["roberta"], *options)
    return FineTuned(str(out), len(parts[0]), len(parts[1]), best["epoch"], best.get("tuning_map"), command)


def _transcript(cache: Cache, clips: list[str], device: str) -> Recipe:
    """The cache's current one, or else the default one. What the train split lacks of it is extracted."""
    recipe = cache.recipe("transcript") if "transcript" in cache.current else resolve(["transcript"], {})[0]
    if cache.gaps(recipe, clips):
        extract(cache.store, [recipe], ["train"], device, None)
    if gaps := cache.gaps(recipe, clips):
        raise NotExtractedError(f"{describe_gaps(recipe, gaps)} Mend those clips, or take them out of the train split.")
    return recipe


def _unusual_settings(transcript: Recipe) -> dict[str, object]:
    defaults = Transcript.Settings.model_validate({}).model_dump(mode="json")
    settings = transcript.settings | transcript.locations
    return {f"transcript.{key}": value for key, value in settings.items() if value != defaults.get(key)}


def _rows(
    cache: Cache, transcript: Recipe, examples: Sequence[Example], tokenizer: ContextTokenizer, context_s: float
) -> Rows:
    clips = {example.clip for example in examples}
    dialogues = {clip: Dialogue.of(cache.entry(transcript, clip), cache.clip(clip).wearer) for clip in clips}
    contexts = [tokenizer(dialogues[clip].turns(span, context_s)) for clip, span, _ in examples]
    return Rows(contexts, torch.tensor([example.label for example in examples], dtype=torch.float32))


def _refuse_foreign(out: Path) -> None:
    is_in_use = out.exists() and (out.is_file() or any(not path.name.startswith(".") for path in out.iterdir()))
    if is_in_use and not (out / _PLAN).is_file():
        raise InputError(f"{out} exists and was not made by finetune. Choose a new or empty folder for --out.")


@contextmanager
def _claim(out: Path, plan: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    """Holds the folder, which must be new or have this same plan. Yields its history, if training has ended."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {out}: {error.strerror}. Choose another --out.") from None
    try:
        with FileLock(out / ".lock", blocking=False):
            if not (out / _PLAN).exists():
                write_json(out / _PLAN, {"plan": plan, "history": []})
            try:
                stored = json.loads((out / _PLAN).read_bytes())
                differing, history = [key for key in plan if stored["plan"][key] != plan[key]], stored["history"]
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{out / _PLAN} is damaged. Restore it, or choose another --out.") from None
            if differing:
                raise InputError(f"{out} was begun with other {', '.join(differing)}. Choose another --out.")
            for partial in out.glob(".*.partial"):  # a checkpoint that a kill cut short
                partial.unlink()
            yield history
    except Timeout:
        raise InputError(f"Another process is fine-tuning into {out}. Choose another --out.") from None
    except KeyboardInterrupt:
        log.warning("Repeat the command to resume.")
        raise
