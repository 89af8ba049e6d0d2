"""The HTML report."""

from pathlib import Path

from egocache.api.opening import Location, open, run_and_cache
from egocache.support.terminal import Described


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
