"""A run applied to one video: who spoke when, and whether to the wearer."""

from dataclasses import dataclass, replace
from pathlib import Path

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.dataset import Example
from egocache.cache_schema.recipe import in_order
from egocache.cache_schema.store import Store
from egocache.cache_schema.upkeep.garbage import predictions_root
from egocache.heads.head import dataset_for
from egocache.heads.inputs import silent_wearer_warning
from egocache.heads.runs.run import Run
from egocache.heads.runs.scorer import Scorer
from egocache.pipeline.extraction.extract import extract
from egocache.pipeline.extraction.request import Request
from egocache.pipeline.sources.folders import SOUND_SUFFIXES, VIDEO_SUFFIXES
from egocache.pipeline.sources.ingest import ingest
from egocache.prediction import rendering
from egocache.prediction.verdicts import Verdict, VerdictFiles, clock
from egocache.reporting.clips import FaceRecipes, Presence, texts_of
from egocache.support.digests import digest_json, remembered_digest
from egocache.support.errors import EgocacheError, InputError
from egocache.support.hardware import choose_device
from egocache.support.settings import Values, as_text, by_stage
from egocache.support.terminal import log

_MOST_DESCRIBED = 20


@dataclass(frozen=True)
class Prediction:
    """What `predict` found, and the files that it wrote."""

    run: str
    video: str
    cache: str  # where its faces, speech and features are kept
    utterances: list[Verdict]
    files: list[str]
    warnings: list[str]

    def describe(self) -> str:
        lines = [f"{clock(v.start)} to {clock(v.end)}  {v.summary}" for v in self.utterances[:_MOST_DESCRIBED]]
        if len(self.utterances) > _MOST_DESCRIBED:
            lines.append(f"and {len(self.utterances) - _MOST_DESCRIBED:,} more")
        to, not_to, own = map([verdict.to_wearer for verdict in self.utterances].count, (True, False, None))
        counts = f"Utterances: {to:,} to the wearer, {not_to:,} not to the wearer, {own:,} by the wearer."
        lines.append(counts if self.utterances else f"{self.video} has no speech to score.")
        return "\n".join([*lines, f"Wrote {', '.join(self.files)}.", f"Its features are kept in {self.cache}."])


def predict(
    run: Run, video: Path, out: str, render: str, settings: Values, cache: str, device: str, rotate: int | None
) -> Prediction:
    """See `egocache.predict`. Features are made by the run's own recipes, from faces cropped as in its training."""
    if not (video.is_file() and video.suffix.lower() in VIDEO_SUFFIXES | SOUND_SUFFIXES):
        raise InputError(f"{video} is not a video or sound file. Name one, such as an .mp4, .mov or .wav.")
    which_video = f"{video.resolve()} (content {remembered_digest(video)[:8]})"
    outputs = VerdictFiles(out, video.stem, which_video)
    rendered = rendering.destination(Path(render), which_video) if render else None
    scorer = run.load().to(choose_device(device))
    request = Request(recipes=run.recipes_to_extract(), settings=by_stage(settings), needs_utterances=True)

    store = Store(cache or _own_cache(video, {**settings, "rotate": rotate} if rotate else settings))
    box_only = run.seen.box_only == [True]
    ingested = ingest(store, [video], replace=False, box_only=box_only, rotation_deg=rotate, needs_speakers=True)
    (clip_id,) = ingested.videos.values()
    extracted = extract(store, replace(request, clip_ids=[clip_id]), device)
    if extracted.failures:
        raise EgocacheError(f"{video} cannot be scored: {extracted.failures[0]['cause']}")
    opened = Cache(store.root)
    clip = opened.clip(clip_id)
    assert clip.media

    entries = [standing(store, opened.recipe(name), clip).group for name in extracted.recipes]  # reused ones too
    warnings = [f"Clip {clip_id}: {text}" for entry in entries if entry for text in entry.attributes["warnings"]]
    verdicts, caveats = _judge(opened, run, scorer, clip)
    warnings = list(dict.fromkeys([*warnings, *caveats]))
    files = outputs.write(verdicts, {"run": str(run.path), "video": str(video), "warnings": warnings})
    if rendered:
        pose = FaceRecipes.among(request.recipes).pose
        boxes = read_boxes(store, clip.annotations["faces"])
        annotator = rendering.Annotator(verdicts, boxes, opened.entry(pose, clip_id) if pose else None)
        if rendering.render(clip.media, annotator, rendered):
            files.append(rendered.path)
        else:
            warnings.append(f"{video} has no picture, so nothing was rendered.")
    for text in warnings:
        if text not in extracted.warnings:
            log.warning("%s", text)
    return Prediction(str(run.path), str(video), str(store.root), verdicts, list(map(str, files)), warnings)


def _own_cache(video: Path, settings: Values) -> Path:
    """A private folder for this video and these settings, so that no training cache is changed unasked.

    A cache keeps its detection settings, so with one for each choice, no result depends on earlier commands.
    """
    root = predictions_root()
    key = digest_json([remembered_digest(video), {name: as_text(value) for name, value in settings.items()}])
    for folder in root, root / key:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # it may have been there already
    return root / key


def _judge(cache: Cache, run: Run, scorer: Scorer, clip: Clip) -> tuple[list[Verdict], list[str]]:
    """A verdict on each of the clip's utterances, and any reasons to doubt them."""
    texts = texts_of(cache, run.scoring_recipes.values(), clip)
    others = [span for span in texts if span.speaker != clip.wearer]
    scores, caveats = {}, [f"About the training data of {run.path}: {notice}" for notice in run.seen.notices]
    if clip.media and clip.media.digest in run.seen.media:
        caveats.append(f"{run.path} was fitted on this video, so these scores say nothing of how it does on new ones.")
    if others:
        examples = [Example(clip.id, span, None) for span in others]
        data = dataset_for(scorer.head.settings, cache, run.scoring_recipes, examples)
        scores = dict(zip(others, scorer.probabilities(scorer.logits(data).utterances).tolist(), strict=True))
        if caveat := silent_wearer_warning(scorer.head.settings, data):
            caveats.append(caveat)
    words = [recipe for recipe in in_order(run.scoring_recipes.values()) if recipe.traits.role == "words"]
    if any("media" not in recipe.reads for recipe in words) and texts and not any(texts.values()):
        caveats.append(f"{run.path} takes words from the dataset, not the sound, so it scored this video without any.")
    face_shares = Presence.of(cache, clip).shares
    verdicts = [
        Verdict(
            start=span.start_ms / 1000,
            end=span.end_ms / 1000,
            speaker=span.speaker,
            by_wearer=span not in scores,
            to_wearer=scores[span] >= 0.5 if span in scores else None,
            score=scores.get(span),
            face_share=round(face_shares.get(span, 0.0), 3) if span in scores else None,
            text=text,
        )
        for span, text in texts.items()
    ]
    return verdicts, caveats
