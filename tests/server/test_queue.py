"""`temporal-id queue` on real servers."""

import csv
import hashlib
import json
import os
import subprocess
import sys
import uuid

import av
import pytest
import torch
from media_files import SAMPLE_RATE, audio_stream, write_media
from PIL import ExifTags, Image
from safetensors.torch import save_file

from temporal_id.cli.batch.object_info import get_ancestors
from temporal_id.cli.batch.workflow_converter import to_editor
from temporal_id.cli.main import main
from temporal_id.demo.world.references import render_reference_image


@pytest.fixture
def write_batch(tmp_path, photo_graph, server):
    """Return a function that writes a table and a workflow, and returns the command's arguments."""
    for index in range(2):
        pixels = (render_reference_image(index) * 255).byte().numpy()
        Image.fromarray(pixels).save(tmp_path / f"hero {index}.png")

    def write_files(table, workflow=photo_graph):
        (tmp_path / "workflow.json").write_text(json.dumps(workflow), encoding="utf-8")
        (tmp_path / "jobs.csv").write_text(table, encoding="utf-8")
        files = (str(tmp_path / name) for name in ("workflow.json", "jobs.csv"))
        return ["queue", *files, "--server", server.url]

    return write_files


@pytest.fixture
def read_summary(tmp_path):
    def read_rows():
        path = tmp_path / "jobs-results" / "summary.csv"
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return read_rows


def start_command(arguments):
    command = [sys.executable, "-c", "from temporal_id.cli.main import main; main()", *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def get_running_graphs(server):
    return [item[2] for item in server.get("queue")["queue_running"]]


def is_sampling(server):
    return any("score" not in graph for graph in get_running_graphs(server))


def count_prompts(server):
    return server.log.count("got prompt")


def test_rows_become_scored_videos_and_are_not_regenerated(
    write_batch, read_summary, server, tmp_path, read_video, compute_color_error
):
    table = "name,picture,prompt,strength,steps,length\n"
    table += "=1+1,hero 1.png,plays in the meadow,1,8,2\n"
    table += "../../lost,hero 1.png,@plays in the meadow,0,8,3\n"
    main(write_batch(table))
    weak, strong = read_summary()
    assert float(weak["identity"]) < float(strong["identity"])
    assert float(strong["motion"]) > 0
    assert (strong["name"], weak["prompt"]) == ("'=1+1", "'@plays in the meadow")
    videos = {path.name: read_video(path)[0] for path in tmp_path.glob("jobs-results/*.mp4")}
    assert (len(videos[strong["file"]]), len(videos[weak["file"]])) == (32, 48)
    assert compute_color_error(videos[strong["file"]], 1) < compute_color_error(
        videos[weak["file"]], 1
    )

    server.read("history", {"clear": True})
    initial_count = count_prompts(server)
    main(write_batch(table))
    assert (count_prompts(server), read_summary()) == (initial_count, [weak, strong])

    # Another picture under the same name is another job, and the old videos stay.
    (tmp_path / "hero 0.png").replace(tmp_path / "hero 1.png")
    main(write_batch(table.replace(",8,", ",2,")))
    assert len(list(tmp_path.glob("jobs-results/*.mp4"))) == 4


def test_failed_row_is_listed_first_and_the_others_complete(write_batch, read_summary):
    table = "picture,seed,overlap\nhero 0.png,1,0\nhero 0.png,2,500\n"
    with pytest.raises(SystemExit, match="1 of 2 rows are done"):
        main(write_batch(table))
    failed, done = read_summary()
    assert (failed["row"], failed["status"], done["status"]) == ("3", "failed", "done")
    assert "overlap" in failed["problem"]


def test_server_validation_error_is_reported(write_batch, photo_graph):
    del photo_graph["sampler"]["inputs"]["vae"]
    with pytest.raises(SystemExit, match="Required input is missing: vae"):
        main(write_batch("picture\nhero 0.png", photo_graph))


def test_killed_command_resumes_its_running_row(write_batch, read_summary, server):
    arguments, initial_count = (
        write_batch("picture,seed,steps\nhero 0.png,11,8"),
        count_prompts(server),
    )
    with start_command(arguments) as command:
        server.wait_until(lambda: is_sampling(server))
        command.kill()
    main(arguments)
    # One run made the video, and one scored it.
    assert (read_summary()[0]["status"], count_prompts(server) - initial_count) == ("done", 2)


def test_video_deleted_locally_and_on_the_server_is_regenerated(
    write_batch, read_summary, server, tmp_path
):
    arguments = write_batch("picture,seed,length\nhero 0.png,12,0.5")
    main(arguments)
    for video in (*tmp_path.glob("jobs-results/*.mp4"), *server.base.glob("output/test-*.mp4")):
        video.unlink()
    main(arguments)
    assert (tmp_path / "jobs-results" / read_summary()[0]["file"]).exists()


@pytest.fixture(scope="module")
def start_second_server(start_server):
    """Return a function that returns the second server, and restarts it if a test killed it."""
    second = start_server()
    return lambda: second if second.process.poll() is None else second.start()


def build_node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def add_scenes(graph, shots):
    """Add a schedule, and return the graph. No window is cached, so each run samples its own."""
    inputs = {"clip": ["demo", 1], "character": "", "shots": shots}
    graph["shots"] = build_node("TemporalIDPromptSchedule", **inputs)
    graph["sampler"]["inputs"] |= {"prompts": ["shots", 0], "resume": False, "quality": "lossless"}
    return graph


def read_streams(path):
    """Return the decoded video and audio samples."""
    with av.open(path) as container:
        frames = [(type(frame), frame.to_ndarray().tobytes()) for frame in container.decode()]
    video = [data for kind, data in frames if kind is av.VideoFrame]
    return video, b"".join(data for kind, data in frames if kind is av.AudioFrame)


def test_film_split_over_two_servers_equals_the_film_from_one(
    write_batch, demo_graph, server, start_second_server, object_info, tmp_path
):
    def run_batch(name, *options):
        main([*arguments, *options, "--output", str(directory := tmp_path / name)])
        with (directory / "summary.csv").open(encoding="utf-8-sig") as file:
            (row,) = csv.DictReader(file)
        return row, [directory / name for name in row["file"].split("; ")]

    second_server = start_second_server()
    graph = demo_graph(seconds=1.5, steps=1, footage=["footage", 0])
    shots = "0s: @anna {plays|walks}\n0.3s: @anna turns\n0.7s: cut to @anna\n1.1s: cut to [nobody]"
    add_scenes(graph, shots)
    graph["window"]["inputs"]["length"] = 13
    graph["bank"]["inputs"]["threshold"] = 2
    bank = graph["sampler"]["inputs"].pop("bank")
    graph["anna"] = build_node("TemporalIDCharacter", bank=bank, name="anna", description="")
    graph["sampler"]["inputs"]["cast"] = ["anna", 0]
    # Only the first server has this file.
    noise = {0: torch.rand(1, 2 * SAMPLE_RATE) - 0.5}
    write_media(server.base / "input" / "track.wav", audio_stream(noise, codec="pcm_s16le"))
    graph["track"] = build_node("LoadAudio", audio="track.wav")
    graph["footage"] = build_node("TemporalIDFootage", audio=["track", 0])
    slot = object_info["TemporalIDSampler"]["output_name"].index("shot_videos")
    save_shots = graph["save"]["inputs"] | {"video": ["sampler", slot], "filename_prefix": "shot"}
    graph["save shots"] = build_node("SaveVideo", **save_shots)
    graph["save image"] = build_node("SaveImage", images=["demo", 3], filename_prefix="reference")
    arguments = write_batch("seed\nrandom", graph)

    whole_row, whole = run_batch("whole")
    row, joined = run_batch("joined", "--server", second_server.url, "--parts", "2")

    assert row["server"] == f"{server.url}; {second_server.url}"
    assert (row["seed"], row["problem"]) == (whole_row["seed"], "")
    assert row["verdict"]
    assert [path.suffix for path in joined] == [path.suffix for path in whole]
    assert [path.suffix for path in joined] == [".mp4"] * 5 + [".png"]
    film, *shot_streams = map(read_streams, joined[:5])
    assert (len(film[0]), len(film[1])) == (24, 1.5 * SAMPLE_RATE * 8)
    assert [film, *shot_streams] == list(map(read_streams, whole[:5]))
    plan = json.loads(joined[0].with_suffix(".plan.json").read_bytes())
    lengths = [shot["end_frame"] - shot["start_frame"] for shot in plan["shots"]]
    assert lengths == [len(video) for video, _ in shot_streams]
    assert [part["server"] for part in plan["parts"]] == [server.url, second_server.url]
    with av.open(joined[0]) as container:
        assert "part" not in json.loads(container.metadata["prompt"])["sampler"]["inputs"]
    assert not list(tmp_path.glob("joined/parts/**/*.*"))


def test_batch_fails_over_from_a_killed_server(
    write_batch, read_summary, server, start_second_server
):
    failing_server = start_second_server()
    table = "picture,seed,length\n" + "".join(f"hero 0.png,{20 + n},1\n" for n in range(3))
    arguments = [*write_batch(table), "--server", failing_server.url]
    with start_command(arguments) as command:
        failing_server.wait_until(lambda: is_sampling(failing_server))
        failing_server.kill()
        assert f"on {failing_server.url}: The server stopped responding" in command.stderr.read()
    assert command.returncode == 0
    assert [(row["status"], row["server"]) for row in read_summary()] == [("done", server.url)] * 3
    # The same command still works, with that server down.
    main(arguments)
    with pytest.raises(SystemExit, match="No server responds"):
        main([*arguments[:3], "--server", failing_server.url])


@pytest.fixture
def short_graph(demo_graph):
    """One window with no bank, so that nothing is scored."""
    graph = demo_graph(seconds=0.3, steps=1)
    del graph["sampler"]["inputs"]["bank"]
    graph["window"]["inputs"]["length"] = 5
    return graph


def test_only_the_failed_part_runs_again(write_batch, short_graph, server, object_info, tmp_path):
    graph = add_scenes(short_graph, "0s: plays\n0.15s: cut to the snow")
    graph["window"]["inputs"]["length"] = 13
    graph["fail"] = build_node(
        "StubFailOnce", model=["demo", 0], error="out of memory", call_index=1
    )
    graph["sampler"]["inputs"]["model"] = ["fail", 0]
    graph = {key: node | {"_meta": {"title": key}} for key, node in graph.items()}
    command, workflow, _, *options = write_batch(
        "", to_editor(get_ancestors(graph, ["save"]), object_info)
    )
    # With no table, and with more parts than scenes.
    arguments = [command, workflow, *options, "--parts", "3"]
    with pytest.raises(SystemExit, match=r"0 of 1 rows are done(?s:.*)memory"):
        main(arguments)
    server.read("history", {"clear": True})
    initial_count = count_prompts(server)

    main(arguments)
    main(arguments)

    assert count_prompts(server) - initial_count == 1
    (path,) = tmp_path.glob("workflow-results/workflow-*.mp4")
    assert len(read_streams(path)[0]) == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"save": {"video": ["video", 0]}}, "exactly one Long Video Sampler, but it has none"),
        ({"sampler": {"latent_image": ["first", 1]}}, "it has the nodes first, sampler"),
        ({"sampler": {"part": "1/2"}}, "Row 2 sets the sampler's part input"),
        ({"sampler": {"start_image": ["photo", 0]}}, "No server has .* absent.png"),
    ],
)
def test_film_that_cannot_be_split_is_refused(write_batch, short_graph, server, changes, message):
    short_graph["first"] = build_node("TemporalIDSampler", **short_graph["sampler"]["inputs"])
    short_graph["video"] = build_node("CreateVideo", images=["demo", 3], fps=16)
    short_graph["photo"] = build_node("LoadImage", image="absent.png")
    for node_id, inputs in changes.items():
        short_graph[node_id]["inputs"] |= inputs
    initial_count = count_prompts(server)
    with pytest.raises(SystemExit, match=message):
        main([*write_batch("name\nfilm", short_graph), "--parts", "2"])
    assert count_prompts(server) == initial_count


def test_video_has_the_rows_workflow_and_the_upload_has_no_metadata(
    write_batch, read_summary, short_graph, server, tmp_path
):
    short_graph["photo"] = {"class_type": "LoadImage", "inputs": {"image": "hero.png"}}
    short_graph["preview"] = {"class_type": "PreviewImage", "inputs": {"images": ["photo", 0]}}
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (48.0, 51.0, 30.0)}
    Image.new("RGB", (16, 8)).save(tmp_path / "phone.jpg", exif=exif)
    arguments = write_batch("", short_graph)
    (tmp_path / "jobs.csv").write_text("picture,prompt,seed\nphone.jpg,śpiewa,31", "cp1250")

    main([*arguments, "--encoding", "cp1250"])

    with av.open(tmp_path / "jobs-results" / read_summary()[0]["file"]) as video:
        nodes = json.loads(video.metadata["workflow"])["nodes"]
    values = {node["type"]: node["widgets_values"] for node in nodes}
    assert values["CLIPTextEncode"] == ["śpiewa"]
    assert values["TemporalIDSampler"][:2] == [31, "fixed"]
    with Image.open(server.base / "input" / values["LoadImage"][0]) as upload:
        assert (upload.size, upload.getexif().get_ifd(ExifTags.IFD.GPSInfo)) == ((16, 8), {})


def test_replaced_model_is_reloaded_and_its_row_regenerated(
    write_batch, read_summary, short_graph, server, tmp_path, read_video
):
    def run_with_lora(scale):
        halves = {"up": scale * torch.ones(64, 1), "down": torch.linspace(-1, 1, 256)[None]}
        weights = {f"diffusion_model.head.head.lora_{k}.weight": v for k, v in halves.items()}
        save_file(weights, lora_path)
        main(arguments)
        return tmp_path / "jobs-results" / read_summary()[0]["file"]

    lora_path = server.base / "models" / "loras" / "replaced.safetensors"
    lora_path.parent.mkdir(parents=True, exist_ok=True)
    inputs = {"model": ["demo", 0], "lora_name": lora_path.name, "strength_model": 1}
    short_graph["lora"] = {"class_type": "LoraLoaderModelOnly", "inputs": inputs}
    short_graph["sampler"]["inputs"]["model"] = ["lora", 0]
    arguments = write_batch("seed\n32", short_graph)

    old_video, new_video = run_with_lora(0.0), run_with_lora(1.0)

    assert (read_video(old_video)[0] - read_video(new_video)[0]).abs().mean() > 0.02
    initial_count = count_prompts(server)
    main(arguments)
    assert count_prompts(server) == initial_count


@pytest.mark.parametrize(
    ("directory", "prefix"), [("models/temporal_id/banks", ""), ("output/banks", "output/")]
)
def test_version_1_record_is_reused_until_its_bank_is_replaced(
    write_batch, demo_graph, server, tmp_path, capsys, directory, prefix
):
    def get_status():
        main([*arguments, "--check"])
        return capsys.readouterr().out.strip().split(": ")[1]

    bank_path = server.base / directory / "replaced.safetensors"
    bank_path.parent.mkdir(parents=True, exist_ok=True)
    bank_path.write_bytes(b"old")
    graph = demo_graph()
    inputs = {"encoder": ["encoder", 0], "bank_name": prefix + bank_path.name}
    graph["bank"] = {"class_type": "TemporalIDLoadBank", "inputs": inputs}
    del graph["identity"]
    arguments = write_batch("seed\n0", graph)
    # Version 1's key, and its record.
    content = {key: [node["class_type"], node["inputs"]] for key, node in graph.items()}
    text = json.dumps(content, sort_keys=True).replace(".0,", ",").replace(".0}", "}")
    key = uuid.UUID(bytes=hashlib.sha256(text.encode()).digest()[:16])
    (records := tmp_path / "jobs-results" / "records").mkdir(parents=True)
    record = {"version": 1, "server": server.url, "files": ["job.mp4"], "problem": ""}
    (records / f"{key}.json").write_text(json.dumps(record))
    (records.parent / "job.mp4").touch()

    assert [get_status(), get_status()] == ["done", "done"]
    bank_path.write_bytes(b"new")
    os.utime(bank_path, (1e9, 1e9))
    assert get_status() == "not run"
    bank_path.unlink()
