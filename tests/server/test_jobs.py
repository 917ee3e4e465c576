"""From a workflow and a table to jobs, against a real server's list of nodes."""

import copy
import json
import random

import pytest
from PIL import Image

from temporal_id.cli.batch.jobs import read_jobs
from temporal_id.cli.batch.workflow import Workflow


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("jobs")
    for name, color in (("a", "red"), ("b", "blue")):
        (directory / name).mkdir()
        Image.new("RGB", (8, 8), color).save(directory / name / "photo.png")
    (directory / "broken.png").write_bytes((directory / "a" / "photo.png").read_bytes()[:50])
    return directory


@pytest.fixture(scope="module")
def load_jobs(object_info, directory):
    def read(workflow, table):
        (directory / "workflow.json").write_text(json.dumps(workflow), encoding="utf-8")
        (directory / "jobs.csv").write_text(table, encoding="utf-8")
        workflow = Workflow(directory / "workflow.json", object_info)
        return read_jobs(directory / "jobs.csv", workflow, {"the server": object_info})

    return read


def test_row_sets_inputs_and_blank_cell_keeps_default(load_jobs, photo_graph):
    table = "Picture,Prompt,Seed,Length (s),window.length,Sampler Name,# owner\n"
    table += "a\\photo.png,waves,7,1:00,17,HEUN,me\nb/photo.png\n"
    first, second = load_jobs(photo_graph, table)
    changed = {"seed": 7, "seconds": 60.0, "sampler_name": "heun"}
    assert first.graph["sampler"]["inputs"] == photo_graph["sampler"]["inputs"] | changed
    assert first.graph["prompt"]["inputs"]["text"] == "waves"
    assert first.graph["window"]["inputs"]["length"] == 17
    assert second.graph["sampler"]["inputs"] == photo_graph["sampler"]["inputs"]
    assert first.graph["photo"]["inputs"] != second.graph["photo"]["inputs"]


def test_all_invalid_rows_are_reported_together(load_jobs, photo_graph):
    table = "picture,steps\na/photo.png,2\nnone.png,2\nbroken.png,0\n"
    with pytest.raises(ValueError, match="Nothing was queued") as error:
        load_jobs(photo_graph, table)
    assert [line.split(",")[0].strip() for line in str(error.value).splitlines()[1:]] == [
        'Row 3: picture is "none.png"',
        'Row 4: picture is "broken.png"',
        'Row 4: steps is "0"',
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("seed,stepz\n1,2", '"stepz" is no input of the workflow. Did you mean steps?'),
        ("seed,length,seconds\n1,2,3", '"length" and "seconds" both set'),
        ("seed,negative\n1,blur", '"negative" is no input'),
        ("seed\n", "no rows"),
        ("seed\n1", "the server lacks hero.png, the image of LoadImage"),
    ],
)
def test_invalid_table_is_refused(load_jobs, photo_graph, table, message):
    with pytest.raises(ValueError, match=message):
        load_jobs(photo_graph, table)


def test_ambiguous_input_needs_node_title(load_jobs, demo_graph):
    graph = demo_graph()
    graph["again"] = graph["save"] | {"_meta": {"title": "Second copy"}}
    with pytest.raises(ValueError, match=r'"SaveVideo.format" or "Second copy.format"'):
        load_jobs(graph, "format\nmp4")
    (job,) = load_jobs(graph, "second copy.format\nmp4")
    assert [job.graph[key]["inputs"]["format"] for key in ("save", "again")] == ["auto", "mp4"]


def test_repeated_rows_get_distinct_stable_seeds(load_jobs, demo_graph):
    table = "prompt,seed\n" + "waves,\n" * 4 + "waves,random\n" * 2 + "bows,-1\n" + "bows,5\n" * 2
    jobs = load_jobs(demo_graph(seed=3), table)
    seeds = [job.graph["sampler"]["inputs"]["seed"] for job in jobs]
    assert (seeds[0], seeds[-2:], len(set(seeds))) == (3, [5, 5], 8)
    assert seeds == [job.seed for job in jobs]
    moved = load_jobs(demo_graph(seed=3), table.replace("seed\n", "seed\nnew,\n"))
    assert [job.key for job in moved[1:]] == [job.key for job in jobs]


def test_each_row_samples_prompt_alternatives(load_jobs, demo_graph):
    jobs = load_jobs(demo_graph(), "prompt\n" + "{walks|{hides|turns}} {sic}\n" * 20)
    drawn = {job.graph["prompt"]["inputs"]["text"] for job in jobs}
    assert drawn == {"walks {sic}", "hides {sic}", "turns {sic}"}


def test_samplers_keep_distinct_seeds(load_jobs, demo_graph):
    graph = demo_graph(seed=1)
    graph["second"] = demo_graph(seed=2)["sampler"]
    graph["again"] = copy.deepcopy(graph["save"])
    graph["again"]["inputs"]["video"] = ["second", 0]
    jobs = load_jobs(graph, "seed\n1\n100")
    seeds = [job.graph[key]["inputs"]["seed"] for job in jobs for key in ("sampler", "second")]
    assert (seeds[:3], len(set(seeds))) == ([1, 2, 100], 4)


def test_set_and_get_nodes_resolve_to_links(load_jobs, project):
    workflow = json.loads((project / "workflows" / "demo.json").read_bytes())
    (direct,) = load_jobs(workflow, "seed\n1")
    link = next(link for link in workflow["links"] if link[5] == "MODEL")
    workflow["links"].append([900, *link[1:3], 901, 0, "MODEL"])
    link[1:3] = 902, 0
    workflow["nodes"] += [
        {"id": 901, "type": "SetNode", "widgets_values": ["m"], "inputs": [{"link": 900}]},
        {"id": 902, "type": "GetNode", "widgets_values": ["m"]},
    ]
    assert load_jobs(workflow, "seed\n1")[0].key == direct.key


def list_slots(value):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield value, key
        if isinstance(child, dict | list):
            yield from list_slots(child)


INVALID_VALUES = [
    None,
    True,
    -1,
    1.5,
    1e999,
    "",
    "x",
    [],
    {},
    [[]],
    ["sampler", 0],
    ["none", 0],
    {"a": 1},
]


def test_corrupt_workflow_is_read_correctly_or_refused(load_jobs, project, demo_graph):
    rng, accepted_count, trial_count = random.Random(0), 0, 200
    saved = (project / "tests" / "released" / "workflows" / "demo.json").read_bytes()
    for _ in range(trial_count):
        root = [rng.choice([json.loads(saved), demo_graph()])]
        for _ in range(rng.randint(1, 3)):
            container, key = rng.choice(list(list_slots(root)))
            container[key] = copy.deepcopy(rng.choice(INVALID_VALUES))
        try:
            (job,) = load_jobs(root[0], "prompt,seed,length\nwaves,1,2")
        except ValueError:
            continue
        values = [value for node in job.graph.values() for value in node["inputs"].items()]
        assert job.seed == 1
        assert ("text", "waves") in values
        accepted_count += 1
    # Most slots of a saved workflow are layout, which no job reads.
    assert 0.3 * trial_count < accepted_count < 0.9 * trial_count
