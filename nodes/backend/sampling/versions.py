"""Identifies the files and the code behind a graph, without reading them."""

import importlib.metadata
import os
import re
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import folder_paths
from comfy.cli_args import args
from comfy.ldm.modules import attention

type Stamp = tuple[int, int]

IMPORT_TIME = time.time()
PROCESS_ID = uuid.uuid4().hex
PACK_ROOT = Path(__file__).parents[3]
COMFYUI_ROOT = Path(folder_paths.__file__).parent
COMFYUI_SOURCES = [COMFYUI_ROOT / name for name in ("comfy", "comfy_extras", "nodes.py")]
LIBRARY_VERSIONS = {name: importlib.metadata.version(name) for name in ("torch", "comfy-kitchen")}
# The launch flags that change the arithmetic. Those for memory use, such as --lowvram, are absent,
# so that a run that was out of memory can resume with one.
ARITHMETIC_FLAGS = re.compile(r"fp\d|bf16|attention|xformers|triton|^fast$|^cpu")
# A relative or absolute path with an extension, and perhaps ComfyUI's "[input]" annotation.
FILE_NAME = re.compile(r"[^\0\n]{1,1024}\.\w{1,16}( \[\w+\])?")

# The stamp that each file had when a queued graph first named it.
_first_stamps: dict[str, Stamp] = {}


def list_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from list_strings(item)


def get_file_stamps(inputs: object, *, includes_media: bool) -> dict[str, Stamp]:
    """Return the size and modification time of each model file that a node's `inputs` name.

    `includes_media` adds files in the input and output directories, and absolute paths.
    """
    stamps = {}
    for name in filter(FILE_NAME.fullmatch, list_strings(inputs)):
        directories = list(folder_paths.folder_names_and_paths)
        paths = [folder_paths.get_full_path(directory, name) for directory in directories]
        if includes_media:
            name, directory = folder_paths.annotated_filepath(name)
            paths.append(os.path.join(directory or folder_paths.get_input_directory(), name))  # noqa: PTH118
        for path in paths:
            # `isfile` is False for a name that the file system rejects, where `stat` would raise.
            if path and os.path.isfile(path):  # noqa: PTH113
                status = Path(path).stat()
                stamps[path] = status.st_size, status.st_mtime_ns
    return stamps


def was_replaced(stamps: dict[str, Stamp]) -> bool:
    """Record `stamps`, and return whether a file has changed since a graph first named it.

    ComfyUI does not load a model file again when it changes, so the old weights may be in use.
    """
    first_stamps = {path: _first_stamps.setdefault(path, stamp) for path, stamp in stamps.items()}
    return first_stamps != stamps


def record_queued_files(request: dict[str, Any]) -> dict[str, Any]:
    """A prompt handler, as a graph without this pack's nodes can load a model too."""
    was_replaced(get_file_stamps(request.get("prompt"), includes_media=False))
    return request


def find_pack_root(node_class: type) -> Path | None:
    """Return the directory or file in custom_nodes that defines `node_class`."""
    path = Path(getattr(sys.modules.get(node_class.__module__), "__file__", None) or "")
    for root in map(Path, folder_paths.get_folder_paths("custom_nodes")):
        if path.is_relative_to(root):
            return root / path.relative_to(root).parts[0]
    return None


def _list_python_files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = [x for x in subdirectories if x.isidentifier() and x != "venv"]
        # An editor's lock file may be a link with no target.
        paths = (Path(directory, name) for name in names if name.endswith(".py"))
        yield from filter(Path.is_file, paths)


def get_code_stamp(root: Path) -> object:
    """Identify the Python code under `root` that this process runs.

    Files that changed after the import are not that code, so no other process can match them.
    """
    stamps, now = {}, time.time()
    for path in _list_python_files(root):
        status = path.stat()
        if any(IMPORT_TIME < moment <= now for moment in (status.st_mtime, status.st_ctime)):
            return PROCESS_ID
        stamps[str(path.relative_to(root))] = status.st_size, status.st_mtime_ns
    return stamps


def describe_runtime() -> object:
    """Identify this pack, ComfyUI, their libraries, and the launch flags."""
    flags = {
        name: sorted(map(str, value)) if isinstance(value, set | list) else str(value)
        for name, value in vars(args).items()
        if ARITHMETIC_FLAGS.search(name)
    }
    code = [get_code_stamp(root) for root in (PACK_ROOT, *COMFYUI_SOURCES)]
    return code, LIBRARY_VERSIONS, flags, attention.optimized_attention.__name__
