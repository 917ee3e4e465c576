"""The pack imports only what ComfyUI's requirements or its own declare."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

# Installed by a declared package that cannot run without it, which chooses its build.
INSTALLED_WITH = {"triton": "torch", "onnxruntime": "insightface", "protobuf": "onnx"}
# The extras that each part may use. The nodes need `face` only when a face model is chosen.
EXTRAS = {"nodes": ["face"], "core": ["face", "cli"], "cli": ["face", "cli"], "demo": ["cli"]}


def normalize_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def list_imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


@pytest.fixture(scope="module")
def find_undeclared(project, comfyui_path):
    metadata = tomllib.loads((project / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = (comfyui_path / "requirements.txt").read_text(encoding="utf-8").splitlines()
    comfyui_requirements = [line for line in lines if line and not line.startswith("#")]
    comfyui_modules = {path.stem for path in comfyui_path.iterdir()}
    distributions = packages_distributions()

    def find_imports(source, part):
        requirements = [*metadata["dependencies"]]
        for extra in EXTRAS[part]:
            requirements += metadata["optional-dependencies"][extra]
        modules = set(list_imports(source)) - sys.stdlib_module_names
        # Only the nodes run inside ComfyUI.
        if part == "nodes":
            requirements += comfyui_requirements
            modules -= comfyui_modules
        declared = set(map(normalize_name, requirements))
        declared |= {name for name, parent in INSTALLED_WITH.items() if parent in declared}
        return {
            module
            for module in modules
            if not declared & set(map(normalize_name, distributions.get(module, [module])))
        }

    return find_imports


@pytest.mark.parametrize("part", EXTRAS)
def test_every_imported_package_is_declared(project, find_undeclared, part):
    paths = list((project / part).rglob("*.py"))
    undeclared = {path.name: find_undeclared(path.read_bytes(), part) for path in paths}
    assert paths
    assert {name: modules for name, modules in undeclared.items() if modules} == {}


def test_an_undeclared_import_is_found_even_inside_a_function(find_undeclared):
    source = "import comfy.audio, torch\ndef resample():\n    import torchaudio, diffusers"
    assert find_undeclared(source, "nodes") == {"torchaudio", "diffusers"}
    assert find_undeclared(source, "cli") == {"torchaudio", "comfy"}
