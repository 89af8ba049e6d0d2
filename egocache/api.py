"""All that `import egocache` offers: the workflows, and what is built on top of them."""

from pathlib import Path
from typing import TYPE_CHECKING

from egocache.cache_schema.views import View
from egocache.support.terminal import Described
from egocache.workflows import (
    dry_run,
    evaluate,
    export,
    extract,
    finetune,
    gc,
    import_features,
    ingest,
    open,
    status,
    submit,
    sweep,
    train_head,
    use,
    verify,
)
from egocache.workflows.opening import Location, Values, run_and_cache

if TYPE_CHECKING:
    from egocache.prediction import Prediction

__all__ = [
    "View",
    "dry_run",
    "evaluate",
    "export",
    "extract",
    "finetune",
    "gc",
    "import_features",
    "ingest",
    "open",
    "predict",
    "report",
    "status",
    "submit",
    "sweep",
    "train_head",
    "use",
    "verify",
]


def predict(
    run: Location,
    video: Location,
    *,
    out: Location | None = None,
    render: Location | None = None,
    settings: Values | None = None,
    cache: Location | None = None,
    device: str = "auto",
) -> "Prediction":
    """Say who spoke in a video, and whether to the wearer. Writes CSV, JSON and WebVTT, and a video if asked."""
    from egocache.prediction import predict

    out, render, cache = (Path(path).expanduser() if path else None for path in (out, render, cache))
    paths = Path(run).expanduser(), Path(video).expanduser()
    return predict(*paths, out=out, render=render, settings=settings or {}, cache=cache, device=device)


def report(
    *runs: Location,
    out: Location = "report.html",
    faces: bool = True,
    split: str = "val",
    cache: Location | None = None,
    device: str = "auto",
) -> Described:
    """Write one offline HTML file on a cache and, side by side, any runs. It shows faces unless told not to."""
    from egocache.heads.run import Run
    from egocache.reporting import write_report

    opened = run_and_cache(runs[0], cache)[1] if runs else open(cache)
    return write_report(opened, [Run(run) for run in runs], Path(out).expanduser(), faces, split, device)
