"""The real frontend, in headless Chromium."""

import json
import os
import shutil
from itertools import combinations, product
from typing import NamedTuple

import pytest
from playwright.sync_api import expect, sync_playwright

from temporal_id.cli.batch.workflow_converter import to_api

WORKFLOW = "async () => JSON.stringify((await app.graphToPrompt()).workflow)"
NODE = "type => app.graph.nodes.find(node => node.type == type)"
# The editor stops loading an image that is slow to load, as on cores busy with sampling.
# Clearing `images` makes it load the node's output again.
GET_IMAGE_WIDTH = """type => {
    const node = app.graph.nodes.find(node => node.type == type)
    if (!node.imgs) node.images = undefined
    app.canvas.draw(true, true)
    return node.imgs?.[0].width
}"""

SAMPLER = "TemporalIDSampler"
HTML = "<img src=x onerror=alert(1)><b>bold</b>"
SET_WIDGETS = """([type, values]) => {
    const { widgets } = app.graph.nodes.find(node => node.type == type)
    for (const name in values) widgets.find(widget => widget.name == name).value = values[name]
}"""
SHOW_NODE = """type => {
    const { pos, size } = app.canvas.graph.nodes.find(node => node.type == type)
    app.canvas.ds.scale = 1
    app.canvas.ds.offset = [400 - pos[0], innerHeight - 150 - pos[1] - size[1]]
    app.canvas.draw(true, true)
    return [...size]
}"""
RECORD_VISIBLE_TEXTS = """element => {
    window.visibleTexts = []
    const record = () => element.checkVisibility() && visibleTexts.push(element.textContent)
    new MutationObserver(record).observe(element, { childList: true })
}"""


@pytest.fixture(scope="module")
def page(server):
    programs = os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"
    chromium = next(filter(None, map(shutil.which, filter(None, programs))), None)
    if chromium is None:
        pytest.skip("No Chromium on the PATH. Install it, or set CHROMIUM to Chrome or Edge.")
    settings = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False}
    server.read("settings", settings | {"LiteGraph.Canvas.MaximumFps": 1})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1800, "height": 1100}, reduced_motion="reduce")
        page.set_default_timeout(180_000)
        expect.set_options(timeout=180_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        yield page
        browser.close()


@pytest.fixture(params=["classic", "nodes2"])
def renderer(page, request):
    set_renderer(page, request.param)
    yield request.param
    set_renderer(page, "classic")


def set_renderer(page, name):
    # `clean` also drops the previews, which a new node with an old id would show.
    page.evaluate("() => { app.canvas.setGraph(app.graph); app.clean(); app.graph.clear() }")
    script = "value => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', value)"
    page.evaluate(script, name == "nodes2")


def get_queued_inputs(page):
    """Return what Run would send, less the editor's previews, which no node reads."""
    graph = page.evaluate("async () => (await app.graphToPrompt()).output")
    return {
        key: {name: value for name, value in node["inputs"].items() if "-preview" not in name}
        for key, node in graph.items()
    }


def run_command(page, name):
    page.evaluate("name => { app.extensionManager.command.execute(name) }", name)


def test_demo_template_runs_and_round_trips(
    page, server, tmp_path, read_video, compute_color_error
):
    run_command(page, "Comfy.BrowseTemplates")
    page.get_by_text(server.pack, exact=True).click()
    thumbnail = page.get_by_role("img", name="demo", exact=True)
    page.wait_for_function("image => image.naturalWidth > 0", arg=thumbnail.element_handle())
    page.screenshot(path=tmp_path / "templates.png")
    thumbnail.click()
    page.wait_for_function(NODE, arg="TemporalIDSampler")

    page.get_by_test_id("queue-button").click()
    page.wait_for_function(f"type => ({NODE})(type).progress > 0", arg="TemporalIDSampler")
    page.screenshot(path=tmp_path / "progress.png")
    server.wait_until(lambda: not server.get("prompt")["exec_info"]["queue_remaining"])
    page.wait_for_function("document.querySelector('video')?.duration == 6")
    for kind in ("Encode", "BankImages", "Report"):
        page.wait_for_function(GET_IMAGE_WIDTH, arg=f"TemporalID{kind}", polling=2000)
    page.screenshot(path=tmp_path / "finished.png")
    frames, codec = read_video(*server.base.glob("output/video/temporal-id-demo*"))
    assert (frames.shape, codec) == ((96, 80, 128, 3), "h264")
    assert compute_color_error(frames[64:], 0) < 0.2

    before = get_queued_inputs(page)
    run_command(page, "Comfy.ExportWorkflow")
    with page.expect_download() as download:
        page.get_by_role("button", name="Confirm").click()
    download.value.save_as(tmp_path / "saved.json")
    run_command(page, "Comfy.NewBlankWorkflow")
    page.wait_for_function("app.graph.nodes.length == 0")
    page.locator("#comfy-file-input").set_input_files(tmp_path / "saved.json")
    page.wait_for_function(NODE, arg="TemporalIDSampler")
    assert get_queued_inputs(page) == before


def set_widgets(page, node_type, **values):
    page.evaluate(SET_WIDGETS, [node_type, values])


def get_sampler_inputs(page):
    (inputs,) = (x for x in get_queued_inputs(page).values() if "redo" in x)
    return inputs


def show_node(page, node_type):
    """Pan the open graph to the node, and return the node's size."""
    return page.evaluate(SHOW_NODE, node_type)


def run_workflow(page, server):
    """Click Run, and return the job's entry in the history."""
    with page.expect_response(lambda x: x.url.endswith("/prompt") and x.request.post_data) as reply:
        page.get_by_test_id("queue-button").click()
    return server.wait(reply.value.json()["prompt_id"])


def dispatch_event(page, name, detail):
    """Give the editor a websocket event, as if from the server."""
    page.evaluate(
        "([name, detail]) => { app.api.dispatchCustomEvent(name, detail) }", [name, detail]
    )


def get_plan(entry):
    assert entry["status"]["status_str"] == "success", entry["status"]["messages"][-1]
    (plan,) = (output["plan"][0] for output in entry["outputs"].values() if "plan" in output)
    return plan


def wait_for_image(page, locator):
    page.wait_for_function("image => image.naturalWidth > 0", arg=locator.element_handle())


def test_storyboard_shows_demo_and_clicks_redo_and_pin(page, renderer, server, project, tmp_path):
    demo = json.loads((project / "workflows" / "demo.json").read_bytes())
    page.evaluate("workflow => app.loadGraphData(workflow)", demo)
    shots = f"0s: {HTML} meadow\n0.75s: cut to a beach\n1.5s: cut to snow"
    set_widgets(page, "TemporalIDPromptSchedule", shots=shots)
    set_widgets(page, "EmptyHunyuanLatentVideo", length=13)
    # The seed differs by renderer, so that nothing is reused in the first run.
    seed = len(renderer)
    set_widgets(page, SAMPLER, seed=seed, steps=2, seconds=2.25, takes="2=2", redo="2s=4")
    size, board = show_node(page, SAMPLER), page.locator(".temporal-id-storyboard")
    status = board.locator(".status")
    status.evaluate(RECORD_VISIBLE_TEXTS)

    first = get_plan(run_workflow(page, server))
    expect(status).to_have_text("Finished. Windows: 3 sampled, 0 reused.")
    expect(status).to_be_in_viewport(ratio=1)
    assert any(text.startswith("Window 3 of 3 (") for text in page.evaluate("visibleTexts"))
    assert show_node(page, SAMPLER) == size
    assert not [fault for fault in list_layout_faults(page) if "Long Video Sampler" in fault]
    sections = [board.get_by_role("region", name=f"Shot {number}") for number in (1, 2, 3)]
    for section, shot, window in zip(sections, first["shots"], first["windows"], strict=True):
        expect(section).to_contain_text(shot["take"])
        expect(section).to_contain_text(window["identity"][""]["verdict"])
    expect(sections[2]).to_contain_text("0:01.5–0:02.3")
    expect(sections[0].locator(".prompt")).to_contain_text(HTML)
    expect(sections[0].locator("img")).to_have_count(1)
    wait_for_image(page, sections[0].locator("img"))
    player = sections[1].locator("video")
    player.click()
    page.wait_for_function("video => video.currentTime > 0", arg=player.element_handle())
    player.click()
    assert player.evaluate("video => [video.paused, video.videoWidth]") == [True, 128]

    (other_take,) = first["shots"][1]["other_takes"]
    sections[2].get_by_role("button", name="Pin").click()
    board.get_by_label(f"Take {other_take['take']}").get_by_role("button", name="Pin").click()
    assert (
        get_sampler_inputs(page)["pin"] == f"3={first['shots'][2]['take']}, 2={other_take['take']}"
    )
    for variation in (5, 6):
        sections[2].get_by_role("button", name="Redo").click()
        inputs = get_sampler_inputs(page)
        assert inputs["redo"] == f"2s=4, shot 3={variation}"
        assert inputs["pin"] == f"2={other_take['take']}"
    page.screenshot(path=tmp_path / "clicked.png")

    show_node(page, "TemporalIDReport")
    if renderer == "classic":
        page.wait_for_function(GET_IMAGE_WIDTH, arg="TemporalIDReport", polling=2000)
    else:
        wait_for_image(page, page.locator("[data-node-type=TemporalIDReport] img").first)
    page.screenshot(path=tmp_path / "report.png")

    page.evaluate(f"({NODE})('TemporalIDReport').mode = 2")
    set_widgets(page, SAMPLER, takes="")
    show_node(page, SAMPLER)
    second = get_plan(run_workflow(page, server))
    assert [x["status"] for x in second["windows"]] == ["reused", "pinned", "sampled"]
    assert [x["variation"] for x in second["shots"]] == [0, 0, 6]
    takes = [shot["take"] for shot in second["shots"]]
    assert takes[:2] == [first["shots"][0]["take"], other_take["take"]]
    assert takes[2] != first["shots"][2]["take"]
    expect(status).to_have_text("Finished. Windows: 1 sampled, 2 reused.")
    expect(board.locator(".reused, .pinned")).to_have_text(["reused", "pinned"])
    page.screenshot(path=tmp_path / "second.png")
    sections[1].get_by_role("button", name="Unpin").click()
    assert get_sampler_inputs(page)["pin"] == ""


def test_cached_encode_identity_shows_its_preview(page, server, demo_graph):
    graph = {key: demo_graph()[key] for key in ("demo", "encoder", "identity")}
    page.evaluate("graph => { app.clean(); return app.loadApiJson(graph, 'cached') }", graph)
    server.run(page.evaluate("async () => (await app.graphToPrompt()).output"))
    show_node(page, "TemporalIDEncode")
    messages = dict(run_workflow(page, server)["status"]["messages"])
    assert len(messages["execution_cached"]["nodes"]) == len(graph)
    page.wait_for_function(GET_IMAGE_WIDTH, arg="TemporalIDEncode", polling=500, timeout=30_000)


# Moves the sampler into a subgraph, promotes its `redo` to the subgraph's node, and opens it.
OPEN_SAMPLER_IN_SUBGRAPH = """type => {
    const find = graph => graph.nodes.find(node => node.type == type)
    const { subgraph, node } = app.graph.convertToSubgraph(new Set([find(app.graph)]))
    const sampler = find(subgraph)
    sampler.setSize([440, 1200])
    const input = sampler.inputs.find(input => input.name == "redo")
    subgraph.addInput("redo", "STRING").connect(input, sampler)
    app.canvas.openSubgraph(subgraph, node)
}"""


def test_cancelled_run_in_subgraph_keeps_storyboard_and_plan(page, server, demo_graph, tmp_path):
    graph = demo_graph(model=["failing", 0], seed=11, steps=1, seconds=3.0)
    graph["failing"] = {
        "class_type": "StubFailOnce",
        "inputs": {"model": ["demo", 0], "error": "cancel", "call_index": 1},
    }
    del graph["sampler"]["inputs"]["bank"], graph["bank"], graph["identity"], graph["encoder"]
    page.evaluate("graph => app.loadApiJson(graph, 'cancelled')", graph)
    page.evaluate(OPEN_SAMPLER_IN_SUBGRAPH, SAMPLER)
    show_node(page, SAMPLER)

    entry = run_workflow(page, server)
    ((node_id, plan),) = entry["prompt"][3]["temporal_id_plans"].items()
    assert ":" in node_id
    assert [x["status"] for x in plan["windows"]] == ["sampled", "pending", "pending"]
    board = page.locator(".temporal-id-storyboard")
    expect(board.locator(".status")).to_have_text("Cancelled after 1 of 3 windows.")

    ids = {"node_id": node_id, "prompt_id": entry["prompt"][1]}
    ids["workflow_id"] = page.evaluate("app.graph.id")
    run_command(page, "Comfy.NewBlankWorkflow")
    expect(board).to_have_count(0)
    window = plan["windows"][1] | {"status": "reused"}
    dispatch_event(page, "temporal_id.window", ids | {"window": window, "shot": plan["shots"][0]})
    run_command(page, "Workspace.PreviousOpenedWorkflow")
    page.wait_for_function("type => app.canvas.graph.nodes.some(x => x.type == type)", arg=SAMPLER)
    show_node(page, SAMPLER)
    expect(board.locator(".status")).to_have_text("Cancelled after 1 of 3 windows.")
    expect(board.get_by_label("Window 2", exact=True)).to_contain_text("reused")
    wait_for_image(page, board.locator("img"))
    expect(board.get_by_role("button", name="Pin")).to_be_disabled()
    board.get_by_role("button", name="Redo window 1").click()
    assert get_sampler_inputs(page)["redo"] == "window 1=1"
    page.screenshot(path=tmp_path / "cancelled.png")


def test_storyboard_of_700_windows_scrolls_and_updates_one_card(page, renderer, tmp_path):
    node_type = "TemporalIDSamplerCustom"
    node_id = page.evaluate("type => `${app.graph.add(LiteGraph.createNode(type)).id}`", node_type)
    ids = {"node_id": node_id, "prompt_id": "1", "workflow_id": page.evaluate("app.graph.id")}
    size, board = show_node(page, node_type), page.locator(".temporal-id-storyboard")
    frames = {"start_seconds": 0, "end_seconds": 5, "variation": 0, "take": None}
    shots = [
        frames | {"shot": number, "prompt": "", "characters": [HTML], "other_takes": []}
        for number in range(1, 101)
    ]
    windows = [
        frames | {"window": index + 1, "shot": index // 7 + 1, "status": "pending", "identity": {}}
        for index in range(700)
    ]
    plan = {"width": 832, "height": 480, "shots": shots, "windows": windows}
    dispatch_event(page, "temporal_id.plan", ids | {"plan": plan})
    expect(board.locator("figure")).to_have_count(700)
    first_card = board.locator("figure").first.element_handle()

    page.mouse.move(0, 0)
    identity = {HTML: {"verdict": "someone else", "score": 0.1, "presence": 1}}
    window = windows[-1] | {"status": "sampled", "identity": identity}
    dispatch_event(page, "temporal_id.window", ids | {"window": window, "shot": shots[-1]})
    verdict = board.locator(".verdict")
    expect(verdict).to_have_text(f"{HTML}: someone else 0.10")
    expect(verdict).to_be_in_viewport()
    assert first_card.evaluate("card => card.isConnected")
    page.screenshot(path=tmp_path / "long.png")

    verdict.click()
    page.mouse.wheel(0, -1000)
    expect(verdict).not_to_be_in_viewport()
    assert page.evaluate("app.canvas.ds.scale") == 1
    assert show_node(page, node_type) == size


def assert_conversion_matches_editor(page, workflow, object_info):
    graph = to_api(workflow, object_info)
    inputs = {
        key: node["inputs"] for key, node in graph.items() if node["class_type"] in object_info
    }
    assert inputs == get_queued_inputs(page)


# Each node's box as it is drawn, title included, and each group's. Nodes 2.0 lays out in the DOM.
GET_BOXES = """async () => {
    app.canvas.draw(true, true)
    await new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))
    const nodes = app.graph.nodes.map(node => {
        const element = document.querySelector(`.lg-node[data-node-id="${node.id}"]`)
        const titleHeight = LiteGraph.NODE_TITLE_HEIGHT
        const size = LiteGraph.vueNodesMode
            ? [element.offsetWidth, element.offsetHeight]
            : [node.size[0], node.size[1] + titleHeight]
        return [`#${node.id} ${node.title}`, node.pos[0], node.pos[1] - titleHeight, ...size]
    })
    return [nodes, app.graph.groups.map(group => [group.title, ...group.pos, ...group.size])]
}"""


# Each further tab slows the editor. A reused one restores its previews by node id, unless cleared.
LOAD_IN_ONE_TAB = """async workflow => {
    app.clean()
    await app.loadGraphData(workflow, true, true, "shipped")
}"""


class Box(NamedTuple):
    title: str
    left: float
    top: float
    width: float
    height: float

    def __str__(self):
        return f"{self.title} ({self.width:g}x{self.height:g} at {self.left:g}, {self.top:g})"

    def compute_shared_area(self, other):
        width = min(x.left + x.width for x in (self, other)) - max(self.left, other.left)
        height = min(x.top + x.height for x in (self, other)) - max(self.top, other.top)
        return max(width, 0) * max(height, 0)


def list_layout_faults(page):
    nodes, groups = ([Box(*box) for box in boxes] for boxes in page.evaluate(GET_BOXES))
    faults = [f"{a} overlaps {b}" for a, b in combinations(nodes, 2) if a.compute_shared_area(b)]
    for node, group in product(nodes, groups):
        if 0 < node.compute_shared_area(group) < node.width * node.height - 1:
            faults.append(f"{node} leaves the group {group}")
    return faults


def test_shipped_workflows_have_no_overlap_and_convert_as_in_editor(
    page, renderer, project, object_info
):
    faults = []
    for path in sorted((project / "workflows").glob("*.json")):
        workflow = json.loads(path.read_bytes())
        page.evaluate(LOAD_IN_ONE_TAB, workflow)
        faults += [f"{path.name}: {fault}" for fault in list_layout_faults(page)]
        assert_conversion_matches_editor(page, workflow, object_info)
    assert not faults, "\n".join(["Sizes include the 30 px title.", *faults])


REWIRE = """() => {
    const find = type => app.graph.nodes.find(node => node.type == type)
    const add = type => app.graph.add(LiteGraph.createNode(type))
    const socket = (node, name) => node.inputs.findIndex(input => input.name == name)
    const sampler = find("TemporalIDSampler")

    const [bypassed, reroute] = [add("ModelSamplingSD3"), add("Reroute")]
    find("TemporalIDDemoModel").connect(0, reroute, 0)
    reroute.connect(0, bypassed, 0)
    bypassed.connect(0, sampler, socket(sampler, "model"))
    bypassed.mode = 4

    const muted = add("TemporalIDMemorySettings")
    muted.connect(0, sampler, socket(sampler, "settings"))
    muted.mode = 2

    const steps = add("PrimitiveNode")
    steps.connect(0, sampler, socket(sampler, "steps"))
    steps.widgets[0].value = 7
    find("CLIPTextEncode").widgets[0].value = "walks /* slowly */ at night // for now"

    const inside = ["CLIPTextEncode", "EmptyHunyuanLatentVideo", "TemporalIDMemoryBank"].map(find)
    const { node } = app.graph.convertToSubgraph(new Set(inside))
    app.graph.convertToSubgraph(new Set([node, find("TemporalIDEncode")]))
}"""


def test_converter_follows_reroutes_primitives_bypasses_and_subgraphs(page, project, object_info):
    demo = json.loads((project / "workflows" / "demo.json").read_bytes())
    page.evaluate("workflow => app.loadGraphData(workflow)", demo)
    page.evaluate(REWIRE)
    workflow = json.loads(page.evaluate(WORKFLOW))
    assert len(workflow["definitions"]["subgraphs"]) == 2
    assert_conversion_matches_editor(page, workflow, object_info)
