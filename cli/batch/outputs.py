"""Finds the saved files and the sampler's plan in a prompt's outputs."""

import json
from collections.abc import Mapping
from typing import Any

from .object_info import Graph, ObjectInfo, is_link
from .workflow import LONG_VIDEO_SAMPLERS

_PLAN_NODE_ID = "temporal_id_plan"
_VIDEO_SUFFIXES = (".mp4", ".webm", ".mkv", ".mov")

# By node id.
type Outputs = Mapping[str, Mapping[str, Any]]
type OutputFile = Mapping[str, str]
type Plan = dict[str, Any]


def is_video(filename: str) -> bool:
    return filename.lower().endswith(_VIDEO_SUFFIXES)


def find_shot_nodes(graph: Graph, object_info: ObjectInfo) -> set[str]:
    """Return the nodes that run once for each item of a sampler's `shot_videos`."""
    node_ids: set[str] = set()

    def is_shot_list(source_id: str, slot: int) -> bool:
        names = object_info[graph[source_id]["class_type"]]["output_name"]
        return source_id in node_ids or "shot_videos" in names[slot : slot + 1]

    for node_id, node in graph.items():
        reads_shots = any(is_shot_list(*link) for link in filter(is_link, node["inputs"].values()))
        if reads_shots and not object_info[node["class_type"]].get("is_input_list"):
            node_ids.add(node_id)
    return node_ids


def list_output_files(
    graph: Graph, outputs: Outputs, object_info: ObjectInfo
) -> list[tuple[str, OutputFile]]:
    """Return each saved file with its node's id: films, shots, and the rest, last node first."""
    files = [
        (node_id, item)
        for node_id in reversed(graph)
        for values in outputs.get(node_id, {}).values()
        for item in values
        if isinstance(item, dict) and item.get("type") == "output"
    ]
    shot_nodes = find_shot_nodes(graph, object_info)
    return sorted(files, key=lambda x: (not is_video(x[1]["filename"]), x[0] in shot_nodes))


def find_samplers(graph: Graph) -> list[str]:
    return [key for key, node in graph.items() if node["class_type"] in LONG_VIDEO_SAMPLERS]


def add_plan_node(graph: Graph, object_info: ObjectInfo) -> Graph:
    """Output the last sampler's plan. A cached sampler's UI output is missing from /history."""
    sampler_id = find_samplers(graph)[-1]
    slot = object_info[graph[sampler_id]["class_type"]]["output_name"].index("plan")
    node = {"class_type": "PreviewAny", "inputs": {"source": [sampler_id, slot]}}
    return graph | {_PLAN_NODE_ID: node}


def read_plan(outputs: Outputs) -> Plan | None:
    """Return None without `add_plan_node`, or for an empty part, which blocks its outputs."""
    texts = outputs.get(_PLAN_NODE_ID, {}).get("text")
    return json.loads(texts[0]) if texts else None
