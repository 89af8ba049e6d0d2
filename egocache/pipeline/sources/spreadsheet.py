"""A table as spreadsheets save it: a CSV file, or a sheet of a workbook.

Every such form gives the same rows as the clean file, or an `InputError` that names the row. Rows are
numbered as a spreadsheet shows them: from 1, blank rows included, whatever line breaks their cells hold.
"""

import csv
import datetime
import difflib
import re
import sys
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, CellError

from egocache.cache_schema.timing import LONGEST_CLIP_S, to_ms
from egocache.pipeline.sources.cells import NumberReader, clock_seconds
from egocache.support.errors import InputError
from egocache.support.files import unguarded

WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods")
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
MOST_CELLS_IN_A_TITLE = 2


class Columns(NamedTuple):
    required: tuple[str, ...]
    optional: Mapping[str, str]  # name -> what every row holds if the file lacks the column
    numeric: tuple[str, ...] = ()  # those of the required ones that are not text
    times: tuple[str, ...] = ()  # those of the numeric ones that may hold clock times
    verbatim: tuple[str, ...] = ()  # file names, whose accents must stay encoded as they are
    seldom_used: tuple[str, ...] = ()  # a column with a similar name, such as `annotator`, is probably unrelated

    @property
    def known(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)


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

    def milliseconds(self, column: str) -> "pd.Series[int]":
        """A column of seconds, checked and rounded."""
        times_s = self.rows[column]
        self.reject(times_s < 0, lambda row: f"{column} is negative ({row[column]}). Count from the start of the clip.")
        self.reject(
            times_s > LONGEST_CLIP_S,
            lambda row: (
                f"{column} is {row[column]}, which is over {LONGEST_CLIP_S // 3600} hours and probably in "
                "milliseconds. Give times in seconds."
            ),
        )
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
        if repeats := int(is_repeat.sum()):
            self.rows = self.rows.drop(sharing.index[is_repeat])
        return repeats


def read_sheet(path: Path, columns: Columns, dropped: Counter[str], sheet_name: str = "") -> Sheet:
    """Read the known columns, row by row, so that a CSV file's text is never in memory whole.

    Of a workbook with several sheets, the one called `sheet_name` is read.
    """
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        filled_rows: Iterable[tuple[int, list[str]]] = _workbook_rows(path, sheet_name, columns)
        candidates = [(",", row, cells) for row, cells in islice(filled_rows, HEADER_SEARCH_LINES)]
        delimiter, header_row, header = _best_header(path, columns, candidates)
    else:
        delimiter, header_row, header = _best_header(path, columns, _header_candidates(path))
        filled_rows = _filled_rows(path, delimiter)
    positions = _positions(path, header_row, header, columns)
    texts: dict[str, list[str]] = {name: [] for name in positions if name not in columns.numeric}
    numbers = {name: array("d") for name in columns.numeric}
    row_numbers = array("q")
    number_reader = NumberReader()

    for row, cells in filled_rows:
        if row < header_row and sum(bool(cell.strip()) for cell in cells) > MOST_CELLS_IN_A_TITLE:
            raise _row_error(path, row, f"data lies above the header. Move row {header_row} to the top.")
        if row <= header_row or cells == header:
            dropped[f"titles and repeated headers in {path.name}"] += row != header_row
            continue
        if len(cells) > len(header) and _is_filled(cells[len(header) :]):
            problem = f"there are {len(cells)} cells, but the header has {len(header)}."
            raise _row_error(path, row, f"{problem} Put double quotes around a cell that has {delimiter!r}.")
        cells += [""] * (len(header) - len(cells))  # some programs leave off empty cells at the end
        for name, column in texts.items():
            cell = unguarded(cells[positions[name]].strip())
            if name not in columns.verbatim:
                cell = unicodedata.normalize("NFC", cell)  # ids that look equal are equal
            column.append(sys.intern(cell))  # ids repeat millions of times
        for name, values in numbers.items():
            cell = cells[positions[name]].strip()
            try:
                seconds = clock_seconds(cell) if ":" in cell and name in columns.times else None
                values.append(number_reader.read(cell, row) if seconds is None else seconds)
            except ValueError:
                example = "seconds, such as 62.5 or 00:01:02.500" if name in columns.times else "a number, such as 12.5"
                problem = f"{name} is {repr(cell) if cell else 'empty'}. Write {example}."
                raise _row_error(path, row, problem) from None
        row_numbers.append(row)

    if ambiguity := number_reader.ambiguity(delimiter):
        row, cell = ambiguity
        problem = f"{cell!r} is ambiguous: its mark may be decimal or may group thousands."
        fix = f"Write {cell}0 or {re.sub('[.,]', '', cell)}, and use one decimal mark throughout."
        raise _row_error(path, row, f"{problem} {fix}")
    index = pd.Index(np.asarray(row_numbers))
    data: dict[str, Any] = dict(columns.optional)
    data |= {name: pd.Series(column, index, dtype=str) for name, column in texts.items()}
    data |= {name: np.asarray(values) for name, values in numbers.items()}
    return Sheet(path, pd.DataFrame(data, index, copy=False))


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


def _filled_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # Strict, or one unclosed quote would swallow the rest of the file.
    reader = csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
    row = 0
    try:
        for row, cells in enumerate(reader, 1):
            if _is_filled(cells):
                yield row, cells
    except csv.Error as error:
        problem = f"a cell that opens with a double quote does not end with one ({error})."
        raise _row_error(path, row + 1, f'{problem} Quote the whole cell, and write " in it as "".') from error


def open_workbook(path: Path) -> CalamineWorkbook:
    try:
        return CalamineWorkbook.from_path(path)
    except (CalamineError, OSError) as error:
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV UTF-8.") from None


def _workbook_rows(path: Path, sheet_name: str, columns: Columns) -> list[tuple[int, list[str]]]:
    """The filled rows of the sheet of this name, or else of the only one that has the required columns."""
    book, sheets = open_workbook(path), {}
    for name in [name for name in book.sheet_names if _column_name(name) == sheet_name] or book.sheet_names:
        try:
            sheet = book.get_sheet_by_name(name, load_merged_cells=path.suffix.lower() != ".ods")
        except CalamineError as error:
            raise InputError(f"{path}: the sheet {name!r} is damaged ({error}).") from None
        rows = [list(map(_cell_text, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for cells in rows[top + 1 : bottom + 1]:  # a cell that is merged downwards holds for each of its rows
                cells[left : left + 1] = rows[top][left : left + 1]
        sheets[name] = [(row, cells) for row, cells in enumerate(rows, 1) if _is_filled(cells)]
    tops = {
        name: {_column_name(c) for _, cells in rows[:HEADER_SEARCH_LINES] for c in cells}
        for name, rows in sheets.items()
    }
    if len(fitting := [name for name, top in tops.items() if top >= {*columns.required}]) > 1:
        raise InputError(f"{path} has the sheets {_listed(fitting)}. Name the one to read {sheet_name!r}.")
    return sheets[fitting[0]] if fitting else max(sheets.values(), key=len, default=[])


def _cell_text(cell: object) -> str:
    """What a CSV file would hold."""
    match cell:
        case CellError():
            return cell.value
        case datetime.timedelta():
            return str(cell.total_seconds())
        case float() if cell.is_integer():
            return str(int(cell))  # every number is stored as a float, and the id 7 is not 7.0
    return str(cell)


def _is_filled(cells: list[str]) -> bool:
    return bool("".join(cells).strip())


def _column_name(cell: str) -> str:
    return cell.strip().lower()


def _header_candidates(path: Path) -> list[tuple[str, int, list[str]]]:
    """The delimiter, row number and cells of each of the top rows, split by each delimiter."""
    top = list(islice(_lines(path), HEADER_SEARCH_LINES))
    candidates = []
    for delimiter in DELIMITERS:
        # A wrong delimiter makes good quotes look broken. The real reading reports those that are.
        with suppress(csv.Error):
            for row, cells in enumerate(csv.reader(top, delimiter=delimiter, skipinitialspace=True), 1):
                if _is_filled(cells):
                    candidates.append((delimiter, row, cells))
    return candidates


def _best_header(
    path: Path, columns: Columns, candidates: list[tuple[str, int, list[str]]]
) -> tuple[str, int, list[str]]:
    """The candidate that names the most columns."""
    if not candidates:
        raise InputError(f"{path} has no header. Its first row must name the columns {_listed(columns.required)}.")
    return max(candidates, key=lambda candidate: len({*map(_column_name, candidate[2])} & {*columns.known}))


def _positions(path: Path, row: int, header: list[str], columns: Columns) -> dict[str, int]:
    names = [_column_name(cell) for cell in header]
    unknown = [name for name in names if name not in columns.known]
    for name in columns.known:
        if names.count(name) > 1:
            raise _row_error(path, row, f"two columns are named {name!r}. Remove or rename one.")
        if name in names:
            continue
        if near_miss := _near_miss(name, unknown, name in columns.seldom_used):
            otherwise = f", or add an empty column {name!r} if it is unrelated" if name in columns.optional else ""
            problem = f"there is a column {near_miss!r} but no {name!r}. Rename it{otherwise}."
            raise _row_error(path, row, problem)
        if name in columns.required:
            problem = f"there is no column {name!r} among {_listed(names)}."
            raise _row_error(path, row, f"{problem} The header must name {_listed(columns.required)}.")
    return {name: names.index(name) for name in columns.known if name in names}


def _near_miss(name: str, others: Sequence[str], is_seldom_used: bool) -> str | None:
    """A name that is probably `name` mistyped ("lable") or with a word added ("media_path")."""
    similar = difflib.get_close_matches(name, others, cutoff=0.88 if is_seldom_used else 0.75)
    if not is_seldom_used:
        similar += [other for other in others if name in re.split(r"[\W_]+", other)]
    return next(iter(similar), None)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in islice(names, 12))
