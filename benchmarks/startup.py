"""Measure what the pack adds to ComfyUI's startup: its import, and registering its nodes.

ComfyUI's own nodes load first, so packages that it already imports are not counted. The pack's
bytecode is compiled beforehand, as it is on every start but the first.
"""

import asyncio
import compileall
import importlib
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from temporal_id.tests.harness import start_comfyui

PACK_DIRECTORY = Path(__file__).resolve().parents[1]


async def measure_startup() -> None:
    host = importlib.import_module("nodes")
    await host.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False)
    initial_modules, initial_node_count = set(sys.modules), len(host.NODE_CLASS_MAPPINGS)
    wall_start, cpu_start = time.perf_counter(), time.thread_time()
    if not await host.load_custom_node(str(PACK_DIRECTORY)):
        sys.exit(f"ComfyUI could not load the pack from {PACK_DIRECTORY}.")
    wall_ms = 1000 * (time.perf_counter() - wall_start)
    cpu_ms = 1000 * (time.thread_time() - cpu_start)
    node_count = len(host.NODE_CLASS_MAPPINGS) - initial_node_count
    print(f"{node_count} nodes in {cpu_ms:.0f} ms of CPU time and {wall_ms:.0f} ms of wall time")
    packages = [name.split(".")[0] for name in set(sys.modules) - initial_modules]
    print("Other modules imported:", dict(Counter(filter(str.isidentifier, packages))))


if __name__ == "__main__":
    compileall.compile_dir(PACK_DIRECTORY / "core", quiet=1)
    compileall.compile_dir(PACK_DIRECTORY / "nodes", quiet=1)
    with TemporaryDirectory() as directory:
        start_comfyui(Path(directory))
        asyncio.run(measure_startup())
