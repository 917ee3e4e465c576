"""Time a four-scene film on one ComfyUI server, and split over two by `temporal-id queue`.

Each server has one thread on one core, and has loaded its models. Times are wall times of the whole
command, with its downloads, scoring and joining, and without Python's startup. It needs Linux.
"""

import argparse
import io
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from temporal_id.cli.batch.object_info import Graph
from temporal_id.cli.main import main as run_command
from temporal_id.core.memory.bank import MAX_THRESHOLD
from temporal_id.core.video.reader import open_video
from temporal_id.tests.harness import PATH as COMFYUI_PATH

from .graphs import ENCODER_INPUTS, SAMPLER_INPUTS
from .measurement import Row, print_table

PACK_DIRECTORY = Path(__file__).resolve().parents[1]
SCENES = ("plays in the meadow", "walks on the beach", "turns at night", "plays in the snow")


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int
    log_path: Path

    def wait_until_listening(self) -> None:
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.2)
        sys.exit(f"ComfyUI stopped:\n{self.log_path.read_text()}")


@contextmanager
def start_server(directory: Path, core: int) -> Iterator[Server]:
    (directory / "custom_nodes").mkdir(parents=True)
    (directory / "custom_nodes" / "temporal-id").symlink_to(PACK_DIRECTORY)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["taskset", "--cpu-list", str(core), sys.executable, str(COMFYUI_PATH / "main.py")]
    command += "--cpu --disable-api-nodes --database-url sqlite:///:memory:".split()
    command += ["--base-directory", str(directory), "--port", str(port)]
    environment, log_path = os.environ | {"OMP_NUM_THREADS": "1"}, directory / "server.log"
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield Server(process, port, log_path)
        finally:
            process.kill()


def build_graph(scene_seconds: float, step_count: int) -> Graph:
    def build_node(class_type: str, **inputs: Any) -> dict[str, Any]:
        return {"class_type": class_type, "inputs": inputs}

    shots = [f"{index * scene_seconds}s: cut to {text}" for index, text in enumerate(SCENES)]
    return {
        "demo": build_node("TemporalIDDemoModel"),
        "text": build_node("CLIPTextEncode", clip=["demo", 1], text=""),
        "shots": build_node(
            "TemporalIDPromptSchedule", clip=["demo", 1], character="", shots="\n".join(shots)
        ),
        "window": build_node(
            "EmptyHunyuanLatentVideo", width=128, height=80, length=21, batch_size=1
        ),
        "encoder": build_node("TemporalIDLoadEncoder", **ENCODER_INPUTS),
        "identity": build_node("TemporalIDEncode", encoder=["encoder", 0], images=["demo", 3]),
        "bank": build_node(
            "TemporalIDMemoryBank", identity=["identity", 0], threshold=MAX_THRESHOLD, budget=32
        ),
        "sampler": build_node(
            "TemporalIDSampler",
            **SAMPLER_INPUTS,
            model=["demo", 0],
            positive=["text", 0],
            latent_image=["window", 0],
            vae=["demo", 2],
            bank=["bank", 0],
            prompts=["shots", 0],
            seed=0,
            steps=step_count,
            switch_step=0,
            seconds=len(SCENES) * scene_seconds,
            fps=0,
            strength=1,
            resume=False,
            quality="lossless",
        ),
        "save": build_node(
            "SaveVideo", video=["sampler", 0], filename_prefix="film", format="auto", codec="auto"
        ),
    }


def queue_film(graph: Graph, servers: Sequence[Server], directory: Path) -> Path:
    """Return the film, made in one part for each server."""
    directory.mkdir()
    (workflow_path := directory / "film.json").write_text(json.dumps(graph))
    arguments = [f"--server=127.0.0.1:{server.port}" for server in servers]
    arguments += [f"--parts={len(servers)}", f"--output={directory}"]
    with redirect_stdout(io.StringIO()):
        run_command(["queue", str(workflow_path), *arguments])
    return next(directory.glob("*.mp4"))


def generate_rows(graph: Graph, servers: Sequence[Server], directory: Path) -> Iterator[Row]:
    times, films = [], []
    for server_count in (1, 2):
        start_time = time.perf_counter()
        path = queue_film(graph, servers[:server_count], directory / f"film-{server_count}")
        times.append(time.perf_counter() - start_time)
        with open_video(path) as video:
            films.append(torch.stack([frame.image for frame in video]))
        cells = {
            "Frames": str(len(films[-1])),
            "Time (s)": f"{times[-1]:.1f}",
            "Speedup": f"{times[0] / times[-1]:.2f}×",
            "Same frames": "yes" if torch.equal(films[0], films[-1]) else "no",
        }
        yield str(server_count), cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scene-seconds", type=float, default=2.25, help="default: two windows")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("This benchmark needs two cores.")
    with TemporaryDirectory() as name, ExitStack() as stack:
        directory = Path(name)
        servers = [stack.enter_context(start_server(directory / str(x), x)) for x in cores]
        for server in servers:
            server.wait_until_listening()
        queue_film(build_graph(0.25, 1), servers, directory / "warm-up")
        graph = build_graph(args.scene_seconds, args.steps)
        print_table("Servers", generate_rows(graph, servers, directory))


if __name__ == "__main__":
    main()
