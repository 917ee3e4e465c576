"""Run the tests on this machine's GPU, and time the read and whole jobs there, with random weights.

Each part runs in its own process, and a failure does not stop the later parts. Without a GPU, try
`--small --width 64 --height 32 --seconds 10 --steps 4`.
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

PROJECT_DIRECTORY = Path(__file__).parent.parent
MODELS = "wan", "h3"
PARTS = "read-tests", "read", "node-tests", *MODELS
# ComfyUI's launch flag for each backend. xformers is its default, and sage3 is only an override.
BACKEND_FLAGS = {
    "pytorch": "--use-pytorch-cross-attention",
    "comfy_kitchen_int8": "--use-ck-attention",
    "sage": "--use-sage-attention",
    "flash": "--use-flash-attention",
    "sub_quad": "--use-quad-cross-attention",
    "split": "--use-split-cross-attention",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backends", nargs="+", help="default: all that ComfyUI finds")
    parser.add_argument(
        "--selection",
        nargs="+",
        choices=["flag", "override"],
        default=["flag", "override"],
        help="how the backend is selected: by a launch flag, or by a model patch",
    )
    parser.add_argument("--width", type=int, default=832)
    parser.add_argument("--height", type=int, default=480)
    parser.add_argument("--seconds", type=float, default=60.0, help="the long video's duration")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cfg", type=float, default=1.0)
    parser.add_argument("--small", action="store_true", help="use narrow models")
    return parser.parse_args()


def launch_comfyui(command: list[str]) -> None:
    """Import `main.py`, which sets up the allocator and dynamic VRAM, and starts no server.

    That must precede PyTorch's import, so this module imports PyTorch only inside functions.
    """
    sys.argv[:] = command
    sys.path.insert(0, str(Path(command[0]).parent))
    importlib.import_module("comfy.options").enable_args_parsing()
    importlib.import_module("cuda_malloc")
    importlib.import_module("main")
    importlib.import_module("comfy.utils").set_progress_bar_enabled(False)


def build_launch_command(directory: Path) -> list[str]:
    from temporal_id.demo.config import DEVICE
    from temporal_id.tests.harness import PATH

    command = [str(PATH / "main.py"), "--disable-all-custom-nodes", "--verbose", "WARNING"]
    return [*command, "--base-directory", str(directory), *(["--cpu"] if DEVICE == "cpu" else [])]


def list_backends(command: list[str]) -> list[str]:
    launch_comfyui(command)
    attention = importlib.import_module("comfy.ldm.modules.attention")
    return list(attention.REGISTERED_ATTENTION_FUNCTIONS)


def time_backend(
    command: list[str], model_name: str, backend: str, args: argparse.Namespace
) -> None:
    launch_comfyui([*command, BACKEND_FLAGS[backend]] if backend in BACKEND_FLAGS else command)
    from .job_time import time_jobs

    time_jobs(model_name, backend, args)


def call_in_process[Result](function: Callable[..., Result], *args: Any) -> Result:
    """ComfyUI reads its launch flags once, when it is imported."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def run_module(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", *arguments], cwd=PROJECT_DIRECTORY, check=True)


def main(directory: Path) -> None:
    args, failures = parse_arguments(), []

    def run_part(name: str, function: Callable[..., object], *arguments: Any) -> None:
        print(f"\n## {name}", flush=True)
        try:
            function(*arguments)
        except Exception:
            traceback.print_exc()
            failures.append(name)

    def time_model(name: str) -> None:
        command = build_launch_command(directory)
        args.backends = args.backends or call_in_process(list_backends, command)
        for backend in args.backends:
            arguments = command, name, backend, args
            run_part(f"{name}, {backend}", call_in_process, time_backend, *arguments)

    commands = {
        "read-tests": ["pytest", "-q", "tests/core/test_read.py"],
        "read": ["benchmarks.read", *(["--latent-frames", "1"] if args.small else [])],
        "node-tests": ["pytest", "-q", "tests/comfyui"],
    }
    for part in args.parts:
        if part in MODELS:
            run_part(part, time_model, part)
        else:
            run_part(part, run_module, *commands[part])
    if failures:
        sys.exit(f"These parts failed: {'; '.join(failures)}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
