"""Reads a CSV table, and parses its cells as widget values."""

import csv
import io
import re
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from ...core.video.shots import parse_shots
from .object_info import Widget, suggest_match

_MAX_HEADER_ROW = 30
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "n", "off", "0"), False)
SECONDS_PER_UNIT = dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1)
SECONDS_PER_UNIT |= dict.fromkeys(("min", "mins", "minute", "minutes"), 60)


class Row(NamedTuple):
    """`number` is the spreadsheet's. `cells` maps column names to the non-blank cells."""

    number: int
    cells: dict[str, str]


def read_table(
    path: Path, is_column_name: Callable[[str], bool], encoding: str = "utf-8"
) -> tuple[list[str], list[Row]]:
    """Return the column names and the non-empty rows below them."""
    try:
        text = path.read_text(encoding).lstrip("\ufeff").rstrip().removesuffix("```")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f'{path} cannot be decoded ({error}). Save it as "CSV UTF-8", or name its encoding, '
            "as in --encoding cp1252 or --encoding utf-16."
        ) from error
    delimiter, header_number, header = _find_header(text, is_column_name, path)
    names, rows, number = list(filter(None, header)), [], 0
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise ValueError(f'{path} has two columns named "{duplicates[0]}". Remove one.')
    try:
        for number, cells in _read_records(text, delimiter, strict=True):
            is_comment = cells and cells[0].startswith("# ") and not any(cells[1:])
            is_markdown_rule = all(re.fullmatch(r"(:?-{2,}:?)?", cell) for cell in cells)
            if number <= header_number or cells == header or is_comment or is_markdown_rule:
                continue
            pairs = list(zip_longest(header, cells, fillvalue=""))
            # An unnamed first column is the table's index.
            if extra := [cell for name, cell in pairs[1:] if cell and not name]:
                hint = "Put quotes around text that has commas."
                raise ValueError(f'{path}, row {number}: "{extra[0]}" is in no column. {hint}')
            rows.append(Row(number, {name: cell for name, cell in pairs if name and cell}))
    except csv.Error as error:
        raise ValueError(f'{path}, row {number + 1}: {error}. In a cell, write " as "".') from error
    return names, [row for row in rows if row.cells]


def _read_records(text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    return enumerate(([cell.strip() for cell in row] for row in rows), start=1)


def _find_header(
    text: str, is_column_name: Callable[[str], bool], path: Path
) -> tuple[str, int, list[str]]:
    """Return the delimiter, number and cells of the row with the most known column names."""
    prefix = text[: csv.field_size_limit()]
    candidates = [
        (delimiter, *record)
        for delimiter in ",;\t|"
        for record in islice(_read_records(prefix, delimiter, strict=False), _MAX_HEADER_ROW)
        if any(map(is_column_name, record[1]))
    ]
    if not candidates:
        raise ValueError(f"{path}: no row has a column name such as picture, prompt or seed.")
    return max(candidates, key=lambda candidate: sum(map(is_column_name, set(candidate[2]))))


def read_cell(cell: str, widget: Widget, default_unit: str = "s") -> Any:
    """Return the widget's value. An error message completes the sentence 'X is "cell", …'."""
    if widget.name == "shots":
        try:
            parse_shots(cell, sys.maxsize)  # Only the server knows the image count.
        except ValueError as error:
            raise ValueError(f"which is not a list of shots: {error}") from None
    if widget.type == "STRING":
        return normalize("NFC", cell)
    if widget.type in ("INT", "FLOAT"):
        return _parse_number(cell, widget, default_unit)
    choices = _BOOLEANS if widget.type == "BOOLEAN" else {str(c): c for c in widget.choices}
    if matches := [name for name in choices if _normalize_choice(name) == _normalize_choice(cell)]:
        return choices[cell if cell in matches else matches[0]]
    listing = f" Choose from {', '.join(choices)}." if 0 < len(choices) <= 12 else ""
    raise ValueError(f"which the server does not offer.{suggest_match(cell, choices) or listing}")


def _normalize_choice(name: str) -> str:
    return normalize("NFKC", name).casefold().replace("\\", "/")


def _parse_number(cell: str, widget: Widget, default_unit: str) -> int | float:
    # '123 and ="123" keep a spreadsheet from rounding a long number.
    text = normalize("NFKC", cell).strip("='\"").replace("\N{MINUS SIGN}", "-").lower()
    is_duration, is_integer = widget.name == "seconds", widget.type == "INT"
    candidates = _parse_duration(text, default_unit) if is_duration else _parse_decimal(text)
    if not candidates:
        raise ValueError("which is not a number.")
    if is_integer and re.search(r"e\+?\d\d", text):
        raise ValueError("which has lost digits. Format the column as text, and type it again.")
    low, high = widget.options.get("min", -(2**64)), widget.options.get("max", 2**64)
    numbers = [int(n) for n in candidates if n == int(n)] if is_integer else map(float, candidates)
    if not (valid := sorted(number for number in numbers if low <= number <= high)):
        raise ValueError(f"but must be a {'whole ' * is_integer}number from {low} to {high}.")
    if len(valid) > 1:
        raise ValueError(f"which could be {valid[0]:g} or {valid[1]:g}. Write it in another form.")
    return valid[0]


def _parse_duration(text: str, default_unit: str) -> set[Decimal]:
    if clock := re.fullmatch(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]\d(?:[.,]\d+)?)", text):
        hours, minutes, seconds = (Decimal(part.replace(",", ".")) for part in clock.groups("0"))
        # A spreadsheet reads 0:10 as ten minutes, and saves it as 00:10:00.
        alternative = {60 * hours + minutes} if clock[1] and not seconds else set()
        return {3600 * hours + 60 * minutes + seconds} | alternative
    number = text.rstrip("abcdefghijklmnopqrstuvwxyz")
    scale = SECONDS_PER_UNIT.get(text[len(number) :] or default_unit)
    return {candidate * scale for candidate in _parse_decimal(number)} if scale else set()


def _parse_decimal(text: str) -> set[Decimal]:
    """Return the value of `text` with a decimal point, and with a decimal comma."""
    candidates = set()
    for point, separators in ((".", r",\s'’"), (",", r".\s'’")):
        integer = rf"\d+|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+"
        unsigned = rf"(?:{integer})(?:[{point}]\d*)?|[{point}]\d+"
        if re.fullmatch(rf"[+-]?(?:{unsigned})(?:e[+-]?\d{{1,2}})?", text.strip()):
            candidates.add(Decimal(re.sub(f"[{separators}]", "", text).replace(point, ".")))
    return candidates
