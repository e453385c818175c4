"""Reads CSV and TSV as spreadsheets save them. The prompt's column shows where the header is."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from reprlib import repr as show
from typing import NamedTuple

from nanoserve.options.engine_config import log
from nanoserve.refusals import BadValue, refusing

DELIMITERS = ",", ";", "\t", "|"
NO_DELIMITER = "\x1f"  # for a table of one column, where a comma is only a comma
MAX_TITLE_ROWS = 10
TOP_SIZE = 100_000  # the characters in which the header is looked for


class Header(NamedTuple):
    delimiter: str
    columns: list[str]
    num_lines: int  # up to its end
    has_title: bool  # above it
    is_padded: bool  # as in "id, prompt"


def find_header(text: str, prompt_key: str) -> Header | None:
    """The first row that has the prompt's column, unless the table seems to start before it."""
    for delimiter in DELIMITERS:
        has_title = False
        rows = _top_rows(text, delimiter)
        for index, (num_lines, cells) in enumerate(rows):
            columns = [cell.strip() for cell in cells]
            num_filled = len([column for column in columns if column])
            if prompt_key.casefold() in map(str.casefold, columns):
                below = [row for _, row in rows[index + 1 :] if row]
                fits = len(columns) > 1 and all(len(row) == len(columns) for row in below[:1])
                if has_title and not fits:  # likelier a prompt that has that word in it
                    break
                is_padded = f"{delimiter} " in text.split("\n", num_lines)[num_lines - 1]
                chosen = delimiter if len(columns) > 1 else NO_DELIMITER
                return Header(chosen, columns, num_lines, has_title, is_padded)
            if num_filled > 1:
                break
            is_excels_note = delimiter.join(cells).startswith("sep=")
            if num_filled == 1 and not is_excels_note:
                has_title = True
    return None


def is_only_sentences(text: str) -> bool:
    """A spreadsheet would have saved a name first, and quotes or delimiters without a space."""
    first_line = text.strip().partition("\n")[0]
    return " " in first_line and not re.search(r'(?m)[,;|]\S|\t|^"|\A.*[,;|]', text.strip())


def _top_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Each with the number of the line on which it ends."""
    reader = csv.reader(io.StringIO(text[:TOP_SIZE]), delimiter=delimiter, skipinitialspace=True)
    rows = []
    with suppress(csv.Error):
        for cells in islice(reader, MAX_TITLE_ROWS + 2):
            rows.append((reader.line_num, cells))
    return rows


def read_rows(name: str, text: str, keys: list[str]) -> tuple[list[str], list[tuple[str, dict]]]:
    """The columns that the keys name, and each row with its place in the file."""
    header = find_header(text, keys[0])
    if header is None:
        rows = [row for delimiter in DELIMITERS for row in _top_rows(text, delimiter)]
        wide = [(line, cells) for line, cells in rows if len(list(filter(None, cells))) > 1]
        _, cells = min(wide or rows, default=(0, []))
        columns = ", ".join(map(show, cells[:20])) or "none"
        raise BadValue(
            f"{name} has no column {keys[0]!r}, only {columns}. Name "
            "one with --prompt-key. If each line is a prompt, add --input-format text."
        )
    spelt = {column.casefold(): column for column in header.columns}
    keys = [key if key in header.columns else spelt.get(key.casefold(), key) for key in keys]
    if header.has_title:
        log.warning("%s: what is above the header, on line %d, is skipped.", name, header.num_lines)
    named = [column for column in header.columns if column]
    if len(set(named)) < len(named):
        raise BadValue(f"{name}: two columns have the same name. Rename one of {named}.")
    csv.field_size_limit(2**31 - 1)
    try:
        return keys, list(_rows(name, text, header, has_quoting=True))
    except BadValue:
        if header.delimiter != "\t":
            raise
    return keys, list(_rows(name, text, header, has_quoting=False))  # TSV often has none


def _rows(
    name: str, text: str, header: Header, has_quoting: bool
) -> Iterator[tuple[str, dict[str, str]]]:
    body = (text + "\n").split("\n", header.num_lines)[-1]
    reader = csv.reader(
        io.StringIO(body),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        skipinitialspace=header.is_padded,
        strict=True,
    )
    while True:
        place = f"{name}, line {header.num_lines + reader.line_num + 1}"
        with refusing(csv.Error, f'{place}: put the cell in quotes, and write "" for each inside.'):
            cells = next(reader, None)
        if cells is None:
            return
        stripped = [cell.strip() for cell in cells]
        is_header_again = stripped == header.columns  # as in files that were joined
        if any(stripped) and not is_header_again:
            yield place, _name_cells(place, cells, header.columns)


def _name_cells(place: str, cells: list[str], columns: list[str]) -> dict[str, str]:
    if any(cell.strip() for cell in cells[len(columns) :]):
        raise BadValue(
            f"{place} has {len(cells)} cells for {len(columns)} columns. Put a cell that contains "
            "the delimiter in quotes, or if this is no table, add --input-format text."
        )
    cells = cells + [""] * (len(columns) - len(cells))
    row = {}
    for number, (column, cell) in enumerate(zip(columns, cells), start=1):
        if column or cell:
            row[column or f"column {number}"] = cell
    return row
