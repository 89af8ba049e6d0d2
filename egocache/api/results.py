"""The HTML report."""

from typing import TYPE_CHECKING

from egocache.api.opening import Location, runs_and_cache
from egocache.support.outputs import Output

if TYPE_CHECKING:
    from egocache.reporting import Report


def report(
    *runs: Location,
    out: Location = "report.html",
    faces: bool = True,
    split: str = "val",
    skip_incomplete: bool = False,
    cache: Location | None = None,
    device: str = "auto",
    trust_code: bool = False,
) -> "Report":
    """Write one offline HTML file on a cache and, side by side, any runs. It shows faces unless told not to."""
    from egocache.reporting import write_report

    output = Output(out, "a report")
    opened_runs, opened = runs_and_cache(runs, cache, trust_code)
    return write_report(opened, opened_runs, output, faces, split, device, skip_incomplete)
