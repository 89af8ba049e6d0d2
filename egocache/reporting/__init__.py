"""A cache and its runs as one HTML file, which loads nothing and runs no script but its own."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from rich.filesize import decimal

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.upkeep.status import status
from egocache.heads.runs.run import Run
from egocache.heads.scoring.comparison import by_seed, compare_scored, names_of
from egocache.heads.scoring.models import score_split
from egocache.heads.scoring.results_table import Comparison
from egocache.heads.scoring.scored_split import on_shared_examples
from egocache.reporting.browser import Browser
from egocache.reporting.runs import RunView, charts_of, differing_settings
from egocache.support.outputs import Output
from egocache.support.settings import as_text
from egocache.support.terminal import some

_PAGE = Path(__file__).parent / "page"


@dataclass(frozen=True)
class Report:
    path: str
    size_bytes: int
    cache: str
    clips: int  # those with a timeline
    runs: list[str]
    pictures: int  # of faces
    remarks: list[str]

    def describe(self) -> str:
        faces = "It contains faces; --no-faces leaves them out." if self.pictures else "It contains no pictures."
        wrote = f"Wrote {self.path} ({decimal(self.size_bytes)}) on the cache {self.cache}. {faces}"
        return "\n".join([*self.remarks, wrote])


def write_report(
    cache: Cache, runs: Sequence[Run], out: Output, faces: bool, split: str, device: str, skip_incomplete: bool = False
) -> Report:
    """Every run is shown on the same utterances: those that all of them could score."""
    runs = list({run.path.resolve(): run for run in runs}.values())
    scored = [score_split([run], cache, split, device, skip_incomplete=skip_incomplete) for run in runs]
    scored = on_shared_examples(scored) if runs else []
    comparison = compare_scored(runs, scored, split) if runs else None
    views = [RunView.of(run, own, split) for run, own in zip(runs, scored, strict=True)]
    browser = Browser(cache, status(cache), views, faces)
    browser.gather()
    remarks = _remarks(browser, comparison)

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters |= {"size": decimal, "setting": as_text, "hash": _source_hash}
    page = environment.get_template("report.html").render(
        style=(_PAGE / "report.css").read_text("utf-8"),
        script=(_PAGE / "report.js").read_text("utf-8"),
        title=cache.store.root.name,
        remarks=remarks,
        status=browser.status,
        browser=browser,
        views=views,
        comparison=comparison,
        families=by_seed(runs),
        names=names_of(runs, [[position] for position in range(len(runs))]) if runs else [],
        settings=differing_settings(views),
        charts=charts_of(views),
    )
    out.write(content := page.encode(errors="replace"))
    remarks += dict.fromkeys(remark for view in views for remark in view.remarks)
    paths = [str(run.path) for run in runs]
    return Report(
        str(out.path), len(content), str(cache.store.root), len(browser.clips), paths, browser.samples, remarks
    )


def _remarks(browser: Browser, comparison: Comparison | None) -> list[str]:
    remarks = list(dict.fromkeys([*browser.cache.catalog.notices, *(comparison.remarks if comparison else ())]))
    if (shown := len(browser.clips)) < (total := len(browser.cache.catalog.clips)):
        remarks.append(f"{shown:,} of the {total:,} clips have a timeline. Totals and scores cover all of them.")
    if stale := [clip for clip in browser.cache.catalog.clips if browser.cache.clip(clip).has_stale_detections]:
        remarks.append(f"Clip {some(stale, 3)}: its video was replaced, so its timeline is stale. Run extract again.")
    if unreadable := sorted(browser.unreadable):
        remarks.append(f"There are no pictures of clip {some(unreadable, 3)}. Each one's timeline gives the cause.")
    return remarks


def _source_hash(source: str) -> str:
    """How a Content-Security-Policy names one inline script or style sheet."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
