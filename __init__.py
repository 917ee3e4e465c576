"""Temporal-ID for ComfyUI: one character through a long generated video."""

import importlib.metadata
import platform
import re
import sys
from typing import Any

WEB_DIRECTORY = "web"
MIN_COMFYUI_VERSION = "0.50.0"
MIN_PYTHON_VERSION = "3.12"
MIN_PYAV_VERSION = "19.2"


def _check_version(name: str, installed_version: str, min_version: str) -> None:
    installed, required = (
        [int(n) for n in re.findall(r"\d+", version)]
        for version in (installed_version, min_version)
    )
    if installed < required:
        raise ImportError(
            f"Temporal-ID needs {name} {min_version} or newer, not {installed_version}. Update it."
        )


# ComfyUI enforces none of `pyproject.toml`, and its oldest releases never call the entry point.
if "comfyui_version" in sys.modules:
    _check_version("Python", platform.python_version(), MIN_PYTHON_VERSION)
    _check_version("ComfyUI", sys.modules["comfyui_version"].__version__, MIN_COMFYUI_VERSION)
    _check_version("PyAV", importlib.metadata.version("av"), MIN_PYAV_VERSION)


def comfy_entrypoint() -> Any:
    from .nodes import TemporalIDExtension

    return TemporalIDExtension()
