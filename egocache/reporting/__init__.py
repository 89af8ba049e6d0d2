"""A cache and its runs as one HTML file, which loads nothing and runs no script but its own."""

import base64
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from rich.filesize import decimal

from egocache.cache_schema.cache import Cache
from egocache.cache_schema.upkeep.status import status
from egocache.heads.runs.run import Run
from egocache.reporting.browser import Browser
from egocache.reporting.runs import RunView, charts_of, differing_settings
from egocache.support.errors import InputError
from egocache.support.files import write_atomically
from egocache.support.settings import as_text
from egocache.support.terminal import some

_PAGE = Path(__file__).parent / "page"
_SIGNATURE = b'<meta name="generator" content="egocache">'


@dataclass(frozen=True)
class Report:
    path: str
    size_bytes: int
    clips: int  # those with a timeline
    runs: list[str]
    pictures: int  # of faces
    remarks: list[str]

    def describe(self) -> str:
        faces = "It contains faces; --no-faces leaves them out." if self.pictures else "It contains no pictures."
        return "\n".join([*self.remarks, f"Wrote {self.path} ({decimal(self.size_bytes)}). {faces}"])


def write_report(
    cache: Cache,
    runs: Sequence[Run],
    out: Path,
    faces: bool,
    split: str,
    device: str,
    skip_incomplete: bool = False,
    caveat: str = "",
) -> Report:
    """`out` replaces an earlier report, and no other file. `caveat` goes at the top of the page."""
    refuse_foreign(out, _SIGNATURE)
    runs = list({run.path.resolve(): run for run in runs}.values())
    views = [RunView.of(run, cache, split, device, skip_incomplete) for run in runs]
    browser = Browser(cache, views, faces)
    browser.gather()
    remarks = _remarks(browser)

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters |= {"size": decimal, "setting": as_text, "some": some, "hash": _source_hash}
    page = environment.get_template("report.html").render(
        style=(_PAGE / "report.css").read_text("utf-8"),
        script=(_PAGE / "report.js").read_text("utf-8"),
        title=cache.store.root.name,
        caveat=caveat,
        remarks=remarks,
        status=status(cache),
        browser=browser,
        split=split,
        views=views,
        names=_short_names(runs),
        settings=differing_settings(views),
        charts=charts_of(views),
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, page.encode(errors="replace"))
    remarks += dict.fromkeys(remark for view in views for remark in view.remarks)
    paths = [str(run.path) for run in runs]
    return Report(str(out), out.stat().st_size, len(browser.clips), paths, browser.samples, remarks)


def refuse_foreign(path: Path, signature: bytes) -> None:
    """A file may be replaced only if it begins like one of ours."""
    if path.is_file():
        with path.open("rb") as file:
            if signature in file.read(1024):
                return
    if path.exists():
        raise InputError(f"{path} exists, and this command did not write it. Move it, or choose another name.")


def _remarks(browser: Browser) -> list[str]:
    remarks = []
    if (shown := len(browser.clips)) < (total := len(browser.cache.catalog.clips)):
        remarks.append(f"{shown:,} of the {total:,} clips have a timeline. Totals and scores cover all of them.")
    if stale := [clip for clip in browser.cache.catalog.clips if browser.cache.clip(clip).has_stale_detections]:
        remarks.append(f"Clip {some(stale, 3)}: its video was replaced, so its timeline is stale. Run extract again.")
    if unreadable := sorted(browser.unreadable):
        remarks.append(f"There are no pictures of clip {some(unreadable, 3)}: {browser.unreadable[unreadable[0]]}")
    return remarks


def _short_names(runs: Sequence[Run]) -> list[str]:
    """As much of each path as tells the runs apart."""
    paths = [run.path.resolve() for run in runs]
    return [str(path.relative_to(os.path.commonpath([each.parent for each in paths]))) for path in paths]


def _source_hash(source: str) -> str:
    """How a Content-Security-Policy names one inline script or style sheet."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
