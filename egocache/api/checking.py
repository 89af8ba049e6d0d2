"""Checking that this machine can do the work, and how fast."""

import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from egocache.api.opening import Location, cache_path
from egocache.pipeline.backbones.weights import MODELS, WeightsUnavailable
from egocache.support.errors import EgocacheError, NotExtractedError
from egocache.support.registry import describe_error, name_of
from egocache.support.terminal import log, table


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "failed", "not checked"]
    details: str


@dataclass(frozen=True)
class Checkup:
    checks: list[Check]
    failed: int

    def describe(self) -> str:
        rows = table(("Check", "Result", "Details"), map(astuple, self.checks))
        return f"{rows}\n{self.failed} failed. Times are for one synthetic clip and, for heads, one epoch on it."


def doctor(
    *, only: Sequence[str] = (), download: bool = False, cache: Location | None = None, device: str = "auto"
) -> Checkup:
    """Check the device, the cache's file system and the weights, then run and time every stage and head.

    Each is run on a synthetic clip in a temporary folder, in its fastest precision and in float32. The cache is left
    as it is.

    Args:
        only: run just these stages and heads, given by name or as Python files.
        download: fetch missing weights (up to 3 GB). Without it, the stages that need them are not checked.
    """
    from egocache.api.machine_checks import SampleCache, device_in_words, file_system  # imports torch
    from egocache.heads.head import HEADS
    from egocache.pipeline.extraction.graph import STAGES

    names = [only] if isinstance(only, str) else list(only)
    heads = [name for name in names if HEADS.offers(name)] if names else HEADS.names()
    usual = [name for name in STAGES.names() if STAGES.find(name).role != "evaluation noise"]  # the same network again
    stages = [name for name in names if name not in heads and STAGES.find(name)] if names else usual
    checks = [_check("device", partial(device_in_words, device))]
    checks.append(_check("cache", partial(file_system, cache_path(cache))))
    if checks[0].result == "ok":
        with tempfile.TemporaryDirectory(prefix="egocache-") as folder:
            sample = SampleCache(Path(folder), device)
            checks += [_check(f"stage {name_of(name)}", partial(sample.stage, name), download) for name in stages]
            checks += [_check(f"head {name_of(name)}", partial(sample.head, name), download) for name in heads]
    else:
        checks.append(Check("stages and heads", "not checked", "They need a device that works."))
    for model in MODELS:
        found = model.find()
        details = str(found) if found else f"Not on this machine. It comes from {model.source}."
        checks.append(Check(f"weights of {model.name}", "ok" if found else "not checked", details))
    return Checkup(checks, failed=sum(check.result == "failed" for check in checks))


def _check(name: str, attempt: Callable[[], str], download: bool = False) -> Check:
    log.info("Checking %s", name)
    level, downloads = log.level, os.environ.get("EGOCACHE_DOWNLOADS", "")
    log.setLevel(logging.ERROR)  # remarks about a clip and runs that the user never sees would only confuse
    os.environ["EGOCACHE_DOWNLOADS"] = downloads if download else "none"
    try:
        return Check(name, "ok", attempt())
    except WeightsUnavailable as error:
        advice = "Its weights are not on this machine. `egocache doctor --download` fetches up to 3 GB."
        return Check(name, "not checked", str(error) if download else advice)
    except NotExtractedError:
        return Check(name, "not checked", "It reads a stage that has not passed here.")
    except Exception as error:  # finding these is the point
        return Check(name, "failed", str(error) if isinstance(error, EgocacheError) else describe_error(error))
    finally:
        log.setLevel(level)
        os.environ["EGOCACHE_DOWNLOADS"] = downloads
