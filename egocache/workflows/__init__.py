"""The Python API: one function per command. Each imports what it needs, so that none waits for the others."""

from egocache.cache_schema.views import View
from egocache.workflows.features import dry_run, export, extract, import_features, ingest
from egocache.workflows.opening import open
from egocache.workflows.results import predict, report
from egocache.workflows.runs import evaluate, finetune, submit, sweep, train_head
from egocache.workflows.upkeep import gc, status, use, verify

__all__ = [
    "View",
    "dry_run",
    "evaluate",
    "export",
    "extract",
    "finetune",
    "gc",
    "import_features",
    "ingest",
    "open",
    "predict",
    "report",
    "status",
    "submit",
    "sweep",
    "train_head",
    "use",
    "verify",
]
