import csv
import json

import pytest

from temporal_id.cli.batch.jobs import Job
from temporal_id.cli.batch.results import Result, ResultStore, format_result, parse_scores
from temporal_id.cli.batch.table import Row
from temporal_id.core.identity.verdict import Verdict


def build_job(name):
    return Job(Row(2, {"name": name}), {}, {}, name, name, 0, [])


@pytest.fixture
def store(tmp_path):
    (tmp_path / "records").mkdir()
    (tmp_path / "video.mp4").touch()
    return ResultStore(tmp_path)


def save_report(store, name, **report):
    scores = parse_scores(json.dumps({"motion": 0.1, "basis": "likeness"} | report))
    store.save_result(build_job(name), Result("server", ["video.mp4"], **scores))


def read_summary(store, names):
    store.write_summary(list(map(build_job, names)))
    with store.summary_path.open(encoding="utf-8-sig", newline="") as file:
        return [(row["name"], row["verdict"], row["identity"]) for row in csv.DictReader(file)]


def test_verdict_ranks_before_identity(store):
    save_report(store, "best", identity=0.9, verdict=Verdict.PRESENT)
    save_report(store, "drifted", identity=0.3, verdict=Verdict.PRESENT)
    save_report(store, "faceless", identity=None, verdict=Verdict.PRESENT)
    save_report(store, "empty", identity=None, verdict=Verdict.ABSENT)
    save_report(store, "impostor", identity=0.95, verdict=Verdict.SOMEONE_ELSE)
    store.save_result(build_job("failed"), Result("server", problem="error"))
    assert read_summary(store, "best drifted faceless empty impostor failed".split()) == [
        ("failed", "", ""),
        ("impostor", "someone else", "0.950"),
        ("empty", "absent", ""),
        ("faceless", "present", ""),
        ("drifted", "present", "0.300"),
        ("best", "present", "0.900"),
    ]
    job = build_job("impostor")
    expected = "Row 2: video.mp4, someone else, identity 0.950, motion 0.100"
    assert format_result(job, store.load_result(job)) == expected


def test_released_records_and_reports_without_a_verdict_are_ranked(store):
    record = {"version": 1, "server": "server", "files": ["video.mp4"], "identity": 0.8}
    record |= {"motion": 0.1, "basis": "likeness", "problem": ""}
    (store.directory / "records" / "old record.json").write_text(json.dumps(record))
    save_report(store, "old server", identity=0.6)
    save_report(store, "new", identity=0.5, verdict=Verdict.PRESENT)
    save_report(store, "impostor", identity=0.9, verdict=Verdict.SOMEONE_ELSE)
    assert read_summary(store, ["new", "old record", "old server", "impostor"]) == [
        ("impostor", "someone else", "0.900"),
        ("old server", "", "0.600"),
        ("old record", "", "0.800"),
        ("new", "present", "0.500"),
    ]
