"""The ways to install. Every server in this directory runs the registry's zip."""

import asyncio
import os
import subprocess
import sys
from importlib import import_module

import pytest


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}


def test_registry_validation_passes(comfy_cli):
    assert "All validation checks passed" in comfy_cli("node", "validate")


def test_wheel_from_git_url_runs_demo_outside_checkout(clone, packed, tmp_path, read_video):
    site = tmp_path / "site"
    pip = "-m pip install --quiet --no-deps --no-build-isolation --no-compile --target".split()
    subprocess.run([sys.executable, *pip, site, f"git+{clone.as_uri()}"], check=True)
    runtime = {
        path for path in list_files(packed) if len(path.parts) > 1 and path.parts[0] != "docs"
    }
    assert {"subgraphs", "web", "workflows"} <= {path.parts[0] for path in runtime}
    assert runtime <= list_files(site / "temporal_id")
    assert not (packed / "benchmarks").exists()
    assert not (site / "temporal_id" / "benchmarks").exists()

    program = "import temporal_id.cli.main as m; print(m.__file__); m.main()"
    printed = subprocess.check_output(
        [sys.executable, "-c", program, "demo", "--seconds", "1", "-o", "out.mp4"],
        env=os.environ | {"PYTHONPATH": str(site)},
        cwd=tmp_path,
        text=True,
    )
    assert printed.startswith(str(site))
    assert len(read_video(tmp_path / "out.mp4")[0]) == 16


@pytest.mark.parametrize(
    ("name", "version", "message"),
    [
        ("platform.python_version", lambda: "3.11.9", "needs Python 3.12 or newer, not 3.11.9"),
        ("comfyui_version.__version__", "0.49.1", "needs ComfyUI 0.50.0 or newer, not 0.49.1"),
        ("importlib.metadata.version", lambda _: "17.1.0", "needs PyAV 19.2 or newer, not 17.1.0"),
    ],
)
def test_outdated_host_gets_update_message(
    comfy, packed, monkeypatch, caplog, name, version, message
):
    import_module("comfyui_version")
    monkeypatch.setattr(name, version)
    assert not asyncio.run(import_module("nodes").load_custom_node(str(packed)))
    assert message in caplog.text
