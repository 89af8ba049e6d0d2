"""Training heads, and fine-tuning backbones."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from egocache.api.opening import Location, Values, open
from egocache.support.errors import InputError, NotExtractedError
from egocache.support.terminal import Described

if TYPE_CHECKING:
    from egocache.heads.scoring.evaluation import Evaluation


@dataclass(frozen=True)
class Trained:
    run: str
    val: "Evaluation | None"  # None if the cache has no labelled val split
    folds: "Evaluation | None" = None  # of the train split, pooled out of fold; None without cross-validation

    def describe(self) -> str:
        val = self.val.describe() if self.val else "There is no val score, as the cache has no labelled val split."
        folds = f"{self.folds.describe()}\n\n" if self.folds else ""
        return f"Run: {self.run}\n{folds}{val}"


def train_head(
    head: Location,
    *,
    out: Location | None = None,
    settings: Values | None = None,
    seed: int = 0,
    folds: int = 0,
    tensorboard: bool = False,
    cache: Location | None = None,
    device: str = "auto",
    skip_incomplete: bool = False,
) -> Trained:
    """Train a head on the train split, and then score it on val.

    Args:
        head: a head's name, or a Python file that defines one.
        out: the run's folder. If it holds this same run, training resumes. By default, a new folder under `runs/`.
        folds: also cross-validate, in this many folds of the train split's groups. The cache's splits do not change.
        tensorboard: also write learning curves for TensorBoard, into the run's folder.
        skip_incomplete: leave out clips whose features are absent, stale or failed.
    """
    from egocache.heads.scoring.evaluation import evaluate, has_val
    from egocache.heads.training.train import train

    opened = open(cache)
    run = train(str(head), opened, out, settings or {}, seed, device, skip_incomplete, folds, tensorboard)
    try:
        val = evaluate(run, opened, "val", device, skip_incomplete) if has_val(opened) else None
    except NotExtractedError as error:
        raise NotExtractedError(f"{run.path} is trained, and cannot be scored on val yet. {error}") from None
    return Trained(str(run.path), val, evaluate(run, opened, "folds", device, skip_incomplete) if folds else None)


def finetune(
    name: str,
    out: Location,
    *,
    settings: Values | None = None,
    seed: int = 0,
    tensorboard: bool = False,
    cache: Location | None = None,
    device: str = "auto",
) -> Described:
    """Fine-tune a backbone on the train split. Val is never read.

    Args:
        name: the backbone. Only `roberta` can be fine-tuned.
        out: a folder, which gets weights for that stage. If it holds this same job, training resumes.
        tensorboard: also write learning curves for TensorBoard, into that folder.
    """
    if name != "roberta":
        raise InputError(f"'{name}' cannot be fine-tuned. Choose from: roberta.")
    from egocache.finetuning.roberta import finetune_roberta

    return finetune_roberta(open(cache), out, settings or {}, seed, device, tensorboard)
