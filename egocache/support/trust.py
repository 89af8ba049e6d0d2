"""Which Python files this user has chosen to run.

A run can bring code with it. That code runs unasked only if the user has run the very same bytes before. The record
is an empty file for each digest, in the user's state folder.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path


def remember_as_trusted(files: Iterable[Path]) -> None:
    with suppress(OSError):  # without a record the user is asked for --trust-code, which is the safe side
        for record in map(_record_of, files):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def is_trusted(files: Iterable[Path]) -> bool:
    return all(_record_of(file).exists() for file in files)


def _record_of(file: Path) -> Path:
    # SHA-256, because a collision can be made on purpose for the fast hash that keys use.
    return user_state_path("egocache") / "trusted" / hashlib.sha256(file.read_bytes()).hexdigest()
