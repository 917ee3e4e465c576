"""ComfyUI's private API is used only in nodes/backend/compat.py.

The syntax tree has no types, so any object's underscore attribute counts, except through `self` or
`cls`. Most of ComfyUI's internals have no underscore: of those, only `INTERNAL_NAMES` are checked.
"""

import ast

import pytest

INTERNAL_NAMES = {"original_conds", "extra_conds", "dynamic_pins", "IsChangedCache"}
NAMED_TUPLE_API = {"_replace", "_asdict", "_fields", "_make"}
ATTRIBUTE_FUNCTIONS = {"getattr", "setattr", "hasattr", "delattr"}


def list_accessed_names(element):
    match element:
        case ast.Attribute(value=ast.Name(id="self" | "cls")):
            return []
        case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
            return []
        case ast.Attribute(attr=name):
            return [name]
        case ast.Call(func=ast.Name(id=function), args=[_, ast.Constant(value=str(name)), *_]):
            return [name] if function in ATTRIBUTE_FUNCTIONS else []
        case ast.Import(names=aliases):
            return [part for alias in aliases for part in alias.name.split(".")]
        case ast.ImportFrom(module=module, names=aliases, level=0):
            return [*module.split("."), *(alias.name for alias in aliases)]
    return []


def find_private_names(source):
    private_names = set()
    for element in ast.walk(ast.parse(source)):
        for name in list_accessed_names(element):
            has_underscore = name.startswith("_") and not name.endswith("__")
            if name in INTERNAL_NAMES or (has_underscore and name not in NAMED_TUPLE_API):
                private_names.add(name)
    return private_names


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("comfy.samplers._calc_cond_batch(x)", {"_calc_cond_batch"}),
        ("self._guider.model._cache = 1", {"_cache"}),
        ("getattr(model, '_cache', None)", {"_cache"}),
        ("from comfy_api.latest import _io as io", {"_io"}),
        ("from comfy_api.latest._io import Hidden", {"_io"}),
        ("import comfy_api.latest._ui", {"_ui"}),
        ("guider.original_conds", {"original_conds"}),
        ("self._job._replace(name=type(x).__name__)", set()),
    ],
)
def test_private_names_are_detected(source, expected):
    assert find_private_names(source) == expected


def test_only_compat_uses_private_names(project):
    usages = {}
    for path in [project / "__init__.py", *(project / "nodes").rglob("*.py")]:
        if names := find_private_names(path.read_text(encoding="utf-8")):
            usages[path.relative_to(project).as_posix()] = names
    assert usages.pop("nodes/backend/compat.py") >= INTERNAL_NAMES
    assert usages == {}
