"""Numbers as spreadsheets write them in any locale, without guessing what 1,234 means."""

import math
import re

# A mark before exactly three digits may end the whole part or group thousands.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Thousands that cannot be mistaken: 1,234.5 or 1.234,5 or 1 234 or 1'234.5.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<separator>[.,\s'\u2019])\d{3}(?:(?!(?P=separator))[.,]\d+)?")


class NumberReader:
    """Reads the numbers of one file, and gathers what they show about its decimal mark."""

    def __init__(self) -> None:
        self._proven_marks: set[str] = set()
        self._first_ambiguous: dict[str, tuple[int, str]] = {}  # mark -> row, cell

    def read(self, cell: str, row: int) -> float:
        """The value, taking a lone mark as decimal until `doubt` is asked. ValueError unless finite."""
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

    def doubt(self, delimiter: str) -> tuple[int, str] | None:
        """The row and text of a number that the whole file leaves open to two readings, if there is one."""
        # Where commas separate the cells and no number says otherwise, the file is standard CSV.
        marks = self._proven_marks or ({"."} if delimiter == "," else set())
        return min((place for mark, place in self._first_ambiguous.items() if marks != {mark}), default=None)
