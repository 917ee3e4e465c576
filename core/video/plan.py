"""The plan: a film's shots and windows as JSON, filled in as they finish (docs/formats.md)."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ..memory.cast import CharacterUpdate
from .schedule import Window, WindowSchedule

VERSION = 1

type Record = dict[str, Any]


class ShotDescription(NamedTuple):
    prompt: str
    names: Sequence[str]
    is_pinned: bool = False


class Plan:
    """`windows` are those of this part of the film. `variations` is by window index."""

    def __init__(
        self,
        schedule: WindowSchedule,
        size: tuple[int, int],
        windows: Sequence[Window],
        shots: Sequence[ShotDescription],
        variations: Mapping[int, int],
    ) -> None:
        self._schedule, self._size = schedule, size
        # Footage to extend belongs to the part that has the first window.
        self.start_frame = windows[0].start if windows and windows[0].index else 0
        self.end_frame = windows[-1].end if windows else 0
        self.windows: dict[int, Record] = {}
        self.shots: dict[int, Record] = {}
        selected = set(windows)
        for shot_index, group in groupby(schedule.windows, key=lambda window: window.shot_index):
            shot_windows = list(group)
            first, last = shot_windows[0], shot_windows[-1]
            # A second pass's source may also cut within a shot.
            scene_number = 1 + sum(not x.overlap for x in schedule.windows[1 : first.index + 1])
            if first not in selected:
                continue
            shot = shots[shot_index]
            self.shots[shot_index] = {
                "shot": shot_index + 1,
                "scene": scene_number,
                "cut": bool(first.start and not first.overlap),
                **self._describe_frames(first.start + first.overlap, last.end),
                "prompt": shot.prompt,
                "characters": list(shot.names),
                "variation": max(variations.get(x.index, 0) for x in shot_windows),
                "is_pinned": shot.is_pinned,
                "is_reused": False,
                "take": None,
                "other_takes": [],
            }
            for window in shot_windows:
                self.windows[window.index] = {
                    "window": window.index + 1,
                    "shot": shot_index + 1,
                    **self._describe_frames(window.start + window.overlap, window.end),
                    "status": "pending",
                    "variation": variations.get(window.index, 0),
                    "seeds": [],
                    "attempt": None,
                    "identity": {},
                    "thumbnail": None,
                }

    def to_dict(self) -> Record:
        return {
            "version": VERSION,
            "fps": self._schedule.fps,
            "width": self._size[1],
            "height": self._size[0],
            "frame_count": self._schedule.frame_count,
            "start_frame": self.start_frame,
            "end_frame": self.end_frame,
            "shots": list(self.shots.values()),
            "windows": list(self.windows.values()),
        }

    def _describe_frames(self, start: int, end: int) -> Record:
        fps = self._schedule.fps
        return {
            "start_frame": start,
            "end_frame": end,
            "start_seconds": round(start / fps, 3),
            "end_seconds": round(end / fps, 3),
        }


def describe_identity(updates: Sequence[CharacterUpdate]) -> dict[str, Record]:
    """Return each tracked character's verdict, identity score and presence, by name."""
    identity = {}
    for name, _, verdict, _ in updates:
        score = verdict.identity_score
        identity[name] = {
            "verdict": verdict.verdict.value,
            "score": None if score is None else round(score, 3),
            "presence": round(verdict.presence, 3),
        }
    return identity
