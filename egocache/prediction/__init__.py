"""A run applied to one video: who spoke when, and whether to the wearer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.catalog import read_boxes
from egocache.cache_schema.clip import Clip
from egocache.cache_schema.coverage import standing
from egocache.cache_schema.dataset import Example
from egocache.cache_schema.recipe import in_order
from egocache.cache_schema.store import Store
from egocache.heads.head import dataset_for
from egocache.heads.runs.run import Run
from egocache.heads.runs.scorer import Scorer
from egocache.pipeline.extraction.extract import extract
from egocache.pipeline.sources.ingest import ingest
from egocache.pipeline.sources.videos import SOUND_SUFFIXES, VIDEO_SUFFIXES
from egocache.prediction import rendering
from egocache.prediction.annotator import Annotator
from egocache.prediction.verdicts import SUFFIXES, Verdict, check_replaceable, clock, write_verdicts
from egocache.reporting.clips import Presence, texts_of
from egocache.reporting.pictures import FaceRecipes
from egocache.support.digests import digest_json, remembered_digest
from egocache.support.errors import EgocacheError, InputError
from egocache.support.hardware import choose_device
from egocache.support.settings import as_text
from egocache.support.terminal import log

_MOST_DESCRIBED = 20


@dataclass(frozen=True)
class Prediction:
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
    run: Path,
    video: Path,
    *,
    out: Path | None,
    render: Path | None,
    settings: Mapping[str, object],
    cache: Path | None,
    device: str,
) -> Prediction:
    """Without `cache`, each video gets a cache of its own, so that no training cache is ever changed unasked.

    `settings` are for detection. Features are made by the run's own recipes, from faces cropped as in training.
    """
    trained = Run(run)
    if not (video.is_file() and video.suffix.lower() in VIDEO_SUFFIXES | SOUND_SUFFIXES):
        raise InputError(f"{video} is not a video or sound file. Name one, such as an .mp4, .mov or .wav.")
    paths = _output_paths(video, out)
    check_replaceable(paths)
    if render:
        if render.exists() and render.samefile(video):
            raise InputError(f"--render {render} is the input video. Choose another name.")
        rendering.check_destination(render)
    scorer = trained.load().to(choose_device(device))
    recipes = list(trained.scoring_recipes.values())

    store = Store(cache or _own_cache(video, settings))
    (clip_id,) = ingest(store, [video], replace=False, box_only=trained.seen.box_only == [True]).videos.values()
    extracted = extract(store, recipes, (), device, None, detection_settings=settings, clip_ids=[clip_id])
    if extracted.failures:
        raise EgocacheError(f"{video} cannot be scored: {extracted.failures[0]['cause']}")
    opened = Cache(store.root)
    clip = opened.clip(clip_id)
    assert clip.media
    warnings = []

    def warn(text: str) -> None:
        if text not in extracted.warnings:
            log.warning("%s", text)
        warnings.append(text)

    entries = [standing(store, opened.recipe(name), clip).group for name in extracted.recipes]  # reused ones too
    for text in dict.fromkeys(text for entry in entries if entry for text in entry.attributes["warnings"]):
        warn(f"Clip {clip_id}: {text}")
    if clip.media.digest in trained.seen.media:
        warn(f"{run} was fitted on this video, so these scores say nothing of how it does on new ones.")
    verdicts = _judge(opened, trained, scorer, clip)
    reads_given_text = any(r.stage == "transcript" and "media" not in r.reads for r in in_order(recipes))
    if reads_given_text and verdicts and not any(verdict.text for verdict in verdicts):
        warn(f"{run} takes words from the dataset (transcript.source=dataset), so it scored this video without any.")
    write_verdicts(paths, verdicts, {"run": str(run), "video": str(video), "warnings": warnings})
    files = list(paths.values())
    if render:
        pose = FaceRecipes.among(recipes).pose
        boxes = read_boxes(store, clip.annotations["faces"])
        annotator = Annotator(verdicts, boxes, opened.entry(pose, clip_id) if pose else None)
        if rendering.render(clip.media, annotator, render):
            files.append(render)
        else:
            warn(f"{video} has no picture, so nothing was rendered.")
    return Prediction(str(run), str(video), str(store.root), verdicts, list(map(str, files)), warnings)


def _own_cache(video: Path, settings: Mapping[str, object]) -> Path:
    """A cache keeps its detection settings, so each choice gets its own: no result depends on earlier commands."""
    key = digest_json([remembered_digest(video), {name: as_text(value) for name, value in settings.items()}])
    return user_cache_path("egocache") / "predictions" / key


def _output_paths(video: Path, out: Path | None) -> dict[str, Path]:
    stem = out or Path()
    if stem.is_dir():
        stem /= video.stem
    elif stem.suffix in SUFFIXES:
        stem = stem.with_suffix("")
    return {suffix: stem.with_name(stem.name + suffix) for suffix in SUFFIXES}


def _judge(cache: Cache, run: Run, scorer: Scorer, clip: Clip) -> list[Verdict]:
    texts = texts_of(cache, run.scoring_recipes.values(), clip)
    others = [span for span in texts if span.speaker != clip.wearer]
    scores = {}
    if others:
        examples = [Example(clip.id, span, None) for span in others]
        data = dataset_for(scorer.head.settings, cache, run.scoring_recipes, examples)
        scores = dict(zip(others, scorer.probabilities(scorer.logits(data).utterances).tolist(), strict=True))
    face_shares = Presence.of(cache, clip).shares
    return [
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
