"""The Python API: one function per command. Each imports what it needs, so that none waits for the others."""

from egocache.api.checking import doctor
from egocache.api.features import dry_run, export, extract, import_features, ingest
from egocache.api.opening import open
from egocache.api.predicting import predict
from egocache.api.runs import finetune, train_head
from egocache.api.scoring import compare, evaluate, report, submit, sweep
from egocache.api.sharing import pull, push
from egocache.api.upkeep import gc, status, use, verify
from egocache.cache_schema.views import View

__all__ = [
    "View",
    "compare",
    "doctor",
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
    "pull",
    "push",
    "report",
    "status",
    "submit",
    "sweep",
    "train_head",
    "use",
    "verify",
]
