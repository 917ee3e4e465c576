"""Real ComfyUI servers, with the pack installed as a user installs it: in `custom_nodes`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
import torch


def wait_until(condition, timeout=240):
    """Return the result of `condition()` once it is true."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.05)
    return result


class Server:
    """ComfyUI on a base directory. It may be killed, and started again on the same one."""

    pack = "my-pack.v1"
    wait_until = staticmethod(wait_until)

    def __init__(self, comfyui_path, base, imports):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.base, self.url, self.process = base, f"http://127.0.0.1:{self.port}", None
        options = "--disable-api-nodes --preview-method auto --database-url sqlite:///:memory:"
        options += "" if torch.cuda.is_available() else " --cpu"
        self._command = [sys.executable, comfyui_path / "main.py", *options.split()]
        self._command += ["--base-directory", base, "--port", str(self.port)]
        self._env = os.environ | {"PYTHONPATH": str(imports)}

    def start(self, *flags):
        # A file, as a pipe that nobody reads would fill and stall the server.
        with (self.base / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                [*self._command, *flags], env=self._env, stdout=log, stderr=log
            )
        wait_until(self._is_listening)
        return self

    def _is_listening(self):
        assert self.process.poll() is None, self.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return (self.base / "server.log").read_text(encoding="utf-8", errors="replace")

    def read(self, route, body=None):
        """GETs a route, or POSTs JSON to it."""
        data = None if body is None else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(f"{self.url}/{route}", data) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            raise AssertionError(f"/{route}: {error.code} {error.read().decode()}") from None

    def get(self, route):
        return json.loads(self.read(route))

    def queue(self, graph):
        """Queues an API-format graph, and returns the run's id."""
        response = json.loads(self.read("prompt", {"prompt": graph}))
        assert not response["node_errors"]
        return response["prompt_id"]

    def wait(self, prompt_id):
        """The run's entry in the history, whether it succeeded or not."""
        return wait_until(lambda: self.get(f"history/{prompt_id}").get(prompt_id))

    def run(self, graph):
        return self.list_outputs(self.queue(graph))

    def list_outputs(self, prompt_id):
        """Return the images and videos that a run saved. It must succeed."""
        entry = self.wait(prompt_id)
        assert entry["status"]["status_str"] == "success", str(entry["status"]["messages"][-1])
        shown = (file for node in entry["outputs"].values() for file in node.get("images", ()))
        saved = (file for file in shown if file["type"] == "output")
        return sorted(self.base / "output" / f["subfolder"] / f["filename"] for f in saved)


@pytest.fixture(scope="session")
def clone(project, tmp_path_factory):
    """A repository of the project's files as they are now, committed or not."""
    directory = tmp_path_factory.mktemp("clone")
    git = ["git", f"--git-dir={directory / '.git'}", f"--work-tree={project}"]
    subprocess.run(["git", "init", "--quiet", directory], check=True)
    subprocess.run([*git, "add", "--all"], check=True)
    author = "-c user.name=test -c user.email= -c commit.gpgsign=false".split()
    subprocess.run([*git, *author, "commit", "--quiet", "--message", "Test"], check=True)
    subprocess.run("git reset --quiet --hard".split(), cwd=directory, check=True)
    return directory


@pytest.fixture(scope="session")
def comfy_cli(clone):
    env = os.environ | {"DO_NOT_TRACK": "1", "COMFY_NO_UPDATE_CHECK": "1", "PYTHONUTF8": "1"}
    return lambda *arguments: subprocess.check_output(
        [sys.executable, "-m", "comfy_cli", "--skip-prompt", *arguments],
        cwd=clone,
        env=env,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )


@pytest.fixture(scope="session")
def packed(clone, comfy_cli, tmp_path_factory):
    """The registry's zip, unpacked."""
    comfy_cli("node", "pack")
    shutil.unpack_archive(clone / "node.zip", directory := tmp_path_factory.mktemp("packed"))
    return directory


@pytest.fixture(scope="session")
def start_server(comfyui_path, project, packed, tmp_path_factory):
    """Starts a server of its own, with or without the pack. A start takes ten seconds."""
    servers = []

    def start(*, with_pack=True):
        server = Server(comfyui_path, tmp_path_factory.mktemp("comfyui"), project / "tests")
        (packs := server.base / "custom_nodes").mkdir()
        shutil.copy(project / "tests" / "server" / "stub_nodes.py", packs)
        if with_pack:
            shutil.copytree(packed, packs / server.pack)
        servers.append(server)
        return server.start()

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(scope="session")
def server(start_server):
    """Shared by every test. One that kills it starts it again."""
    return start_server()


@pytest.fixture(scope="session")
def demo_graph():
    """A quick API-format graph on the demo model. Keywords set the sampler's inputs."""

    def node(kind, **inputs):
        return {"class_type": kind, "inputs": inputs}

    def build(**changes):
        sampling = {
            "model": ["demo", 0],
            "positive": ["prompt", 0],
            "latent_image": ["window", 0],
            "vae": ["demo", 2],
            "bank": ["bank", 0],
            "seed": 0,
            "steps": 2,
            "cfg": 1.0,
            "sampler_name": "euler",
            "scheduler": "simple",
            "switch_step": 0,
            "seconds": 2.0,
            "fps": 0.0,
            "strength": 1.0,
        }
        return {
            "demo": node("TemporalIDDemoModel"),
            "prompt": node("CLIPTextEncode", clip=["demo", 1], text="plays on the beach"),
            "window": node(
                "EmptyHunyuanLatentVideo", width=128, height=80, length=21, batch_size=1
            ),
            "encoder": node(
                "TemporalIDLoadEncoder",
                face_model="none",
                semantic_model="facebook/dinov2-small (download)",
            ),
            "identity": node("TemporalIDEncode", encoder=["encoder", 0], images=["demo", 3]),
            "bank": node(
                "TemporalIDMemoryBank", identity=["identity", 0], threshold=0.15, budget=32
            ),
            "sampler": node("TemporalIDSampler", **sampling | changes),
            "save": node(
                "SaveVideo",
                video=["sampler", 0],
                filename_prefix="test",
                format="auto",
                codec="auto",
            ),
        }

    return build


@pytest.fixture
def photo_graph(demo_graph):
    """The same, for a character in an uploaded image."""
    graph = demo_graph() | {"photo": {"class_type": "LoadImage", "inputs": {"image": "hero.png"}}}
    graph["identity"]["inputs"]["images"] = ["photo", 0]
    return graph


@pytest.fixture(scope="session")
def object_info(server):
    return server.get("object_info")
