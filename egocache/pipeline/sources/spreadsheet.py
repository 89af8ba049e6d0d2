"""A table as spreadsheets save it: a CSV file or a sheet of a workbook, and the values in its cells.

Every such form gives the same rows as the clean file, or an `InputError` that names the row. Rows are
numbered as a spreadsheet shows them: from 1, blank rows included, whatever line breaks their cells hold.
"""

import csv
import datetime
import difflib
import math
import re
import sys
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, CellError

from egocache.cache_schema.timing import LONGEST_CLIP_S, to_ms
from egocache.support.digests import digest_json
from egocache.support.errors import InputError
from egocache.support.files import unguarded

WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods")
TIME_COLUMNS = ("start", "end", "time")  # numeric columns that may hold clock times
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
MOST_CELLS_IN_A_TITLE = 2

# A mark before exactly three digits may end the whole part or group thousands.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Thousands that cannot be mistaken: 1,234.5 or 1.234,5 or 1 234 or 1'234.5.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<separator>[.,\s'\u2019])\d{3}(?:(?!(?P=separator))[.,]\d+)?")
_CLOCK = re.compile(r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,4}):([0-5]?\d(?:[.,]\d+)?)")

Row = tuple[int, list[str]]  # its number, and its cells


class Columns(NamedTuple):
    required: tuple[str, ...]
    optional: Mapping[str, str]  # name -> what every row holds if the file lacks the column
    numeric: tuple[str, ...] = ()  # those of the required ones that are not text
    verbatim: tuple[str, ...] = ()  # file names, whose accents must stay encoded as they are
    seldom_used: tuple[str, ...] = ()  # a column with a similar name, such as `annotator`, is probably unrelated

    def named_by(self, cells: Iterable[str]) -> set[str]:
        return {cell.strip().lower() for cell in cells} & {*self.required, *self.optional}


@dataclass
class Sheet:
    path: Path
    rows: pd.DataFrame  # indexed by row number

    def reject(self, is_bad: "pd.Series[bool]", problem: Callable[["pd.Series[Any]"], str]) -> None:
        """Raise for the first bad row, if there is one, with `problem(row)` as the cause and the fix."""
        if count := int(is_bad.sum()):
            first = self.rows[is_bad].iloc[0]
            others = f" {count} rows have this fault." if count > 1 else ""
            raise _row_error(self.path, first.name, problem(first) + others)

    def reject_cells(self, column: str, is_bad: "pd.Series[bool]", fix: str) -> None:
        self.reject(is_bad, lambda row: f"{column} is {_shown(str(row[column]))}. {fix}")

    def milliseconds(self, column: str) -> "pd.Series[int]":
        """A column of seconds, checked and rounded."""
        times_s = self.rows[column]
        self.reject(times_s < 0, lambda row: f"{column} is negative ({row[column]}). Count from the start of the clip.")
        fix = f"That is over {LONGEST_CLIP_S // 3600} hours, and probably in milliseconds. Give times in seconds."
        self.reject_cells(column, times_s > LONGEST_CLIP_S, fix)
        return times_s.map(to_ms)

    def merge_repeats(self, key: list[str], thing: str) -> int:
        """Keep one of each set of equal rows, and count the rest. Rows that share only `key` are an error."""
        sharing = self.rows[self.rows.duplicated(key, keep=False)]
        is_repeat = sharing.duplicated()
        distinct = sharing[~is_repeat]
        if len(conflicts := distinct[distinct.duplicated(key)]):
            second = conflicts.iloc[0]
            first = distinct[(distinct[key] == second[key]).all(axis="columns")].iloc[0]
            column = str((first != second).idxmax())
            raise InputError(
                f"{self.path}, rows {first.name} and {second.name}: the same {thing} has {column} "
                f"'{first[column]}' and '{second[column]}'. Correct or remove one of the rows."
            )
        self.rows = self.rows.drop(sharing.index[is_repeat]) if is_repeat.any() else self.rows
        return int(is_repeat.sum())


def read_sheet(path: Path, columns: Columns, dropped: Counter[str], sheet_name: str = "") -> Sheet:
    """Read the known columns, row by row. Of a workbook with several sheets, the one called `sheet_name` is read."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        delimiter, rows = ",", iter(_workbook_rows(path, sheet_name, columns))
    else:
        delimiter = _delimiter(path, columns)
        rows = _csv_rows(path, delimiter)
    if not (top := list(islice(rows, HEADER_SEARCH_LINES))):
        raise InputError(f"{path} has no header. Its first row must name the columns {_listed(columns.required)}.")
    header_row, header = max(top, key=lambda row: len(columns.named_by(row[1])))
    positions = _positions(path, header_row, header, columns)
    texts: dict[str, list[str]] = {name: [] for name in positions if name not in columns.numeric}
    numbers = {name: array("d") for name in columns.numeric}
    row_numbers = array("q")
    number_reader = _NumberReader()

    for row, cells in chain(top, rows):
        if row < header_row and sum(bool(cell.strip()) for cell in cells) > MOST_CELLS_IN_A_TITLE:
            raise _row_error(path, row, f"data lies above the header. Move row {header_row} to the top.")
        if row <= header_row or cells == header:
            dropped[f"titles and repeated headers in {path.name}"] += row != header_row
            continue
        if len(cells) > len(header) and "".join(cells[len(header) :]).strip():
            problem = f"there are {len(cells)} cells, but the header has {len(header)}."
            raise _row_error(path, row, f"{problem} Put double quotes around a cell that has {delimiter!r}.")
        cells += [""] * (len(header) - len(cells))  # some programs leave off empty cells at the end
        for name, column in texts.items():
            cell = unguarded(cells[positions[name]].strip())
            if name not in columns.verbatim:
                cell = unicodedata.normalize("NFC", cell)  # ids that look equal are equal
            column.append(sys.intern(cell))  # ids repeat millions of times
        for name, values in numbers.items():
            cell = cells[positions[name]].strip().replace("\N{MINUS SIGN}", "-")
            try:
                seconds = clock_seconds(cell) if ":" in cell and name in TIME_COLUMNS else None
                values.append(number_reader.read(cell, row) if seconds is None else seconds)
            except ValueError:
                example = "seconds, such as 62.5 or 00:01:02.500" if name in TIME_COLUMNS else "a number, such as 12.5"
                raise _row_error(path, row, f"{name} is {_shown(cell)}. Write {example}.") from None
        row_numbers.append(row)

    if ambiguity := number_reader.ambiguity(delimiter):
        row, cell = ambiguity
        problem = f"{cell!r} is ambiguous: its mark may be decimal or may group thousands."
        raise _row_error(path, row, f"{problem} Write {cell}0 or {re.sub('[.,]', '', cell)}, with one mark throughout.")
    index = pd.Index(np.asarray(row_numbers))
    data: dict[str, Any] = {name: pd.Series(column, index, dtype=str) for name, column in texts.items()}
    data |= {name: np.asarray(values) for name, values in numbers.items()}
    return Sheet(path, pd.DataFrame({**columns.optional, **data}, index, copy=False))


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


class _NumberReader:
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


def _row_error(path: Path, row: object, problem: str) -> InputError:
    return InputError(f"{path}, row {row}: {problem}")


def _lines(path: Path) -> Iterator[str]:
    count = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for count, line in enumerate(file, 1):
                if count > 1 or not re.match('"?sep=', line):  # Excel's hint, which it shows as no row
                    yield line
    except UnicodeDecodeError as error:
        line_number = count + 1 + error.object.count(b"\n", 0, error.start)  # decoding runs ahead
        raise InputError(f"{path}, line {line_number}: the file is not UTF-8 text. Save it as CSV UTF-8.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _delimiter(path: Path, columns: Columns) -> str:
    """The one that splits a line at the top into the most names of columns."""
    top = [line.replace('"', "") for line in islice(_lines(path), HEADER_SEARCH_LINES)]
    return max(DELIMITERS, key=lambda mark: max((len(columns.named_by(line.split(mark))) for line in top), default=0))


def _csv_rows(path: Path, delimiter: str) -> Iterator[Row]:
    # Strict, or one unclosed quote would swallow the rest of the file.
    reader = csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
    row = 0
    try:
        for row, cells in enumerate(reader, 1):
            if "".join(cells).strip():
                yield row, cells
    except csv.Error as error:
        problem = f"a cell that opens with a double quote does not end with one ({error})."
        raise _row_error(path, row + 1, f'{problem} Quote the whole cell, and write " in it as "".') from error


def open_workbook(path: Path) -> CalamineWorkbook:
    try:
        return CalamineWorkbook.from_path(path)
    except (CalamineError, OSError) as error:
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV UTF-8.") from None


def _workbook_rows(path: Path, sheet_name: str, columns: Columns) -> list[Row]:
    """The filled rows of the sheet of this name, or else of the only one that has the required columns."""
    book, sheets, fitting = open_workbook(path), {}, []
    for name in [name for name in book.sheet_names if name.strip().lower() == sheet_name] or book.sheet_names:
        try:
            sheet = book.get_sheet_by_name(name, load_merged_cells=path.suffix.lower() != ".ods")
        except CalamineError as error:
            raise InputError(f"{path}: the sheet {name!r} is damaged ({error}).") from None
        rows = [list(map(_cell_text, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for cells in rows[top + 1 : bottom + 1]:  # a cell that is merged downwards holds for each of its rows
                cells[left : left + 1] = rows[top][left : left + 1]
        sheets[name] = [(row, cells) for row, cells in enumerate(rows, 1) if "".join(cells).strip()]
        if columns.named_by(chain(*rows[:HEADER_SEARCH_LINES])) >= {*columns.required}:
            fitting.append(name)
    if len(fitting) > 1:
        raise InputError(f"{path} has the sheets {_listed(fitting)}. Name the one to read {sheet_name!r}.")
    return sheets[fitting[0]] if fitting else max(sheets.values(), key=len, default=[])


def _cell_text(cell: object) -> str:
    """What a CSV file would hold. A workbook stores every number as a float, but the id 7 is not 7.0."""
    if isinstance(cell, datetime.timedelta):
        return str(cell.total_seconds())
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return cell.value if isinstance(cell, CellError) else str(cell)


def _positions(path: Path, row: int, header: list[str], columns: Columns) -> dict[str, int]:
    """Where each column is. One that seems mistyped ("lable") or has a word added ("media_path") is an error."""
    names, known = [cell.strip().lower() for cell in header], [*columns.required, *columns.optional]
    unknown = [name for name in names if name not in known]
    for name in known:
        if names.count(name) > 1:
            raise _row_error(path, row, f"two columns are named {name!r}. Remove or rename one.")
        similar = difflib.get_close_matches(name, unknown, cutoff=0.88 if name in columns.seldom_used else 0.75)
        if name not in columns.seldom_used:
            similar += [other for other in unknown if name in re.split(r"[\W_]+", other)]
        if name not in names and similar:
            otherwise = f", or add an empty column {name!r} if it is unrelated" if name in columns.optional else ""
            raise _row_error(path, row, f"there is a column {similar[0]!r} but no {name!r}. Rename it{otherwise}.")
        if name not in names and name in columns.required:
            problem = f"there is no column {name!r} among {_listed(names)}."
            raise _row_error(path, row, f"{problem} The header must name {_listed(columns.required)}.")
    return {name: names.index(name) for name in known if name in names}


def _shown(cell: str) -> str:
    return repr(cell) if cell else "empty"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in islice(names, 12))
