"""Joins a film's finished parts into the files, plan and record that one server would give."""

import asyncio
import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import av
from tqdm import tqdm

from ...core.video.remux import join_segments, probe_video
from .client import Client
from .jobs import Job, compute_key
from .outputs import Plan, find_shot_nodes, is_video
from .results import Result, ResultStore, format_result

# A part's video may differ from its plan by this many of the plan's frames, as after interpolation.
_LENGTH_TOLERANCE = 1.5
_FILM_KEYS = ("fps", "width", "height", "frame_count")


class _FinishedPart(NamedTuple):
    """`paths` are the saved files, by node id."""

    result: Result
    plan: Plan
    paths: dict[str, list[Path]]

    @property
    def frame_count(self) -> int:
        return self.plan["end_frame"] - self.plan["start_frame"]


class FilmJoiner:
    """`parts` are in order within each film. Their files are deleted once it is joined."""

    def __init__(self, parts: Sequence[Job], store: ResultStore, clients: Sequence[Client]) -> None:
        self._store, self._clients = store, clients
        # By the key of the film's job. Two rows may be the same job.
        self._unjoined: dict[str, dict[int, Job]] = {}
        for job in parts:
            assert job.part is not None
            self._unjoined.setdefault(job.part.film.key, {})[job.part.part_index] = job

    async def update_film(self, job: Job) -> None:
        """Join the film of the part `job` if all its parts are done, or else record its errors."""
        assert job.part is not None
        film, store = job.part.film, self._store
        if film.key not in self._unjoined:
            return
        results = list(map(store.part_store.load_result, self._unjoined[film.key].values()))
        if all(result.files for result in results):
            parts = self._unjoined.pop(film.key).values()
            await asyncio.to_thread(self._join_film, film, parts, results)
        else:
            failures = [result for result in results if result.status == "failed"]
            problem = " ".join(dict.fromkeys(result.problem for result in failures))
            store.save_result(film, Result(_list_servers(failures), problem=problem))

    def _join_film(self, film: Job, parts: Iterable[Job], results: Sequence[Result]) -> None:
        store = self._store
        try:
            result = _join_results(film, results, store, self._clients)
        except (ValueError, OSError, av.FFmpegError) as error:
            problem = f"The parts in {store.part_store.directory} cannot be joined: {error}"
            result = Result(_list_servers(results), problem=problem)
        store.save_result(film, result)
        for part in parts if result.files else ():
            store.part_store.delete_result(part)
        tqdm.write(format_result(film, result), file=sys.stderr)


def _list_servers(results: Sequence[Result]) -> str:
    return "; ".join(dict.fromkeys(result.server for result in results))


def _load_part(result: Result, directory: Path) -> _FinishedPart:
    manifest = json.loads((directory / result.files[-1]).read_bytes())
    paths: dict[str, list[Path]] = {}
    for node_id, name in zip(manifest["node_ids"], result.files[:-1], strict=True):
        paths.setdefault(node_id, []).append(directory / name)
    return _FinishedPart(result, manifest["plan"], paths)


def _join_results(
    job: Job, results: Sequence[Result], store: ResultStore, clients: Sequence[Client]
) -> Result:
    parts = [_load_part(result, store.part_store.directory) for result in results]
    # A film with fewer scenes than parts leaves the last parts empty.
    parts = [part for part in parts if part.plan]
    plan = _join_plans(parts)
    versions = {client.name: client.get_file_versions(job.graph.values()) for client in clients}
    film_id = compute_key([job.key, versions]) if any(versions.values()) else job.key
    problems = [part.result.problem for part in parts]

    shot_nodes = find_shot_nodes(job.graph, clients[0].object_info)
    # Each group of parts' files becomes one file.
    groups: list[list[Path]] = []
    for node_id in dict.fromkeys(key for part in parts for key in part.paths):
        paths = [path for part in parts for path in part.paths.get(node_id, ())]
        videos = [path for path in paths if is_video(path.name)]
        if node_id not in shot_nodes and len(videos) == len(parts) > 1:
            if all(map(_has_planned_duration, videos, parts)):
                groups.append(videos)
                paths = [path for path in paths if path not in videos]
            else:
                problems.append(f"Node {node_id} changes the duration, so its parts are separate.")
        groups += [[path] for path in paths]
    groups.sort(key=lambda group: not is_video(group[0].name))

    names = []
    for index, group in enumerate(groups):
        path = store.get_output_path(job, film_id, index, group[0].name)
        _write_group(group, path, job)
        names.append(path.name)
    store.save_plan(job, film_id, plan)
    problem = " ".join(dict.fromkeys(filter(None, problems)))
    servers = _list_servers([part.result for part in parts])
    result = Result(servers, names, problem=problem, server_versions=versions)
    return replace(result, **_combine_scores(parts))


def _has_planned_duration(path: Path, part: _FinishedPart) -> bool:
    segment, fps = probe_video(path)
    return abs(segment.end / fps * part.plan["fps"] - part.frame_count) <= _LENGTH_TOLERANCE


def _write_group(paths: Sequence[Path], destination: Path, job: Job) -> None:
    partial_path = destination.with_name(destination.name + ".part")
    if len(paths) == 1:
        shutil.copyfile(paths[0], partial_path)
    else:
        segments, rates = zip(*map(probe_video, paths), strict=True)
        join_segments(segments, rates[0], partial_path, {"prompt": json.dumps(job.graph)})
    partial_path.replace(destination)


def _join_plans(parts: Sequence[_FinishedPart]) -> Plan:
    plans = [part.plan for part in parts]
    first, last = plans[0], plans[-1]
    is_one_film = all(plan[key] == first[key] for plan in plans for key in _FILM_KEYS)
    is_contiguous = all(a["end_frame"] == b["start_frame"] for a, b in pairwise(plans))
    is_complete = (first["start_frame"], last["end_frame"]) == (0, first["frame_count"])
    if not (is_one_film and is_contiguous and is_complete):
        raise ValueError(
            "their plans do not describe one film. Give every server the same version of the pack, "
            "and remove nodes that draw random values on the server."
        )
    return first | {
        "end_frame": last["end_frame"],
        "shots": [shot for plan in plans for shot in plan["shots"]],
        "windows": [window for plan in plans for window in plan["windows"]],
        "parts": [
            {"server": result.server, **{key: plan[key] for key in ("start_frame", "end_frame")}}
            for result, plan, _ in parts
        ],
    }


def _combine_scores(parts: Sequence[_FinishedPart]) -> dict[str, Any]:
    """Weight each part's scores and verdict by its frames. Scores on two bases do not combine."""
    bases = [part.result.basis for part in parts if part.result.identity is not None]
    scores: dict[str, Any] = {"basis": next(iter(bases), parts[0].result.basis)}
    for field in ("identity", "motion"):
        pairs = [
            (value, part.frame_count)
            for part in parts
            if (value := getattr(part.result, field)) is not None
            and (field == "motion" or part.result.basis == scores["basis"])
        ]
        scores[field] = fmean(*zip(*pairs, strict=True)) if pairs else None

    def count_frames(verdict: str) -> int:
        return sum(part.frame_count for part in parts if part.result.verdict == verdict)

    verdict = max(("present", "someone else"), key=count_frames)
    scores["verdict"] = next(filter(count_frames, (verdict, "absent")), None)
    return scores
