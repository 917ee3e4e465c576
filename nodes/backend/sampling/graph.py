"""A sampler's ancestors in the running graph, and their digest."""

import math
from collections.abc import Collection
from typing import Any

import nodes
from comfy_execution.graph_utils import is_link

from ....core.video.window_cache import compute_digest
from ..compat import get_is_changed
from .versions import find_pack_root, get_code_stamp, get_file_stamps, was_replaced

STAGE_NODE = "TemporalIDStage"
# The inputs of a sampler or a stage that lead to its guiders.
GUIDER_INPUTS = "guider", "next_stage"
# These guiders use their conditioning in no other way than `compat.get_conds` shows.
PLAIN_GUIDERS = {"BasicGuider", "CFGGuider", "LTXVDualCFGGuider"}
CONDITIONING_INPUTS = {"positive", "negative", "conditioning"}
CONDITIONING_TYPES = {"CONDITIONING", "GUIDER", "STAGE"}


class UncacheableNodeError(Exception):
    """An ancestor's output can change while its inputs do not."""


class NodeGraph:
    """The node `node_id` in ComfyUI's DynamicPrompt."""

    def __init__(self, dynprompt: Any, node_id: str) -> None:
        self._dynprompt, self._node_id = dynprompt, node_id
        self._digests: dict[tuple[str, bool], str] = {}
        # Whether a digested node names a model file that changed while the server ran.
        self.has_replaced_file = False

    def list_conditioning_nodes(self) -> set[str]:
        """Return the class of each node that the conditioning passes through."""
        class_types, pending = {}, [self._node_id]
        while pending:
            inputs = self._dynprompt.get_node(pending.pop())["inputs"]
            for node_id, output_index in filter(is_link, inputs.values()):
                class_type = self._dynprompt.get_node(node_id)["class_type"]
                output_type = nodes.NODE_CLASS_MAPPINGS[class_type].RETURN_TYPES[output_index]
                if str(output_type) in CONDITIONING_TYPES and node_id not in class_types:
                    class_types[node_id] = class_type
                    pending.append(node_id)
        return set(class_types.values())

    def compute_digest(self, excluded: Collection[str], *, skips_conditioning: bool) -> str:
        """Digest this node's inputs and their ancestors, as ComfyUI keys its own cache.

        `skips_conditioning` also excludes the conditioning of the stages' guiders.
        """
        inputs = self._dynprompt.get_node(self._node_id)["inputs"]
        included = {name: value for name, value in inputs.items() if name not in excluded}
        return compute_digest(self._describe_inputs(included, skips_conditioning))

    def _describe_inputs(self, inputs: dict[str, Any], skips_conditioning: bool) -> dict[str, Any]:
        described = dict(inputs)
        for name, value in inputs.items():
            if is_link(value):
                key = value[0], skips_conditioning and name in GUIDER_INPUTS
                if key not in self._digests:
                    self._digests[key] = self._digest_ancestor(*key)
                described[name] = self._digests[key], value[1]
        return described

    def _digest_ancestor(self, node_id: str, skips_conditioning: bool) -> str:
        node = self._dynprompt.get_node(node_id)
        class_type, inputs = node["class_type"], node["inputs"]
        node_class = nodes.NODE_CLASS_MAPPINGS[class_type]
        if skips_conditioning and class_type in PLAIN_GUIDERS:
            inputs = {name: x for name, x in inputs.items() if name not in CONDITIONING_INPUTS}

        is_changed = get_is_changed(self._dynprompt, node_id)
        results = is_changed if isinstance(is_changed, list) else [is_changed]
        if any(isinstance(result, float) and math.isnan(result) for result in results):
            raise UncacheableNodeError(f"{class_type} (node {node_id}) changes on every run.")
        # A node with IS_CHANGED reports its own media, and runs again when a file changes.
        stamps = get_file_stamps(inputs, includes_media=is_changed is False)
        self.has_replaced_file |= is_changed is False and was_replaced(stamps)

        pack_root = find_pack_root(node_class)
        description = (
            class_type,
            self._describe_inputs(inputs, skips_conditioning and class_type == STAGE_NODE),
            repr(is_changed),
            sorted(stamps.values()),
            pack_root and get_code_stamp(pack_root),
            node_id if getattr(node_class, "NOT_IDEMPOTENT", False) else None,
        )
        try:
            return compute_digest(description)
        except TypeError as error:
            message = f"{class_type} (node {node_id}) has an input that the graph does not show."
            raise UncacheableNodeError(message) from error
