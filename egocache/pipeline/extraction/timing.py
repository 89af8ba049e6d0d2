"""Times one stage on one clip of a scratch cache, in its fastest precision and in float32."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from egocache.cache_schema.coverage import entry_path
from egocache.cache_schema.entry import Entry, Steps
from egocache.cache_schema.store import Store
from egocache.pipeline.extraction.agreement import difference
from egocache.pipeline.extraction.job import Job
from egocache.pipeline.extraction.runner import run_job
from egocache.pipeline.extraction.worker import Worker
from egocache.support.errors import EgocacheError


@dataclass(frozen=True)
class Timing:
    precision: str
    seconds: float
    float32_seconds: float
    difference: float | None  # from the float32 result, as a share of its size

    def describe(self) -> str:
        text = f"{self.seconds:.2f} s in {self.precision}"
        if self.precision != "float32":
            text += f", and {self.float32_seconds:.2f} s in float32"
        return text if self.difference is None else f"{text}; the results differ by {self.difference:.2%}"


def time_stage(scratch: Store, job: Job, device: str, verdicts: Path) -> Timing:
    """`job` has one recipe, whose upstream entries exist. Its entry is left in the cache, in float32."""
    (recipe,), worker = job.recipes, Worker(device, verdicts)
    (loaded,), path = worker.load(job.recipes), entry_path(scratch, recipe, job.clip)
    scratch.add_recipe(recipe)

    def measure() -> tuple[float, Steps]:
        # The first call sets up kernels and checks the precision, so it is short and does not count.
        for attempt in replace(job, utterances=job.utterances[:2]), job:
            shutil.rmtree(path, ignore_errors=True)
            (outcome,) = run_job(scratch, worker, attempt, lambda _: None)
        if outcome.result == "failed":
            raise EgocacheError(outcome.cause)
        entry = Entry(path, recipe)
        return outcome.seconds, entry.read(entry.rows_in_order)

    seconds, steps = measure()
    if (precision := loaded.runtime.precision) == "float32":
        return Timing(precision, seconds, seconds, None)
    loaded.use_float32()
    float32_seconds, exact = measure()
    return Timing(precision, seconds, float32_seconds, difference(steps, exact))
