"""The real ComfyUI in this process, for benchmarks and tests to run nodes on."""

import asyncio
import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch

WORKSPACE = Path.home() / ("" if sys.platform == "linux" else "Documents") / "comfy" / "ComfyUI"
PATH = Path(os.environ.get("COMFYUI_PATH", WORKSPACE))
EXTRA_MODULES = """bernini context_windows custom_sampler easycache hunyuan lt lt_audio lt_upsampler
    minimax_h3 model_advanced sparse_attention torch_compile wan wanmove"""
# The id of the running node in `run_node`'s `api_graph`.
NODE_ID = "node"


def start_comfyui(directory: Path, **arguments: Any) -> Any:
    """Return the `comfy` package, writing under `directory`. `arguments` are command-line flags."""
    sys.path.insert(0, str(PATH))
    # As its main.py does, before `comfy/utils.py` can shadow the name.
    importlib.import_module("utils.install_util")
    arguments = {"cpu": not torch.cuda.is_available()} | arguments
    vars(importlib.import_module("comfy.cli_args").args).update(arguments)
    folder_paths = importlib.import_module("folder_paths")
    folder_paths.set_temp_directory(str(directory / "temp"))
    folder_paths.set_user_directory(str(directory / "user"))
    importlib.import_module("nodes")
    return importlib.import_module("comfy")


@functools.cache
def _load_node_classes() -> dict[str, Any]:
    nodes = importlib.import_module("nodes")
    for name in EXTRA_MODULES.split():
        path = PATH / "comfy_extras" / f"nodes_{name}.py"
        assert asyncio.run(nodes.load_custom_node(str(path), module_parent="comfy_extras"))
    extension = importlib.import_module("temporal_id").comfy_entrypoint()
    pack_classes = asyncio.run(extension.get_node_list())
    return nodes.NODE_CLASS_MAPPINGS | {cls.GET_SCHEMA().node_id: cls for cls in pack_classes}


def run_node(name: str, /, *, api_graph: dict[str, Any] | None = None, **inputs: Any) -> Any:
    """Run the node class `name` with its widgets at their defaults, and return its outputs.

    The node sees `api_graph`, in which its id is `NODE_ID`, through its hidden inputs.
    """
    node_classes = _load_node_classes()
    cls = node_classes.get(f"TemporalID{name}") or node_classes[name]
    defaults = {
        key: spec[1]["default"]
        for key, spec in cls.INPUT_TYPES()["required"].items()
        if len(spec) > 1 and "default" in spec[1]
    }
    hidden_inputs = {}
    if api_graph is not None:
        dynprompt = importlib.import_module("comfy_execution.graph").DynamicPrompt(api_graph)
        hidden_inputs = {"DYNPROMPT": dynprompt, "UNIQUE_ID": NODE_ID}
    with torch.inference_mode():
        if hasattr(cls, "GET_SCHEMA"):
            clone = cls.PREPARE_CLASS_CLONE({"hidden_inputs": hidden_inputs})
            return clone.execute(**defaults | inputs).result
        return getattr(cls(), cls.FUNCTION)(**defaults | inputs)
