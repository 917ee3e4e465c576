"""Saved workflows store widget values by position, so new inputs and outputs go last."""

import json
from pathlib import Path

import pytest

SCHEMAS = json.loads((Path(__file__).parents[1] / "released" / "node_schemas.json").read_bytes())


@pytest.mark.parametrize("node_id", SCHEMAS)
def test_released_inputs_and_outputs_keep_their_order(object_info, node_id):
    expected, info = SCHEMAS[node_id], object_info[node_id]
    assert info["output"][: len(expected["outputs"])] == expected["outputs"]
    for group in ("required", "optional"):
        inputs = [(name, spec[0]) for name, spec in info["input"].get(group, {}).items()]
        released = [item for item in expected["inputs"].items() if item[0] in dict(inputs)]
        assert inputs[: len(released)] == released
    required, optional = (set(info["input"].get(group, ())) for group in ("required", "optional"))
    assert required <= set(expected["inputs"]) <= required | optional
