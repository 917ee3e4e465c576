"""The output directory: a record of each finished job, and the summary table."""

import csv
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from .jobs import Job
from .workflow import normalize_name

_VERSION = 2
_COLUMNS = "row status identity motion basis file seed server problem verdict".split()
# The values of the report's `verdict`. Scores with no verdict may be on another scale.
_VERDICTS_WORST_FIRST = ("someone else", "absent", None, "present")


@dataclass(frozen=True)
class Result:
    """The field names are the record's keys. Version 1 has none after `problem`.

    A film that is joined from parts has `server_versions`: the `file_versions` of each server.
    """

    server: str = ""
    files: Sequence[str] = ()
    identity: float | None = None
    motion: float | None = None
    basis: str | None = None
    problem: str = ""
    file_versions: Mapping[str, str] | None = None
    verdict: str | None = None
    server_versions: Mapping[str, Mapping[str, str]] | None = None

    @property
    def status(self) -> str:
        return "done" if self.files else "failed" if self.problem else "not run"


def parse_scores(report_json: str) -> dict[str, Any]:
    """Return the fields of `Result` in a report. An older server's report has no verdict."""
    report = json.loads(report_json)
    return {field: report.get(field) for field in ("identity", "motion", "basis", "verdict")}


def format_result(job: Job, result: Result) -> str:
    scores = {"identity": result.identity, "motion": result.motion}
    # A part's files are temporary.
    names = ["done"] if job.part and result.files else result.files[:1]
    parts = [*names, *filter(None, [result.verdict])]
    parts += [f"{name} {value:.3f}" for name, value in scores.items() if value is not None]
    parts += [f"on {result.server}: {result.problem}"] if result.problem else []
    return f"{job.label}: {', '.join(parts) or result.status}"


class ResultStore:
    def __init__(self, directory: Path) -> None:
        self.directory, self.summary_path = directory, directory / "summary.csv"
        self._record_directory = directory / "records"
        # Failed and outdated jobs, by key. These take precedence over the records.
        self._unfinished: dict[str, Result] = {}

    @cached_property
    def part_store(self) -> "ResultStore":
        """Holds a film's finished parts until they are joined."""
        return ResultStore(self.directory / "parts")

    def create_directories(self) -> None:
        self._record_directory.mkdir(parents=True, exist_ok=True)

    def get_output_path(self, job: Job, prompt_id: str, index: int, server_filename: str) -> Path:
        """Include `prompt_id`, so that a changed row or model never overwrites a result."""
        number = f"-{index + 1}" if index else ""
        suffix = re.sub(r"[^.\w]", "", Path(server_filename).suffix)
        return self.directory / f"{job.stem}-{prompt_id[:8]}{number}{suffix}"

    def save_plan(self, job: Job, prompt_id: str, plan: Mapping[str, Any]) -> Path:
        path = self.get_output_path(job, prompt_id, 0, "").with_suffix(".plan.json")
        path.write_text(json.dumps(plan, indent=1, ensure_ascii=False), "utf-8")
        return path

    def save_result(self, job: Job, result: Result) -> None:
        if not result.files:
            self._unfinished[job.key] = result
            return
        partial_path = self._record_directory / f"{job.key}.part"
        partial_path.write_text(json.dumps({"version": _VERSION, **asdict(result)}), "utf-8")
        partial_path.replace(partial_path.with_suffix(".json"))
        self._unfinished.pop(job.key, None)

    def load_result(self, job: Job) -> Result:
        path = self._record_directory / f"{job.key}.json"
        if job.key not in self._unfinished and path.exists():
            fields = json.loads(path.read_bytes())
            if fields.pop("version") > _VERSION:
                raise ValueError(f"{path} is from a newer temporal-id. Update this one.")
            if all((self.directory / file).exists() for file in fields["files"]):
                return Result(**fields)
        return self._unfinished.get(job.key, Result())

    def delete_result(self, job: Job) -> None:
        for name in self.load_result(job).files:
            (self.directory / name).unlink()
        (self._record_directory / f"{job.key}.json").unlink(missing_ok=True)

    def check_file_versions(self, job: Job, server: str, versions: Mapping[str, str]) -> None:
        """Mark a result from `server` as not run if that server's files have changed since."""
        result = self.load_result(job)
        recorded: Mapping[str, Mapping[str, str] | None]
        recorded = result.server_versions or {result.server: result.file_versions}
        if server not in recorded:
            return
        if recorded[server] is None:
            self.save_result(job, replace(result, file_versions=versions))
        elif recorded[server] != versions:
            self._unfinished[job.key] = Result()

    def rank_results(self, jobs: Sequence[Job]) -> list[tuple[Job, Result]]:
        """Return the worst first: unfinished jobs, then by verdict, then by identity score."""

        def get_rank(pair: tuple[Job, Result]) -> tuple[bool, int, float]:
            result = pair[1]
            identity = -math.inf if result.identity is None else result.identity
            return bool(result.files), _VERDICTS_WORST_FIRST.index(result.verdict), identity

        return sorted(((job, self.load_result(job)) for job in jobs), key=get_rank)

    def write_summary(self, jobs: Sequence[Job]) -> None:
        all_names = dict.fromkeys(name for job in jobs for name in job.row.cells)
        names = [name for name in all_names if normalize_name(name) != "seed"]
        self.create_directories()
        # Excel needs the byte-order mark to read UTF-8.
        with self.summary_path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*_COLUMNS, *map(_escape_cell, names)])
            for job, result in self.rank_results(jobs):
                scores = ["" if x is None else f"{x:.3f}" for x in (result.identity, result.motion)]
                cells = [result.basis, "; ".join(result.files), job.seed, result.server]
                cells += [result.problem, result.verdict, *map(job.row.cells.get, names)]
                writer.writerow([job.row.number, result.status, *scores, *map(_escape_cell, cells)])


def _escape_cell(value: object) -> str:
    """Prefix text that a spreadsheet would evaluate as a formula, or round."""
    text = "" if value is None else str(value)
    return f"'{text}" if re.match(r"\s*[=+\-@]|\d{12,}$|0\d+$", text) else text
