"""Training heads, and fine-tuning backbones."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from egocache.api.opening import Location, Values, open
from egocache.support.errors import NotExtractedError
from egocache.support.terminal import Described

if TYPE_CHECKING:
    from egocache.heads.scoring.evaluation import Evaluation


@dataclass(frozen=True)
class Trained:
    run: str
    val: "Evaluation | None"  # None if the cache has no labelled val split

    def describe(self) -> str:
        score = self.val.describe() if self.val else "There is no val score, as the cache has no labelled val split."
        return f"Run: {self.run}\n{score}"


def train_head(
    head: Location,
    *,
    out: Location | None = None,
    settings: Values | None = None,
    seed: int = 0,
    cache: Location | None = None,
    device: str = "auto",
    skip_incomplete: bool = False,
) -> Trained:
    """Train on the train split, resuming if `out` holds this run, and then score on val."""
    from egocache.heads.scoring.evaluation import evaluate, has_val
    from egocache.heads.training.train import train

    opened = open(cache)
    run = train(str(head), opened, out, settings or {}, seed, device, skip_incomplete)
    try:
        val = evaluate(run, opened, "val", device, skip_incomplete) if has_val(opened) else None
    except NotExtractedError as error:
        raise NotExtractedError(f"{run.path} is trained, and cannot be scored on val yet. {error}") from None
    return Trained(str(run.path), val)


def finetune(
    name: str,
    out: Location,
    *,
    settings: Values | None = None,
    seed: int = 0,
    cache: Location | None = None,
    device: str = "auto",
) -> Described:
    """Fine-tune `roberta` on the train split, resuming if `out` holds this job. `out` gets weights for that stage."""
    from egocache.finetuning import finetune

    return finetune(name, open(cache), Path(out).expanduser(), settings or {}, seed, device)
