"""Features computed elsewhere, brought into a cache as a stage."""

from egocache.exchange.importing.commit import ImportReport, import_features

__all__ = ["ImportReport", "import_features"]
