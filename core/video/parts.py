"""Divides a film into parts at its cuts, so that several servers can generate it at once."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence

from .schedule import Window

MAX_PARTS = 256


def parse_part(text: str) -> tuple[int, int]:
    """Return the zero-based index and the count of `2/3`. An empty text is the whole film."""
    compact = "".join(unicodedata.normalize("NFKC", text).split()) or "1/1"
    match = re.fullmatch(r"([0-9]{1,9})(?:/|of)([0-9]{1,9})", compact)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_PARTS:
        raise ValueError(
            f"part is {text[:40]!r}. Write 2/3 for the second of three parts (at most "
            f"{MAX_PARTS}), or leave it empty for the whole film."
        )
    return int(match[1]) - 1, int(match[2])


def split_into_parts(windows: Sequence[Window], part_count: int) -> list[list[Window]]:
    """Return contiguous groups of whole scenes, with the fewest windows in the largest group.

    The last groups are empty if fewer would finish as soon.
    """
    scenes: list[list[Window]] = []
    for window in windows:
        # A second pass's source may cut within a shot, which stays in one part.
        if not scenes or not (window.overlap or window.shot_index == scenes[-1][-1].shot_index):
            scenes.append([])
        scenes[-1].append(window)

    def pack_scenes(max_length: int) -> list[list[Window]]:
        parts: list[list[Window]] = []
        for scene in scenes:
            if not parts or len(parts[-1]) + len(scene) > max_length:
                parts.append([])
            parts[-1] += scene
        return parts

    lengths = range(max(map(len, scenes)), len(windows) + 1)
    index = bisect_left(lengths, True, key=lambda length: len(pack_scenes(length)) <= part_count)
    parts = pack_scenes(lengths[index])
    return parts + [[] for _ in range(part_count - len(parts))]
