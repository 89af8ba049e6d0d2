"""Results that can be looked at."""

from pathlib import Path
from typing import TYPE_CHECKING

from egocache.api.opening import Location, Values, open, run_and_cache
from egocache.support.terminal import Described

if TYPE_CHECKING:
    from egocache.prediction import Prediction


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
    skip_incomplete: bool = False,
    cache: Location | None = None,
    device: str = "auto",
) -> Described:
    """Write one offline HTML file on a cache and, side by side, any runs. It shows faces unless told not to."""
    from egocache.heads.runs.run import Run
    from egocache.reporting import write_report

    opened = run_and_cache(runs[0], cache)[1] if runs else open(cache)
    return write_report(
        opened, [Run(run) for run in runs], Path(out).expanduser(), faces, split, device, skip_incomplete
    )
