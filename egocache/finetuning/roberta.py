"""SICNet's first step (section 2.1): RoBERTa learns the labels from the dialogue, and is then frozen."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.dataset import select
from egocache.cache_schema.leaks import refuse_overlap, seen_in
from egocache.cache_schema.reader import describe_gaps
from egocache.cache_schema.recipe import Recipe
from egocache.finetuning.classifier import Classifier, FineTuneSettings
from egocache.heads.batching import bucket
from egocache.heads.training.loop import Learner, best_record, checked_folder, train_to_best, writing_to
from egocache.heads.training.setup import check_seed, labels_of, split_for_tuning
from egocache.pipeline.backbones.roberta.dialogue import Context, ContextSettings, ContextTokenizer, Dialogue
from egocache.pipeline.builtin.roberta import FineTuning, Roberta, RobertaSettings
from egocache.pipeline.builtin.transcript import Transcript
from egocache.pipeline.extraction.extract import extract
from egocache.pipeline.extraction.graph import resolve
from egocache.pipeline.extraction.request import Request
from egocache.support.digests import digest_json, remembered_digest
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.files import write_json
from egocache.support.hardware import choose_device, computing_in, training_dtype, upload
from egocache.support.markers import Earlier
from egocache.support.settings import as_options
from egocache.support.terminal import log, progress

(_TRANSCRIPT,) = Roberta.upstream
_PLAN = "finetune.json"
_CHECKPOINT = "checkpoint.safetensors"
_ROUNDS_PER_EPOCH = 2
_WARM_UP_SHARE = 0.1
Rows = tuple[list[Context], Tensor]  # and their labels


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
    begun = _read_record(out).get("plan")
    earlier = {key: value for key, value in Earlier.values_in(FineTuneSettings).items() if begun and key not in begun}
    settings = FineTuneSettings.parse({**earlier, **given}, "finetune roberta")
    examples = select(cache, "train", labelled=True, unknown_speakers=settings.unknown_speakers)
    parts = split_for_tuning(cache, examples)

    settings = settings.for_size(len(parts[0]))
    start = Roberta(RobertaSettings.model_validate({"model": settings.model}))
    start.check_length(settings.max_tokens)
    clips = sorted({example.clip for example in examples})
    seen = seen_in(cache.catalog, list(map(cache.clip, clips)), (cache.clip(e.clip).group for e in parts[0]))
    seen |= start.fitted_on() or seen
    refuse_overlap(seen, cache.catalog, (clip for clip in cache.catalog.clips.values() if clip.split == "val"), "val")
    transcript = _transcript(cache, clips, device)
    tokenizer = ContextTokenizer(start.files()["tokenizer"], settings, settings.with_types)
    dialogues = {clip: Dialogue.of(cache.entry(transcript, clip), cache.clip(clip).wearer) for clip in clips}
    contexts = [[tokenizer(dialogues[e.clip].turns(e.span, settings.context_s)) for e in part] for part in parts]

    plan = settings.model_dump(mode="json", exclude={"preset"}) | {
        "model": digest_json([remembered_digest(path) for path in start.files().values()]),
        "seed": seed,
        "data": digest_json([parts, *contexts, transcript.key]),
    }
    with writing_to(out, tensorboard) as draw:
        record = _read_record(out) or {"plan": plan, "history": []}
        if differing := [key for key in plan if (earlier | record["plan"]).get(key) != plan[key]]:
            raise InputError(f"{out} was begun with other {', '.join(differing)}. Choose another --out.")
        history = record["history"]
        if history and (out / "config.json").exists():
            log.info("%s has already finished", out)
            draw(history)
        else:
            # Until its training ends, finetune writes none of these files, so any that are there are the user's.
            found = [name for name in ("config.json", "model.safetensors", "tokenizer.json") if (out / name).exists()]
            if found and not (history and (out / _CHECKPOINT).exists()):
                raise InputError(f"Fine-tuning would replace {out / found[0]}. Move it, or choose another --out.")
            if not begun:
                write_json(out / _PLAN, record)
            if not parts[1]:
                log.warning("No group can be held out for tuning, so the last weights are kept.")
            log.info("Fine-tuning on %d utterances, tuning on %d, into %s", *map(len, parts), out)
            torch.manual_seed(seed)
            model = Classifier(start, settings, tokenizer).to(torch_device)
            rows = list(zip(contexts, map(labels_of, parts), strict=True))
            try:
                history = train_to_best(_learner(model, settings, rows, seed), out / _CHECKPOINT, draw)
            except KeyboardInterrupt:
                log.warning("Repeat the command to resume.")
                raise
            write_json(out / _PLAN, record | {"history": history})
            context = {key: plan[key] for key in ContextSettings.model_fields}
            model.save(out, FineTuning(context, {_TRANSCRIPT: transcript.key}, seen))
        (out / _CHECKPOINT).unlink(missing_ok=True)

    best = best_record(history)
    usual = Transcript.Settings.model_validate({}).model_dump(mode="json")
    own = transcript.all_settings | transcript.locations
    unusual = {f"{_TRANSCRIPT}.{key}": value for key, value in own.items() if value != usual.get(key)}
    command = cache.extract_command(["roberta"], *as_options({"roberta.model": out} | unusual))
    return FineTuned(str(out), len(parts[0]), len(parts[1]), best["epoch"], best.get("tuning_map"), command)


def _learner(model: Classifier, settings: FineTuneSettings, parts: list[Rows], seed: int) -> Learner:
    """Each round is half an epoch. The learning rates rise and then fall linearly."""
    (training, labels), (tuning, tuning_labels) = parts
    device, new = model.output.weight.device, model.new_parameters()
    dtype = training_dtype(device, is_mixed=settings.precision == "auto")
    groups = [{"params": [p for p in model.parameters() if (p in new) == is_new]} for is_new in (False, True)]
    optimiser = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    rounds = []
    for epoch in range(settings.epochs):
        dealt = bucket([len(each.ids) for each in training], settings.batch_size, np.random.default_rng([seed, epoch]))
        size = math.ceil(len(dealt) / _ROUNDS_PER_EPOCH)
        rounds += [dealt[start : start + size] for start in range(0, len(dealt), size)]
    *first_steps, step_count = accumulate(map(len, rounds), initial=0)
    round_ends = [round(step / step_count * settings.epochs, 2) for step in [*first_steps[1:], step_count]]

    def batches(index: int) -> Iterator[tuple[list[int], int]]:
        torch.manual_seed(int(np.random.default_rng([seed, first_steps[index]]).integers(2**63)))
        with progress(f"Fine-tuning to epoch {round_ends[index]:g}", len(rounds[index]), "batches") as advance:
            for step, rows in enumerate(rounds[index], start=first_steps[index]):
                share_done = (step + 0.5) / step_count
                scale = min(share_done / _WARM_UP_SHARE, (1 - share_done) / (1 - _WARM_UP_SHARE))
                optimiser.param_groups[0]["lr"] = scale * settings.learning_rate
                optimiser.param_groups[1]["lr"] = scale * settings.new_learning_rate
                yield rows, len(rows)
                advance(1)

    def loss(rows: list[int]) -> Tensor:
        logits = model([training[row] for row in rows])
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, upload(labels[rows], device))

    def tuning_logits() -> Tensor:
        logits = torch.zeros(len(tuning))
        with torch.no_grad(), computing_in(device, dtype):
            for rows in bucket([len(each.ids) for each in tuning], settings.batch_size):
                logits[rows] = model.eval()([tuning[row] for row in rows]).cpu()
        return logits

    return Learner(model, optimiser, dtype, round_ends, batches, loss, tuning_logits, tuning_labels)


def _transcript(cache: Cache, clips: list[str], device: str) -> Recipe:
    """The cache's current transcript, or else the default one. What the train split lacks of it is extracted."""
    recipe = cache.recipe(_TRANSCRIPT) if _TRANSCRIPT in cache.current else resolve([_TRANSCRIPT], {})[0]
    if cache.gaps(recipe, clips):
        extract(cache.store, Request(recipes=[recipe], splits=["train"]), device)
    if gaps := cache.gaps(recipe, clips):
        raise NotExtractedError(f"{describe_gaps(recipe, gaps)} Fix those clips, or take them out of the train split.")
    return recipe


def _read_record(out: Path) -> dict[str, Any]:
    """The plan that training began with, and its history once it has ended. Empty for a new folder."""
    try:
        record = msgspec.json.decode((out / _PLAN).read_bytes(), type=dict[str, Any])
        return record | {"plan": dict(record["plan"]), "history": list(record["history"])}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{out / _PLAN} is damaged. Restore it, or choose another --out.") from None
