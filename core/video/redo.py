"""Parsers for the samplers' `redo`, `pin` and `takes` texts. Results count from 0."""

import re
import unicodedata
from collections.abc import Iterator

from .schedule import WindowSchedule
from .shots import parse_time
from .takes import ID_LENGTH

MAX_TAKES = 16

_TIME = (
    r"(?:\d\d?:)?\d{1,3}:[0-5]\d(?:\.\d{1,6})?s?"
    r"|(?:\d{1,3}m ?)?\d{1,6}(?:\.\d{1,6})? ?s\b|\d{1,3}m\b"
)
_VALUE = rf"(?:{_TIME}|\d{{1,9}}(?:\.\d{{1,6}})?)"
_REDO_ENTRY = re.compile(
    rf"(?:(?P<unit>shot|window)s? ?#?)?(?P<first>{_VALUE})"
    rf"(?: ?(?:[-–—−~]|to) ?(?P<last>{_VALUE}))?(?: ?= ?(?P<variation>\d{{1,19}}))?"
)
_SHOT = r"(?:shot ?#?)?(?P<shot>\d{1,9}) ?"
_PIN_ENTRY = re.compile(rf"{_SHOT}[=:] ?(?P<value>[0-9a-f]{{{ID_LENGTH}}})")
_TAKES_ENTRY = re.compile(rf"{_SHOT}[=:x×] ?(?P<value>\d{{1,9}})")
_SEPARATOR = re.compile(r"(?:[ ,;、]|and\b)*")
_REDO_USAGE = "a window, a shot or a time, as in 'window 3', 'shots 2-4', '12s' or 'shot 2=5'"


def parse_redo(text: str, schedule: WindowSchedule) -> dict[int, int]:
    """Return the variation of each window that `text` selects: 1, or the number after `=`.

    A bare number is a window, unless it follows the word `shot`.
    """
    if ambiguous := re.search(r"\d+,\d+ ?s\b", text, re.IGNORECASE):
        raise ValueError(
            f"redo has {ambiguous[0]!r}. Write a decimal point, or a space after the comma."
        )
    variations, unit = dict[int, int](), "window"
    for entry in _scan_entries("redo", text, _REDO_ENTRY, _REDO_USAGE):
        unit = entry["unit"] or unit
        first, last = entry["first"], entry["last"] or entry["first"]
        if re.search("[:ms]", first + last) and not entry["unit"]:
            indices = _select_times(parse_time(first), parse_time(last), schedule)
        elif first.isdecimal() and last.isdecimal():
            indices = _select_numbers(unit, int(first), int(last), schedule)
        else:
            raise ValueError(f"redo has {entry[0]!r}. Write {_REDO_USAGE}.")
        variations |= dict.fromkeys(indices, int(entry["variation"] or 1))
    return variations


def parse_pins(text: str) -> list[tuple[int, str]]:
    """Return each shot index and take id. The take may have moved with its shot since."""
    usage = f"a shot's number and its {ID_LENGTH}-character take id, as in '2=1a2b3c4d'"
    entries = _scan_entries("pin", text, _PIN_ENTRY, usage)
    return [(int(entry["shot"]) - 1, entry["value"]) for entry in entries]


def parse_take_counts(text: str, schedule: WindowSchedule) -> dict[int, int]:
    counts, usage = {}, "a shot's number and how many takes of it to sample, as in '2=3'"
    for entry in _scan_entries("takes", text, _TAKES_ENTRY, usage):
        number, count = int(entry["shot"]), int(entry["value"])
        check_shot_number("takes", number, schedule)
        if not 1 <= count <= MAX_TAKES:
            raise ValueError(f"takes asks for {count} of shot {number}. Ask for 1 to {MAX_TAKES}.")
        counts[number - 1] = count
    return counts


def check_shot_number(input_name: str, number: int, schedule: WindowSchedule) -> None:
    numbers = {window.shot_index + 1 for window in schedule.windows}
    if number not in numbers:
        raise ValueError(
            f"{input_name} names shot {number}, which has no window. The sampled shots run from "
            f"{min(numbers)} to {max(numbers)}."
        )


def _scan_entries(
    input_name: str, text: str, pattern: re.Pattern[str], usage: str
) -> Iterator[re.Match[str]]:
    visible = "".join(x for x in text if unicodedata.category(x) != "Cf")
    text = " ".join(unicodedata.normalize("NFKC", visible).casefold().split())
    position = _skip_separators(text, 0)
    while position < len(text):
        entry = pattern.match(text, position)
        end = entry and _skip_separators(text, entry.end())
        if entry is None or end is None or entry.end() == end < len(text):
            raise ValueError(f"{input_name} has {text[position:][:40]!r}. Write {usage}.")
        yield entry
        position = end


def _skip_separators(text: str, position: int) -> int:
    separator = _SEPARATOR.match(text, position)
    assert separator is not None
    return separator.end()


def _select_numbers(unit: str, first: int, last: int, schedule: WindowSchedule) -> list[int]:
    if first > last:
        raise ValueError(f"redo has the range {first}-{last}. Write the lower number first.")
    for number in (first, last):
        if unit == "shot":
            check_shot_number("redo", number, schedule)
        elif not 1 <= number <= schedule.window_count:
            raise ValueError(
                f"redo names window {number}, but they run from 1 to {schedule.window_count}."
            )
    if unit == "window":
        return list(range(first - 1, last))
    return [x.index for x in schedule.windows if first <= x.shot_index + 1 <= last]


def _select_times(start: float, end: float, schedule: WindowSchedule) -> list[int]:
    """Return the windows whose new frames lie from `start` up to `end`, or at that one time."""
    if start > end:
        raise ValueError(f"redo has the range {start:g}s-{end:g}s. Write the earlier time first.")
    first_frame = round(start * schedule.fps)
    end_frame = max(first_frame + 1, round(end * schedule.fps))
    windows = schedule.windows
    indices = [x.index for x in windows if x.start + x.overlap < end_frame and first_frame < x.end]
    if not indices:
        raise ValueError(
            f"redo names {start:g} s, but the sampled frames run from "
            f"{schedule.prefix_frame_count / schedule.fps:g} to "
            f"{schedule.frame_count / schedule.fps:g} s."
        )
    return indices
