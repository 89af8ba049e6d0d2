"""The whole job on the built-in synthetic sample, through the same calls that real data takes."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from egocache import api
from egocache.support.digests import visible_files
from egocache.support.errors import EgocacheError, InputError
from egocache.support.settings import command
from egocache.support.terminal import log, percent, table

if TYPE_CHECKING:
    from egocache.heads.scoring.evaluation import Evaluation

SAMPLE = Path(__file__).parent / "sample"

# The default settings would take over five minutes on two cores without bfloat16.
QUICK = {"whisper.padding_stride": 24, "clip.frame_stride": 8}
HEAD: dict[str, object] = {"pose": "landmark-pose", "psa": False}  # no download, and no noisy copies to encode
_CAVEAT = "The sample is synthetic: its scores show that the pipeline works, and say nothing of Ego4D."
_HEADS: dict[str, tuple[str, dict[str, object]]] = {
    "audio and video": ("run", HEAD),
    "audio only": ("run-audio-only", {**HEAD, "visual": False}),
    "video only": ("run-visual-only", {**HEAD, "audio": None}),
}


@dataclass(frozen=True)
class DemoReport:
    synthetic: bool
    cache: str
    heads: dict[str, "Evaluation"]
    report: str  # an HTML file

    def describe(self) -> str:
        rows = [(name, percent(s.map), percent(s.accuracy), s.run) for name, s in self.heads.items()]
        return (
            f"\n{_CAVEAT}\n\n{table(('EgoAdapt with', 'Val mAP', 'Accuracy', 'Run'), rows)}\n\n"
            f"Open {self.report} in a browser, or look around with:\n  {command('status', '--cache', self.cache)}\n"
            "Next, with a licence for Ego4D:\n"
            "  pip install ego4d\n"
            "  ego4d -o ego4d --datasets annotations clips --benchmarks av\n"
            "  egocache extract ego4d --for egoadapt\n"
            "  egocache train-head egoadapt"
        )


def run_demo(out: Path, device: str = "auto") -> DemoReport:
    """Leaves `data`, `cache`, `run` and `report.html` in `out`. Running it again carries on from where it stopped."""
    data, cache = out / "data", out / "cache"
    if not _holds_only_the_sample(data) or (cache.exists() and not data.exists()):
        raise InputError(f"{out} has a data or cache folder that is not the demo's. Choose another --out.")
    shutil.copytree(SAMPLE, data, dirs_exist_ok=True, copy_function=shutil.copyfile)

    log.info("Extracting features from the synthetic sample, with quick settings: %s", QUICK)
    report = api.extract(data, needed_by="egoadapt", settings={**QUICK, **HEAD}, cache=cache, device=device)
    if report.failed:
        raise EgocacheError(f"The sample could not be extracted: {report.failures[0]['cause']}")
    heads = {}
    for name, (folder, settings) in _HEADS.items():
        trained = api.train_head("egoadapt", out=out / folder, settings=settings, cache=cache, device=device)
        assert trained.val
        heads[name] = trained.val
    page = api.report(*(each.run for each in heads.values()), out=out / "report.html", cache=cache, device=device)
    return DemoReport(synthetic=True, cache=str(cache), heads=heads, report=page.path)


def _holds_only_the_sample(data: Path) -> bool:
    """An interrupted copy of the sample counts; a file of the user's never does."""
    return all(
        (original := SAMPLE / path.relative_to(data)).is_file() and original.read_bytes().startswith(path.read_bytes())
        for path in visible_files(data)
    )
