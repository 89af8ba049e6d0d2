"""What the command line prints: results on stdout, and remarks on stderr."""

import dataclasses
import json
import logging
import sys
from typing import Any


def show(result: Any, as_json: bool = False) -> None:
    """Every command's result is a dataclass whose `describe` method puts it in words."""
    print(json.dumps(dataclasses.asdict(result), indent=2) if as_json else result.describe())


def show_remarks() -> None:
    """Print what egocache logs, from now on."""
    log = logging.getLogger("egocache")
    log.handlers, log.propagate = [_Remarks()], False
    log.setLevel(logging.INFO)


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, since a progress bar replaces it to keep lines above itself.
        print(prefix + record.getMessage(), file=sys.stderr)
