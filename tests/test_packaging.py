import re
import tomllib

import pytest

import temporal_id


@pytest.fixture
def pyproject(project):
    return tomllib.loads((project / "pyproject.toml").read_text(encoding="utf-8"))


@pytest.fixture
def source_files(project):
    return [f for top in ("cli", "core", "demo", "nodes") for f in (project / top).rglob("*.py")]


def test_every_package_is_listed(project, pyproject, source_files):
    found = {".".join(("temporal_id", *f.parent.relative_to(project).parts)) for f in source_files}
    assert set(pyproject["tool"]["setuptools"]["packages"]) == found | {"temporal_id"}


def test_source_imports_itself_only_by_relative_name(source_files):
    """In `custom_nodes` the package has its directory's name. The editable install hides that."""
    pattern = re.compile(
        r"""^\s*(from|import) temporal_id\b|import_module\(f?["']temporal_id""", re.M
    )
    assert not [f for f in source_files if pattern.search(f.read_text(encoding="utf-8"))]


def test_the_registry_and_the_manager_install_the_same(project, pyproject):
    lines = (project / "requirements.txt").read_text(encoding="utf-8").splitlines()
    assert [x for x in lines if not x.startswith("#")] == pyproject["project"]["dependencies"]


def test_the_registry_and_the_pack_name_the_same_oldest_host(pyproject):
    assert pyproject["project"]["requires-python"] == f">={temporal_id.MIN_PYTHON_VERSION}"
    assert f"av>={temporal_id.MIN_PYAV_VERSION}" in pyproject["project"]["dependencies"]
    assert pyproject["tool"]["comfy"]["requires-comfyui"] == f">={temporal_id.MIN_COMFYUI_VERSION}"
