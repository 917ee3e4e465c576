"""Which rows become jobs, and which inputs their columns set, with a real server's /object_info."""

import json

import pytest
from PIL import Image

from temporal_id.cli.batch.jobs import read_jobs
from temporal_id.cli.batch.workflow import Workflow
from temporal_id.cli.batch.workflow_converter import to_api, to_editor

TWO_JOBS = "name,prompt,seed,length\na,walks,1,5\nb,turns,2,10\n"


@pytest.fixture
def load_jobs(object_info, demo_graph, tmp_path):
    def load_table(table, workflow=None):
        workflow_path, table_path = tmp_path / "workflow.json", tmp_path / "jobs.csv"
        workflow_path.write_text(json.dumps(workflow or demo_graph()), encoding="utf-8")
        table_path.write_text(table, encoding="utf-8")
        return read_jobs(table_path, Workflow(workflow_path, object_info), {"server": object_info})

    return load_table


def get_seconds(jobs):
    return [job.graph["sampler"]["inputs"]["seconds"] for job in jobs]


@pytest.mark.parametrize(
    "footer",
    [
        "Total,,,15",
        ",,,15",
        "\n合計,,,0:15",
        "Summe,,3,15 s",
        'Total,,,15\nMoyenne,,,"7,5"',
    ],
)
def test_totals_are_skipped_with_a_notice(load_jobs, capsys, footer):
    assert get_seconds(load_jobs(TWO_JOBS + footer)) == [5, 10]
    assert f"Row {4 + footer.count(chr(10))} is skipped" in capsys.readouterr().err


def test_total_below_a_picture_column_is_skipped(load_jobs, photo_graph, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    table = "picture,prompt,length\na.png,walks,5\na.png,turns,5\nTotal,,10"
    assert get_seconds(load_jobs(table, photo_graph)) == [5, 5]


@pytest.mark.parametrize(
    ("table", "row_number"),
    [
        (TWO_JOBS + "\nExported on 2027-01-08", 5),
        (TWO_JOBS + "\nExported by Ann, version two", 5),
        (TWO_JOBS + "take 3,,,", 4),
        (TWO_JOBS + "Longest,,,10", 4),
        (TWO_JOBS + "Outdated total,,,25", 4),
        (TWO_JOBS + "Count,2,,", 4),
        ("name,prompt,length\na,walks,5\nTotal,,5", 3),
        ("prompt,length\nwalks,5\nturns,10\nGesamt,15", 4),
        ("prompt,seed,length\nwalks,1,5\nturns,2,10\nAverage,,7.5", 4),
        ("prompt,seed\nwalks,11\nturns,42\nTotal,53", 4),
        ("prompt,seed\nwalks,1\nturns,2\n,\nConfidential,", 5),
        ("name,comment\na,walks in the snow", 2),
    ],
)
def test_ambiguous_row_is_rejected_by_number(load_jobs, table, row_number):
    with pytest.raises(ValueError, match=f"Row {row_number} may be a footer"):
        load_jobs(table)


def test_consecutive_seeds_from_zero_are_not_a_sum(load_jobs):
    table = "prompt,seed\n" + "".join(f"walks,{seed}\n" for seed in range(4))
    assert [job.row.number for job in load_jobs(table)] == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("table", "expected_seconds"),
    [
        (TWO_JOBS + "Total,waves,3,15", [5, 10, 15]),
        (TWO_JOBS + "c,,7,15", [5, 10, 15]),
        (TWO_JOBS + "c,waves,,", [5, 10, 2]),
        (TWO_JOBS + "\nc,waves,,8", [5, 10, 8]),
        ("name,prompt,length\na,walks,5\nb,,10", [5, 10]),
        ("prompt,seed\nwalks,1\nturns,2\nwaves,3", [2, 2, 2]),
        ("prompt,length\nwalks,5\nturns,5\nwaves,5", [5, 5, 5]),
        ("name,steps,cfg\na,4,1\nb,8,3\nc,12,", [2, 2, 2]),
        ("prompt\nwalks\n\nTotal", [2, 2]),
        ("name\nfirst take\nsecond take", [2, 2]),
        ("id,prompt,notes\n1,walks,\n2,,\n3,,later", [2]),
        ("prompt,description\nwalks,the opening", [2]),
        ("prompt,Length (min)\nwalks,2\nturns,45 s\nwaves,1:30", [120, 45, 90]),
        ("Duration [Minutes]\n0.5", [30]),
        ("length (in sec.)\n3", [3]),
    ],
)
def test_jobs_and_their_lengths(load_jobs, table, expected_seconds):
    assert get_seconds(load_jobs(table)) == expected_seconds


@pytest.mark.parametrize(
    "column", ["Length (frames)", "length [ms]", "strength (%)", "Prompt (negative)", "description"]
)
def test_column_is_never_ignored_or_misread(load_jobs, column):
    with pytest.raises(ValueError, match=r"has the unit|is no input") as error:
        load_jobs(f"name,{column}\na,1")
    assert f'The column "{column}"' in str(error.value)


def create_node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def test_length_behind_a_primitive_keeps_its_unit(load_jobs, demo_graph):
    graph = demo_graph(seconds=["duration", 0])
    graph["duration"] = create_node("PrimitiveFloat", value=5)
    (job,) = load_jobs("length (min)\n2", graph)
    assert job.graph["duration"]["inputs"] == {"value": 120}


@pytest.fixture
def enhancer_graph(demo_graph):
    """LTX's shape: a switch selects the prompt or its enhanced version, behind a preview."""
    graph = demo_graph(positive=["rate", 0], negative=["rate", 1]) | {
        "text": create_node("PrimitiveStringMultiline", value="old"),
        "enabled": create_node("PrimitiveBoolean", value=True),
        "enhancer": create_node("TextGenerateLTX2Prompt", clip=["demo", 1], prompt=["text", 0]),
        "switch": create_node(
            "ComfySwitchNode", switch=["enabled", 0], on_false=["text", 0], on_true=["enhancer", 0]
        ),
        "preview": create_node("PreviewAny", source=["switch", 0]),
        "zero": create_node("ConditioningZeroOut", conditioning=["prompt", 0]),
        "rate": create_node("LTXVConditioning", positive=["prompt", 0], negative=["zero", 0]),
    }
    graph["prompt"]["inputs"]["text"] = ["preview", 0]
    return graph


def get_changes(job, graph):
    return {
        (node_id, name): value
        for node_id, node in job.graph.items()
        for name, value in node["inputs"].items()
        if graph[node_id]["inputs"].get(name) != value
    }


def test_prompt_is_set_before_a_switch_and_an_enhancer(load_jobs, enhancer_graph):
    (job,) = load_jobs("prompt\n{waves|waves}", enhancer_graph)
    assert get_changes(job, enhancer_graph) == {("text", "value"): "waves"}
    with pytest.raises(ValueError, match='"negative" is no input'):
        load_jobs("negative\nblur", enhancer_graph)


def test_prompt_is_set_in_both_branches_of_a_switch(load_jobs, enhancer_graph, object_info):
    enhancer_graph["enhancer"]["inputs"]["prompt"] = "old"
    enhancer_graph["switch"]["inputs"]["on_false"] = "old"
    (job,) = load_jobs("prompt\nwaves", enhancer_graph)
    expected = {("enhancer", "prompt"): "waves", ("switch", "on_false"): "waves"}
    assert get_changes(job, enhancer_graph) == expected
    # The switch has no widget, so the editor needs a primitive to hold the text.
    graph = to_api(to_editor(job.graph, object_info), object_info)
    (switch,) = (node for node in graph.values() if node["class_type"] == "ComfySwitchNode")
    assert graph[switch["inputs"]["on_false"][0]]["inputs"] == {"value": "waves"}


def test_concatenated_prompt_needs_a_specific_column(load_jobs, enhancer_graph):
    enhancer_graph["preview"] = create_node(
        "StringConcatenate", string_a="4K", string_b=["text", 0]
    )
    with pytest.raises(ValueError, match=r'"StringConcatenate.string_a" or "Primitive\w+.value"'):
        load_jobs("prompt\nwaves", enhancer_graph)


def test_prompt_is_set_in_every_stage_of_a_subgraph(load_jobs, object_info):
    """H3's shape: one subgraph input feeds the text of both stages."""
    graph = {
        "1": create_node("MiniMaxH3ImageToVideo"),
        "2": create_node("BasicGuider", conditioning=["1", 0]),
        "3": create_node("SamplerCustomAdvanced", guider=["2", 0], latent_image=["1", 1]),
        "4": create_node("MiniMaxH3ImageToVideo"),
        "5": create_node("BasicGuider", conditioning=["4", 0]),
        "6": create_node("SamplerCustomAdvanced", guider=["5", 0], latent_image=["3", 0]),
        "7": create_node("SaveLatent", samples=["6", 0]),
    }
    titled = {key: node | {"_meta": {"title": key}} for key, node in graph.items()}
    subgraph = to_editor(titled, object_info)
    subgraph |= {"id": "stages", "inputs": [{"name": "prompt", "linkIds": [101, 104]}]}
    for node in subgraph["nodes"][0], subgraph["nodes"][3]:
        link_id = 100 + node["id"]
        node["inputs"].append({"name": "prompt", "widget": {"name": "prompt"}, "link": link_id})
        subgraph["links"].append([link_id, -10, 0, node["id"], 0, "STRING"])
    instance = {"id": 9, "type": "stages", "widgets_values": ["old"]}
    workflow = {"nodes": [instance], "definitions": {"subgraphs": [subgraph]}}

    rows = [f"<Picture 1> {{waves|bows}},{index}" for index in range(1, 13)]
    jobs = load_jobs("\n".join(["prompt,filename_prefix", *rows]), workflow)

    prompts = {tuple(job.graph[key]["inputs"]["prompt"] for key in ("9:1", "9:4")) for job in jobs}
    assert prompts == {("<Picture 1> waves",) * 2, ("<Picture 1> bows",) * 2}


def test_prompt_and_negative_are_set_for_both_experts(load_jobs):
    """Wan 2.2's shape: two samplers share one image-to-video node."""
    conditioning = {"positive": ["video", 0], "negative": ["video", 1]}
    graph = {
        "positive": create_node("CLIPTextEncode", text=""),
        "negative": create_node("CLIPTextEncode", text=""),
        "video": create_node("WanImageToVideo", positive=["positive", 0], negative=["negative", 0]),
        "high": create_node("KSamplerAdvanced", **conditioning, latent_image=["video", 2]),
        "low": create_node("KSamplerAdvanced", **conditioning, latent_image=["high", 0]),
        "save": create_node("SaveLatent", samples=["low", 0]),
    }
    (job,) = load_jobs("prompt,negative\nwaves,blur", graph)
    assert get_changes(job, graph) == {("positive", "text"): "waves", ("negative", "text"): "blur"}


def test_editor_format_round_trips(load_jobs, object_info, project):
    workflow = json.loads((project / "workflows" / "demo.json").read_bytes())
    (job,) = load_jobs("prompt,seed,length\n0s: waves,7,3", workflow)
    assert to_api(to_editor(job.graph, object_info), object_info) == job.graph
