"""The command line. Nothing heavy is imported until a command runs.

A command's parameters have the names of its API function's, so it only declares them and hands on `locals()`.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import egocache
from egocache.display import show, show_remarks
from egocache.support.errors import EgocacheError, InputError

app = typer.Typer(
    help="Run frozen backbones over first-person video once; train Talking-to-Me heads from the cache.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Cache = Annotated[Path | None, typer.Option(metavar="DIR", help="The cache. Default: $EGOCACHE_CACHE, else ./cache.")]
RunsCache = Annotated[Path | None, typer.Option(metavar="DIR", help="The cache. Default: the run's own.")]
Trust = Annotated[bool, typer.Option("--trust-code", help="Run head and stage files that came with a run.")]
Rotate = Annotated[int | None, typer.Option(metavar="DEGREES", help="Turn plain videos clockwise: 90, 180 or 270.")]
Seed = Annotated[int, typer.Option(metavar="N", help="Decides the initial weights and the order of batches.")]
Url = Annotated[str, typer.Argument(help="s3://BUCKET/PATH, gs://BUCKET/PATH or file:///PATH.")]
Replace = Annotated[bool, typer.Option("--replace", help="Replace other versions of clips that have the same ids.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]
Skip = Annotated[bool, typer.Option("--skip-incomplete", help="Leave out clips with absent, stale or failed features.")]
Stages = Annotated[list[str] | None, typer.Option("--stage", metavar="NAME", help="Only this stage. Repeatable.")]
Splits = Annotated[list[str] | None, typer.Option("--split", metavar="NAME", help="Only this split. Repeatable.")]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Start a local Dask cluster.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Join a Dask cluster.")]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Also write learning curves for TensorBoard.")]
Kept = Annotated[bool, typer.Option("--predictions", help="Work on what predict keeps, instead of a cache.")]
Wait = Annotated[
    float, typer.Option("--wait", metavar="SECONDS", help="How long to wait while the cluster has no workers.")
]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"egocache {version('egocache')}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version, and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets data, cache and run.")] = Path("egocache-demo"),
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Do the whole job on a small synthetic sample."""
    from egocache.demo import run_demo

    show(run_demo(out, device), as_json)


@app.command()
def doctor(
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this stage or head. Repeatable.")] = None,
    download: Annotated[bool, typer.Option("--download", help="Fetch the weights that are not here yet.")] = False,
    device: Device = "auto",
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Check the device, weights and file system, and time each backbone and head."""
    _run(egocache.doctor, **locals())


@app.command()
def ingest(
    paths: Annotated[list[Path], typer.Argument(help="Ego4D downloads, folders of tables, or videos.")],
    replace: Replace = False,
    rotate: Rotate = None,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Register datasets in the cache. Repeat it whenever their annotations change."""
    _run(egocache.ingest, *paths, **_without(locals(), "paths"))


@app.command()
def extract(
    path: Annotated[Path | None, typer.Argument(help="A dataset or video to ingest first.")] = None,
    stages: Annotated[list[str] | None, typer.Option("--stage", metavar="NAME", help="Compute it. Repeatable.")] = None,
    needed_by: Annotated[str | None, typer.Option("--for", metavar="HEAD_OR_RUN", help="Compute its inputs.")] = None,
    settings: Set = None,
    splits: Splits = None,
    exact: Annotated[bool, typer.Option("--exact", help="No thinning, no skipped frames and no int8.")] = False,
    float32: Annotated[bool, typer.Option("--float32", help="No mixed precision.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Estimate time and disk; change nothing.")] = False,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
    wait_s: Wait = 10,
    trust_code: Trust = False,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Compute the features that are missing. Settings are STAGE.KEY=VALUE, or KEY=VALUE for the head."""
    if dry_run:
        _run(egocache.dry_run, **_without(locals(), "dry_run", "workers", "scheduler", "wait_s"))
    else:
        _run(egocache.extract, **_without(locals(), "dry_run"))


@app.command()
def train_head(
    head: Annotated[str, typer.Argument(help="A head, such as egoadapt.")],
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="Default: a new folder under runs/.")] = None,
    settings: Set = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings, in YAML or JSON.")] = None,
    seed: Seed = 0,
    folds: Annotated[int, typer.Option(metavar="K", help="Also cross-validate, in K folds of train's groups.")] = 0,
    tensorboard: TensorBoard = False,
    device: Device = "auto",
    skip_incomplete: Skip = False,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Train a head from the cache, and score it on val. Repeat the command with its --out to resume."""
    _run(egocache.train_head, **locals())


@app.command()
def evaluate(
    run: Annotated[list[Path], typer.Argument(help="A run, or a CSV file of id and score. Several are an ensemble.")],
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Default: val. `folds` is out of fold.")] = None,
    predictions: Annotated[Path | None, typer.Option(metavar="FILE", help="Write id, label and score as CSV.")] = None,
    robustness: Annotated[bool, typer.Option("--robustness", help="Also by SNR, faces removed, people, clip.")] = False,
    without: Annotated[list[str] | None, typer.Option(metavar="ROLE", help="Withhold an optional input.")] = None,
    submission: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the test set's EvalAI JSON.")] = None,
    device: Device = "auto",
    skip_incomplete: Skip = False,
    trust_code: Trust = False,
    cache: RunsCache = None,
    as_json: Json = False,
) -> None:
    """Score a run, or anyone's scores, with Ego4D's mAP and accuracy."""
    if not submission:
        _run(egocache.evaluate, **_without(locals(), "submission"))
    elif split not in (None, "test") or predictions or robustness or without or skip_incomplete:
        raise InputError("--submission scores the whole test set, and takes no option that chooses rows.")
    else:
        show(egocache.submit(run, submission, cache=cache, device=device, trust_code=trust_code), as_json)


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(help="Runs or CSV files of scores. Seeds of a model make one row.")],
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Default: folds if all have any, else val.")] = None,
    names: Annotated[list[str] | None, typer.Option("--name", metavar="TEXT", help="A name for each row.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the table: .tex, .md or .csv.")] = None,
    device: Device = "auto",
    skip_incomplete: Skip = False,
    trust_code: Trust = False,
    cache: RunsCache = None,
    as_json: Json = False,
) -> None:
    """Give each model's paired gain over the first, with a 95% interval."""
    _run(egocache.compare, *runs, **_without(locals(), "runs"))


@app.command()
def sweep(
    file: Annotated[Path, typer.Argument(help="Heads, settings and seeds, in YAML.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets the runs and the tables.")] = Path("runs/sweeps"),
    settings: Set = None,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
    wait_s: Wait = 10,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Train and score a grid of runs, and tabulate them. Repeat the command to resume."""
    _run(egocache.sweep, **locals())


@app.command()
def finetune(
    name: Annotated[str, typer.Argument(help="The backbone: roberta.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets weights for the stage of that name.")],
    settings: Set = None,
    seed: Seed = 0,
    tensorboard: TensorBoard = False,
    device: Device = "auto",
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Fine-tune a backbone on the train split, as SICNet's first step. Repeat the command to resume."""
    _run(egocache.finetune, **locals())


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(help="A folder made by train-head.")],
    video: Annotated[Path, typer.Argument(help="Any video. It needs no annotations.")],
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="Where the CSV, JSON and WebVTT go.")] = None,
    render: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the results on the video.")] = None,
    settings: Set = None,
    rotate: Rotate = None,
    device: Device = "auto",
    trust_code: Trust = False,
    cache: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: one for this video alone.")] = None,
    as_json: Json = False,
) -> None:
    """Say who spoke in a video, and whether to the wearer."""
    _run(egocache.predict, **locals())


@app.command()
def report(
    runs: Annotated[list[Path] | None, typer.Argument(help="Runs to show side by side.")] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    faces: Annotated[bool, typer.Option(help="Include pictures of faces.")] = True,
    split: Annotated[str, typer.Option(metavar="NAME", help="To score the runs on.")] = "val",
    skip_incomplete: Skip = False,
    device: Device = "auto",
    trust_code: Trust = False,
    cache: RunsCache = None,
    as_json: Json = False,
) -> None:
    """Write one offline HTML file on the cache and any runs."""
    _run(egocache.report, *runs or [], **_without(locals(), "runs"))


@app.command()
def export(
    out: Annotated[Path, typer.Argument(help="A file ending in .h5 for features, or a folder for tables.")],
    stages: Stages = None,
    splits: Splits = None,
    elan: Annotated[bool, typer.Option("--elan", help="Write an ELAN file for each clip, to watch and label.")] = False,
    skip_incomplete: Skip = False,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Write features as HDF5, or utterances and boxes as tables to label."""
    _run(egocache.export, **locals())


@app.command("import")
def import_features(
    path: Annotated[Path, typer.Argument(help="An HDF5 file, or a folder of .npy files.")],
    stage: Annotated[str, typer.Option(metavar="NAME", help="The name to read them by.")],
    rate_hz: Annotated[float | None, typer.Option(help="Steps a second, if the files do not say.")] = None,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Bring in features computed elsewhere, as a stage."""
    _run(egocache.import_features, **locals())


@app.command()
def push(
    url: Url,
    stages: Stages = None,
    splits: Splits = None,
    replace: Replace = False,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Copy to object storage what it lacks of the cache. Repeat the command to resume."""
    _run(egocache.push, **locals())


@app.command()
def pull(
    url: Url,
    stages: Stages = None,
    splits: Splits = None,
    replace: Replace = False,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Copy from object storage what the cache lacks. Repeat the command to resume."""
    _run(egocache.pull, **locals())


@app.command("list")
def list_plugins(
    name: Annotated[str | None, typer.Argument(help="One stage or head, or its file.")] = None, as_json: Json = False
) -> None:
    """Show the stages and heads, with their inputs and settings."""
    from egocache.api.listing import list_plugins

    show(list_plugins(name), as_json)


@app.command()
def status(cache: Cache = None, predictions: Kept = False, as_json: Json = False) -> None:
    """Show each stage's recipes and coverage, and why any clip is not ready."""
    _run(egocache.status, **locals())


@app.command()
def use(
    recipe: Annotated[str, typer.Argument(metavar="STAGE@KEY", help="As status shows it.")],
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Choose which of a stage's recipes readers get."""
    egocache.use(recipe, cache)
    status(cache, as_json=as_json)


@app.command()
def verify(
    recompute: Annotated[int, typer.Option(metavar="CLIPS", help="Also recompute this many, and compare.")] = 0,
    device: Device = "auto",
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Check every checksum. The next extract repairs what is damaged."""
    _run(egocache.verify, **locals())


@app.command()
def gc(
    delete: Annotated[bool, typer.Option("--delete", help="Remove what is listed.")] = False,
    old_recipes: Annotated[bool, typer.Option("--old-recipes", help="Also recipes that nothing uses.")] = False,
    forget_missing_runs: Annotated[
        bool, typer.Option("--forget-missing-runs", help="Stop protecting runs that were deleted or moved.")
    ] = False,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also this recipe (STAGE@KEY), clip or video. Repeatable.")
    ] = None,
    predictions: Kept = False,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """List abandoned files and superseded entries."""
    _run(egocache.gc, **locals())


def _without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _run(function: Callable[..., object], *arguments: object, as_json: bool, **options: Any) -> None:
    """Call an API function with the options that have a value, and print its result. Failed work exits with 1."""
    from egocache.support.settings import parse_assignments, read_settings

    if "settings" in options:
        config = options.pop("config", None)
        options["settings"] = (read_settings(config) if config else {}) | parse_assignments(options["settings"] or [])
    result = function(*arguments, **{name: value for name, value in options.items() if value is not None})
    show(result, as_json)
    if any(getattr(result, name, None) for name in ("failed", "failures", "damaged")):
        raise typer.Exit(1)


def main() -> None:
    show_remarks()
    try:
        app(prog_name="egocache")
    except EgocacheError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"Error: {error}. Check the path, its permissions and the free space.", file=sys.stderr)
        sys.exit(1)
