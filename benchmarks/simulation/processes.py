"""The time and peak memory of a command, in a new process, as a user meets it."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

_POLL_S = 0.02


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_gb: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, in {self.peak_gb:.1f} GB"


def run_python(*arguments: object, folder: Path) -> Cost:
    """Memory is sampled, since the peak that the system reports for a child starts from its parent's."""
    with tempfile.TemporaryFile("w+") as errors:
        started_s, peak_bytes = time.perf_counter(), 0
        command = [sys.executable, *map(str, arguments)]
        environment = os.environ | {"EGOCACHE_CACHE": str(folder / "cache")}  # never the user's own
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=errors)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(_POLL_S)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
    return Cost(time.perf_counter() - started_s, peak_bytes / 1e9)


def run_command(*arguments: object, folder: Path) -> Cost:
    return run_python("-m", "egocache", *arguments, folder=folder)
