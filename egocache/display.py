"""Results as text for people. Ids and paths are printed as they are, never as markup."""

from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from egocache.cache_schema.upkeep.status import describe_dataset
from egocache.support.settings import command
from egocache.support.terminal import some

if TYPE_CHECKING:
    from egocache.api.runs import Trained
    from egocache.api.upkeep import Verification
    from egocache.cache_schema.upkeep.garbage import GarbageReport
    from egocache.cache_schema.upkeep.status import Status
    from egocache.demo import DemoReport
    from egocache.heads.scoring.evaluation import Evaluation
    from egocache.heads.scoring.submission import Submission
    from egocache.heads.training.sweep import Sweep
    from egocache.pipeline.extraction.estimate import Estimate
    from egocache.pipeline.extraction.extract import ExtractReport


def show(result: Any) -> None:
    if hasattr(result, "describe"):
        print(result.describe())
    else:
        _BY_TYPE[type(result).__name__](result)  # by name, so that showing one result imports no other's module


def _table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def _percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def _extract(report: "ExtractReport") -> None:
    print(f"Computed {report.computed:,}, reused {report.reused:,}, failed {report.failed:,} (stage, clip) entries.")
    stages: dict[tuple[str, str], list[str]] = {}
    for failure in report.failures:
        stages.setdefault((failure["clip"], failure["cause"]), []).append(failure["stage"])
    for (clip, cause), names in stages.items():
        print(f"Failed: clip {clip} ({', '.join(names)}): {cause}")


def _estimate(estimate: "Estimate") -> None:
    def duration(seconds: float) -> timedelta:
        return timedelta(seconds=round(seconds))

    if estimate.stages:
        rows = [
            (s.recipe, len(s.clips), duration(s.seconds), decimal(s.size_bytes), some(s.clips, 2))
            for s in estimate.stages
        ]
        _table(("Recipe", "Clips", "Time", "Disk", "Which"), rows)
    print(
        f"Would compute {estimate.to_compute:,} entries and reuse {estimate.reused:,}: about "
        f"{duration(estimate.seconds)} in one process on this machine, and {decimal(estimate.size_bytes)}."
    )


def _evaluation(result: "Evaluation") -> None:
    headline = f"mAP {_percent(result.map)}, accuracy {result.accuracy:.1f}"
    print(f"{result.split}: {headline}, on {result.utterances:,} utterances of known speakers")
    inputs = ", ".join(f"{role}={recipe}" for role, recipe in result.inputs.items()) or "none"
    print(f"Expected calibration error {result.calibration_error:.3f}. Inputs from the cache: {inputs}\n")
    rows = [
        (
            *(s.unit, "kept" if s.unknown_speakers else "left out", f"{s.rows:,}", _percent(s.map)),
            *(" to ".join(map(_percent, s.map_interval or [None])), _percent(s.accuracy)),
        )
        for s in result.scores
    ]
    _table(("Unit", "Unknown speakers", "Rows", "mAP", "95% interval", "Accuracy"), rows)
    titles = {"snr_db": "SNR (dB)", "faces_removed": "Share of faces removed", "people": "People", "clips": "Clip"}
    for name, points in vars(result.robustness).items() if result.robustness else ():
        if points:
            print()
            cells = [(p.at, f"{p.utterances:,}", _percent(p.map), _percent(p.accuracy)) for p in points]
            _table((titles[name], "Utterances", "mAP", "Accuracy"), cells)
    if result.skipped_clips:
        print(f"This covers {result.coverage:.1%} of the split. Left out: {some(result.skipped_clips)}.")


def _trained(result: "Trained") -> None:
    print(f"Run: {result.run}")
    if result.val:
        _evaluation(result.val)
    else:
        print("There is no val score, as the cache has no labelled val split.")


def _submission(result: "Submission") -> None:
    print(f"Wrote {result.path}: a score for each of the {result.rows:,} face images of {result.segments:,} segments.")


def _sweep(result: "Sweep") -> None:
    from egocache.heads.training.sweep import HEADER

    _table(HEADER, (row.cells() for row in result.rows))
    print(f"Mean ± standard deviation, per utterance of known speakers. Runs, CSV and Markdown are in {result.out}.")
    for run, cause in result.failures.items():
        print(f"Failed: {run}: {cause}")


def _status(status: "Status") -> None:
    print(f"{status.cache}: {describe_dataset(status.clips, status.utterances, status.labelled)}")
    if not status.recipes:
        print("No features yet. See: egocache extract --help")
        return
    rows = [
        (
            ("* " if r.current else "  ") + r.recipe,
            f"{r.ready:,}/{r.ready + len(r.problems):,}",
            decimal(r.size_bytes),
            "" if r.present_share is None else f"{1 - r.present_share:.0%}",
            " ".join(f"{key}={value}" for key, value in r.settings.items()),
        )
        for r in status.recipes
    ]
    _table(("Recipe", "Clips", "Size", "Masked", "Settings"), rows)
    print("* is what readers get. To choose another: egocache use STAGE@KEY")
    for recipe in status.recipes:
        if not recipe.current:
            print(f"{recipe.recipe} is not current. {'; '.join(recipe.changes)}")
            continue
        clips: dict[str, list[str]] = {}
        for problem in recipe.problems:
            clips.setdefault(f"{problem.reason} ({problem.condition})", []).append(problem.clip)
        for reason, names in clips.items():
            print(f"{recipe.stage}, clip {some(names)}: {reason}")
        for warning in recipe.warnings:
            print(f"{recipe.stage}, {warning}")


def _verification(result: "Verification") -> None:
    for damage in result.damaged:
        print(f"Damaged: {damage.what}{f' of clip {damage.clip}' * bool(damage.clip)}: {damage.cause}")
    print(f"Checked {result.checked:,} entries, recomputed {result.recomputed:,}: {len(result.damaged):,} damaged.")
    for mend in dict.fromkeys(damage.mend for damage in result.damaged):
        print(f"To repair: {mend}")


def _garbage(report: "GarbageReport") -> None:
    for item in report.items:
        print(f"{decimal(item.size_bytes):>10}  {item.path}: {item.reason}")
    print(
        f"{'Removed' if report.removed else 'Would remove'} {len(report.items):,} items, {decimal(report.size_bytes)}."
    )
    if report.items and not report.removed:
        print("Add --delete to remove them.")
    if report.live_writers:
        print("Something is writing to this cache, so only abandoned files were considered.")


def _demo(report: "DemoReport") -> None:
    print("\nThe sample is synthetic: these scores show that the pipeline works, and say nothing of Ego4D.\n")
    rows = [(name, _percent(s.map), _percent(s.accuracy), s.run) for name, s in report.heads.items()]
    _table(("EgoAdapt with", "Val mAP", "Accuracy", "Run"), rows)
    print(
        f"\nOpen {report.report} in a browser, or look around with:\n  {command('status', '--cache', report.cache)}\n"
        "Next, with a licence for Ego4D:\n"
        "  ego4d -o ego4d --datasets annotations clips --benchmarks av\n"
        "  egocache extract ego4d --for egoadapt\n"
        "  egocache train-head egoadapt"
    )


_BY_TYPE: dict[str, Any] = {
    "DemoReport": _demo,
    "Estimate": _estimate,
    "Evaluation": _evaluation,
    "ExtractReport": _extract,
    "GarbageReport": _garbage,
    "Status": _status,
    "Submission": _submission,
    "Sweep": _sweep,
    "Trained": _trained,
    "Verification": _verification,
}
