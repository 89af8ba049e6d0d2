"""Praat's TextGrid files, in the long or the short form."""

from pathlib import Path

from praatio.utilities.errors import PraatioException
from praatio.utilities.textgrid_io import parseTextgridStr

from egocache.cache_schema.timing import to_ms
from egocache.pipeline.sources.annotation_files.text import read_text
from egocache.pipeline.sources.annotation_files.tiers import Interval, Tier
from egocache.support.errors import InputError

# A tier has no gaps, so pauses are intervals too: empty ones, or with the marks that Praat and aligners give them.
_PAUSES = {"", "silent", "sil", "sp", "<sil>", "<p:>", "#"}


def read_tiers(path: Path) -> list[Tier]:
    """The interval tiers. Point tiers cannot hold utterances."""
    try:
        grid = parseTextgridStr(read_text(path).lstrip(), includeEmptyIntervals=True)
        tiers = [
            Tier(
                tier["name"].strip(),
                [
                    Interval(to_ms(float(start_s)), to_ms(float(end_s)), text)
                    for start_s, end_s, text in tier["entries"]
                    if text.lower() not in _PAUSES
                ],
            )
            for tier in grid["tiers"]
            if tier["class"] == "IntervalTier"
        ]
    except (PraatioException, ValueError, LookupError, AttributeError, OverflowError):
        raise InputError(f"{path} is not a TextGrid. Open it in Praat, and choose Save as text file.") from None
    if grid["xmin"] < 0:  # praatio would drop the signs
        raise InputError(f"{path} starts at {grid['xmin']} s. In Praat, shift its times to start at 0.")
    return tiers
