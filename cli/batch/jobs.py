"""Validates a table's rows, and builds a job from each."""

import hashlib
import json
import math
import random
import re
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unicodedata import normalize

from .object_info import Graph, ObjectInfo, find_missing_dependencies
from .table import Row, read_cell, read_table
from .uploads import Upload, find_upload
from .workflow import Column, Target, Workflow, normalize_name

_CHOICE = re.compile(r"(?<!\\)\{([^{}|]*\|[^{}]*)\}")
_MAX_ERRORS_SHOWN = 30

type Values = dict[str, Any]
type Columns = Mapping[str, Column]


class Part(NamedTuple):
    """The group of scenes at the zero-based `part_index` of the job `film`."""

    film: "Job"
    part_index: int
    part_count: int


class Job(NamedTuple):
    """`key` is a UUID derived from the graph, which names its uploads by their content."""

    row: Row
    values: Values
    graph: Graph
    key: str
    stem: str
    seed: Any
    uploads: list[Upload]
    part: Part | None = None

    @property
    def label(self) -> str:
        part = f", part {self.part.part_index + 1}/{self.part.part_count}" if self.part else ""
        return f"Row {self.row.number}{part}"


def compute_key(content: Any) -> str:
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest()
    return str(uuid.UUID(bytes=digest[:16]))


def read_jobs(
    path: Path,
    workflow: Workflow,
    object_infos: Mapping[str, ObjectInfo],
    encoding: str = "utf-8",
    *,
    shares_inputs: bool = False,
) -> list[Job]:
    """Return the jobs, or raise one ValueError that lists every invalid row."""
    names, rows = read_table(path, workflow.is_column_name, encoding)
    errors: list[str] = []
    columns = workflow.resolve_columns(names, errors)
    _raise_errors(errors)
    jobs: list[Job] = []
    load_upload, take_counts = cache(partial(find_upload, directory=path.parent)), Counter[str]()
    for row in rows:
        values, row_errors = {}, []
        for name in filter(columns.__contains__, row.cells):
            try:
                values[name] = _parse_value(row.cells[name], columns[name], load_upload)
            except ValueError as error:
                row_errors.append(f'Row {row.number}: {name} is "{row.cells[name]}", {error}')
        reason, is_total = _detect_footer(row, values, columns, jobs)
        if is_total:
            print(f"Row {row.number} is skipped: {reason}.", file=sys.stderr)
        elif row_errors or reason:
            hint = "Delete it, or give it a seed."
            errors += row_errors or [f"Row {row.number} may be a footer: {reason}. {hint}"]
        elif values or _get_name(row):
            jobs.append(_build_job(row, values, columns, workflow, take_counts))
    _raise_errors(errors if errors or jobs else [f"{path} has no rows that set an input."])
    check_dependencies(jobs, object_infos, shares_inputs=shares_inputs)
    return jobs


def build_single_job(workflow: Workflow, name: str) -> Job:
    """Return the job that runs `workflow` as it is saved."""
    return _build_job(Row(1, {"name": name}), {}, {}, workflow, Counter())


def check_dependencies(
    jobs: Iterable[Job], object_infos: Mapping[str, ObjectInfo], *, shares_inputs: bool
) -> None:
    """With `shares_inputs`, a server may lack input files, since they are copied to it."""
    # Jobs share the nodes that their rows do not change.
    nodes = {id(node): node for job in jobs for node in job.graph.values()}.values()
    _raise_errors(
        f"{server} lacks {dependency}"
        for server, object_info in object_infos.items()
        for node in nodes
        for dependency in find_missing_dependencies(node, object_info, shares_inputs=shares_inputs)
    )


def _raise_errors(errors: Iterable[str]) -> None:
    if lines := list(dict.fromkeys(errors)):
        if (excess := len(lines) - _MAX_ERRORS_SHOWN) > 0:
            lines[_MAX_ERRORS_SHOWN:] = [f"And {excess} more."]
        raise ValueError("\n  ".join(["Nothing was queued.", *lines]))


def _parse_value(cell: str, column: Column, load_upload: Callable[..., Upload]) -> Any:
    if column.widget.accepts_upload:
        return load_upload(cell, is_image="image_upload" in column.widget.options)
    is_random = column.is_seed and cell.lower() in ("random", "-1")
    return "random" if is_random else read_cell(cell, column.widget, column.unit)


def _detect_footer(row: Row, values: Values, columns: Columns, jobs: list[Job]) -> tuple[str, bool]:
    """Return why `row` may be a footer of the `jobs` above it, or "", and whether to skip it."""
    if not values and _get_name(row) and (columns or len(row.cells) > 1):
        return "it sets no input", False
    if not values or not jobs:
        return "", False
    omitted = [n for n in columns.keys() - values.keys() if all(n in job.values for job in jobs)]
    numbers = {name: value for name, value in values.items() if type(value) in (int, float)}
    lengths = [name for name in numbers if columns[name].widget.name == "seconds"]

    def is_aggregate(name: str) -> bool:
        value = numbers[name]
        above = [v for job in jobs if isinstance(v := job.values.get(name), int | float)] or [value]
        if name in lengths and omitted and value not in above and abs(value - fmean(above)) <= 0.05:
            return True
        # Such as seeds 1, 2, 3 or 0, 1, 2, 3.
        is_sequence = not lengths and len({b - a for a, b in pairwise([*above, value])}) == 1
        return value > max(above) and math.isclose(value, sum(above)) and not is_sequence

    label_count = sum(not row.cells[name].isdigit() for name in row.cells.keys() - numbers.keys())
    if numbers and label_count <= 1 and all(map(is_aggregate, numbers)):
        return "it holds the sum or mean of the rows above", bool(omitted) and not _has_text(values)
    is_detached = row.number > jobs[-1].row.number + 1 and not numbers
    lacks_text = not _has_text(values) and all(_has_text(job.values) for job in jobs)
    # A single job sets no pattern, but its total repeats its numbers.
    is_outlier = lacks_text and (len(jobs) > 1 or numbers.items() <= jobs[0].values.items())
    is_ambiguous = (is_detached or is_outlier) and not any(columns[n].is_seed for n in values)
    return f"it has no {min(omitted)}" if omitted and is_ambiguous else "", False


def _has_text(values: Values) -> bool:
    return any(isinstance(v, str | Upload) and not str(v).isdigit() for v in values.values())


def _get_name(row: Row) -> str:
    return next((cell for name, cell in row.cells.items() if normalize_name(name) == "name"), "")


def _build_job(
    row: Row, values: Values, columns: Columns, workflow: Workflow, take_counts: Counter[str]
) -> Job:
    graph = dict(workflow.graph)
    for name, value in values.items():
        for target in () if columns[name].is_seed else columns[name].targets:
            target.set_value(graph, value.server_path if isinstance(value, Upload) else value)
    seed = next((value for name, value in values.items() if columns[name].is_seed), None)
    seed = _set_seeds(graph, workflow.seeds, seed, take_counts) if workflow.seeds else None
    _expand_choices(graph, workflow.dynamic_prompts)
    uploads = [value for value in values.values() if isinstance(value, Upload)]
    name = _get_name(row) or next((upload.path.stem for upload in uploads), "")
    stem = re.sub(r"\W+", "-", normalize("NFC", name)).strip("-")[:48] or "job"
    return Job(row, values, graph, hash_graph(graph), stem, seed, uploads)


def hash_graph(graph: Graph) -> str:
    return compute_key({key: [node["class_type"], node["inputs"]] for key, node in graph.items()})


def _set_seeds(graph: Graph, targets: list[Target], seed: Any, take_counts: Counter[str]) -> Any:
    """Return the job's seed. A repeated row without one gets a deterministic new seed."""
    originals = [target.get_value(graph) for target in targets]
    if not isinstance(seed, int):
        take_counts[key := hash_graph(graph)] += 1
        if seed is None and take_counts[key] == 1:
            return originals[0] if isinstance(originals[0], int) else None
        seed = uuid.UUID(compute_key([key, take_counts[key]])).int % 2**31
    # XOR keeps seeds that differ in the workflow different.
    originals = [value if isinstance(value, int) else 0 for value in originals]
    for target, original in zip(targets, originals, strict=True):
        limit = target.widget.options.get("max", 2**64 - 1) + 1
        target.set_value(graph, (seed ^ original ^ originals[0]) % limit)
    return seed


def _expand_choices(graph: Graph, targets: list[Target]) -> None:
    """Replace each {a|b} deterministically. Copies of one prompt get the same choices."""
    generator = random.Random(hash_graph(graph))
    expand = cache(partial(_CHOICE.sub, lambda match: generator.choice(match[1].split("|"))))
    for target in targets:
        while isinstance(text := target.get_value(graph), str) and _CHOICE.search(text):
            target.set_value(graph, expand(text))
