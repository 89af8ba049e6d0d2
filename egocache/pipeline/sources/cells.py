"""The values that people and spreadsheets write in a cell: numbers in any locale, clock times, labels and words."""

import math
import re
import unicodedata

from egocache.support.digests import digest_json

# A mark before exactly three digits may end the whole part or group thousands.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Thousands that cannot be mistaken: 1,234.5 or 1.234,5 or 1 234 or 1'234.5.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<separator>[.,\s'\u2019])\d{3}(?:(?!(?P=separator))[.,]\d+)?")
_CLOCK = re.compile(r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,4}):([0-5]?\d(?:[.,]\d+)?)")


def clock_seconds(cell: str) -> float | None:
    """The seconds in `h:mm:ss.fff` or `m:ss.fff`, or None if the cell is no such time."""
    if not (match := _CLOCK.fullmatch(cell)):
        return None
    hours, minutes, seconds = match.groups("0")
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))


def plain_label(cell: str) -> str:
    """A label as "1" or "0", which spreadsheets turn into 1.0, 1,00 or TRUE. Anything else stays as it is."""
    return {"true": "1", "false": "0"}.get(cell.lower()) or re.sub(r"(?<=\d)[.,]0+$", "", cell)


def transcript_check(words: str) -> str:
    """A short code that an export keeps beside Whisper's words, so that ingest can tell if they were corrected."""
    plain = unicodedata.normalize("NFC", words).split()
    return f"w{digest_json(plain)[:10]}" if plain else ""  # the letter stops a spreadsheet from seeing a number


class NumberReader:
    """Reads the numbers of one file, and gathers what they show about its decimal mark, so that 1,234 is no guess."""

    def __init__(self) -> None:
        self._proven_marks: set[str] = set()
        self._first_ambiguous: dict[str, tuple[int, str]] = {}  # mark -> row, cell

    def read(self, cell: str, row: int) -> float:
        """The cell's value, or a ValueError. A lone mark is taken as decimal; `ambiguity` tells if that was safe."""
        try:
            value = float(cell.replace(",", "."))
        except ValueError:
            if grouped := _GROUPED.fullmatch(cell):
                return self.read(cell.replace(grouped["separator"], ""), row)
            if cell.startswith("\N{MINUS SIGN}"):
                return self.read("-" + cell[1:], row)
            raise
        if not math.isfinite(value):
            raise ValueError(cell)
        if mark := "." if "." in cell else "," if "," in cell else "":
            if cell[-4:-3] == mark and _AMBIGUOUS.fullmatch(cell):  # the slice spares most cells the regex
                self._first_ambiguous.setdefault(mark, (row, cell))
            else:
                self._proven_marks.add(mark)
        return value

    def ambiguity(self, delimiter: str) -> tuple[int, str] | None:
        """The row and text of a number that the whole file leaves open to two readings, if there is one."""
        # Where commas separate the cells and no number says otherwise, the file is standard CSV.
        marks = self._proven_marks or ({"."} if delimiter == "," else set())
        return min((place for mark, place in self._first_ambiguous.items() if marks != {mark}), default=None)
