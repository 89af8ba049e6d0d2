"""The cells of an Excel or OpenDocument workbook, as the text that a CSV file would hold."""

import datetime
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook, CellError

from egocache.support.errors import InputError

SUFFIXES = (".xlsx", ".xls", ".ods")


def sheet_names(path: Path) -> list[str]:
    """In lower case."""
    with _opened(path) as book:
        return [name.strip().lower() for name in book.sheet_names]


def filled_rows(path: Path, sheet_name: str, columns: Collection[str]) -> list[tuple[int, list[str]]]:
    """The number and cells of each row that is not blank, in the sheet of this name or else with these columns."""
    with _opened(path) as book:
        named = [name for name in book.sheet_names if name.strip().lower() == sheet_name]
        merges = path.suffix.lower() != ".ods"  # the library cannot tell them there
        sheets = [book.get_sheet_by_name(name, load_merged_cells=merges) for name in named or book.sheet_names]
    sheets = [sheet for sheet in sheets if sheet.height]
    with_columns = [
        sheet
        for sheet in sheets
        if any({*columns} <= {str(cell).strip().lower() for cell in row} for row in sheet.to_python(nrows=50))
    ]
    if len(sheets := with_columns or sheets) > 1:
        names = ", ".join(repr(sheet.name) for sheet in sheets)
        raise InputError(f"{path} has the sheets {names}. Name the one to read {sheet_name!r}.")
    if not sheets:
        return []
    rows = [list(map(_text, row)) for row in sheets[0].to_python(skip_empty_area=False, preserve_errors=True)]
    for (top, left), (bottom, _) in sheets[0].merged_cell_ranges or ():
        for cells in rows[top + 1 : bottom + 1]:  # a cell that is merged downwards holds for each of its rows
            cells[left : left + 1] = rows[top][left : left + 1]
    return [(row, cells) for row, cells in enumerate(rows, 1) if "".join(cells).strip()]


@contextmanager
def _opened(path: Path) -> Iterator[CalamineWorkbook]:
    try:
        with CalamineWorkbook.from_path(path) as book:
            yield book
    except (CalamineError, OSError) as error:
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV UTF-8.") from None


def _text(cell: object) -> str:
    match cell:
        case CellError():
            return cell.value
        case datetime.timedelta():
            return str(cell.total_seconds())
        case float() if cell.is_integer():
            return str(int(cell))  # every number is stored as a float, and the id 7 is not 7.0
    return str(cell)
