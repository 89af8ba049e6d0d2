"""A cache and its runs as one HTML file, which loads nothing and runs no script but its own."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from rich.filesize import decimal

from egocache.cache_schema.cache import Cache
from egocache.heads.runs.run import Run
from egocache.heads.scoring.comparison import by_seed, compare, names_of, score_alike
from egocache.heads.scoring.metrics import calibration_error
from egocache.heads.scoring.models import AppliedRun
from egocache.heads.scoring.robustness import measure_robustness
from egocache.reporting.browser import Browser
from egocache.reporting.charts import charts_of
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
    cache: Cache, runs: Sequence[Run], out: Output, faces: bool, split: str, device: str, skip_incomplete: bool
) -> Report:
    """Every run is shown on the same utterances: those that all of them could score."""
    runs = list({run.path.resolve(): run for run in runs}.values())
    scored = score_alike(runs, cache, split, device, skip_incomplete) if runs else []
    comparison = compare(runs, scored, split) if runs else None
    robustness = [measure_robustness(each, split) for each in scored if isinstance(each, AppliedRun)]  # not of folds
    browser = Browser(cache, scored)
    if faces:
        browser.take_pictures(runs)
    pictures = sum(map(len, browser.samples.values()))
    remarks = list(dict.fromkeys([*(comparison.remarks if comparison else cache.catalog.notices), *_gaps(browser)]))

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters |= {"size": decimal, "setting": as_text, "hash": _source_hash}
    page = environment.get_template("report.html").render(
        style=(_PAGE / "report.css").read_text("utf-8"),
        script=(_PAGE / "report.js").read_text("utf-8"),
        remarks=remarks,
        pictures=pictures,
        browser=browser,
        runs=runs,
        comparison=comparison,
        families=by_seed(runs),
        names=names_of(runs, [[position] for position in range(len(runs))]) if runs else [],
        settings=_differing_settings(runs),
        calibration_errors=[calibration_error(each.labels, each.utterance_scores) for each in scored],
        robustness=robustness,
        charts=charts_of(runs, scored, robustness),
        clips=[browser.for_script(clip) for clip in browser.positions],
    )
    out.write(content := page.encode(errors="replace"))
    remarks += dict.fromkeys(remark for each in robustness for remark in each.remarks)
    paths = [str(run.path) for run in runs]
    return Report(str(out.path), len(content), str(cache.store.root), len(browser.positions), paths, pictures, remarks)


def _gaps(browser: Browser) -> Iterator[str]:
    """Remarks on what the page lacks."""
    if (shown := len(browser.positions)) < (total := len(browser.cache.catalog.clips)):
        yield f"{shown:,} of the {total:,} clips have a timeline. Totals and scores cover all of them."
    if stale := [clip for clip in browser.cache.catalog.clips if browser.cache.clip(clip).has_stale_detections]:
        yield f"Clip {some(stale, 3)}: its video was replaced, so its timeline is stale. Run extract again."
    if unreadable := sorted(browser.unreadable):
        yield f"There are no pictures of clip {some(unreadable, 3)}. Each one's timeline gives the cause."


def _differing_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For each run, the settings that tell it from the others; for a lone run, those that the user set."""
    configs = [run.config for run in runs]
    if len(configs) == 1:
        return [configs[0].given]
    chosen = [{key: config.settings[key] for key in config.given} | {"seed": config.seed} for config in configs]
    return [
        {key: own[key] for key in own if any(other.get(key, ...) != own[key] for other in chosen)} for own in chosen
    ]


def _source_hash(source: str) -> str:
    """How a Content-Security-Policy names one inline script or style sheet."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
