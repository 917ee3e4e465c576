"""Converts workflows between the editor's format and the API format."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import Any

from .object_info import Graph, ObjectInfo, Widget, get_widgets, is_link, iter_widgets

_MUTED, _BYPASSED = 2, 4
_SUBGRAPH_INPUT, _SUBGRAPH_OUTPUT = "-10", "-20"
_VIRTUAL_NODES = ("Reroute", "PrimitiveNode", "SetNode", "GetNode")
_SEED_CONTROLS = ("fixed", "increment", "decrement", "randomize", "increment-wrap")
_PRIMITIVES = {
    str: "PrimitiveStringMultiline",
    int: "PrimitiveInt",
    float: "PrimitiveFloat",
    bool: "PrimitiveBoolean",
}
_COMMENT = re.compile(r"/\*[\s\S]*?\*/|//.*")
_LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot")

type Node = Mapping[str, Any]


def to_api(workflow: Mapping[str, Any], object_info: ObjectInfo) -> Graph:
    """Return the graph that the editor would queue."""
    subgraphs = {s["id"]: s for s in workflow.get("definitions", {}).get("subgraphs", ())}
    return dict(_GraphInstance(workflow, subgraphs, object_info).flatten_nodes())


def to_editor(graph: Graph, object_info: ObjectInfo) -> dict[str, Any]:
    """Return a flat editor workflow for a topologically sorted graph, with fixed seeds."""
    unused_ids = count(1 + max((int(key) for key in graph if key.isdecimal()), default=0))
    nodes: dict[str, dict[str, Any]] = {}
    links: list[list[Any]] = []
    depths: dict[str, int] = {}
    column_heights: Counter[int] = Counter()
    for key, node in _add_primitives(graph, object_info):
        node_id = int(key) if key.isdecimal() else next(unused_ids)
        widgets, definition = get_widgets(node, object_info), object_info[node["class_type"]]
        sources = {name: value for name, value in node["inputs"].items() if is_link(value)}
        sockets: list[dict[str, Any]] = []
        for name, (source_id, slot) in sources.items():
            source, link_id = nodes[source_id], len(links) + 1
            # The server's validation reports a slot that does not exist.
            for output in source["outputs"][slot : slot + 1]:
                output["links"].append(link_id)
                links.append([link_id, source["id"], slot, node_id, len(sockets), output["type"]])
                socket = {"name": name, "type": output["type"], "link": link_id}
                sockets.append(socket | ({"widget": {"name": name}} if name in widgets else {}))
        values = []
        for name, widget in widgets.items():
            is_literal = name in node["inputs"] and name not in sources
            value = node["inputs"][name] if is_literal else _get_default(widget)
            values.append(value.get("__value__", value) if isinstance(value, dict) else value)
            values += ["fixed"] * widget.has_seed_control
        depth = depths[key] = 1 + max((depths[source] for source, _ in sources.values()), default=0)
        height = 160 + 24 * (len(definition["output"]) + len(sockets) + len(values))
        height += 300 * any(widget.accepts_upload for widget in widgets.values())
        outputs = zip(definition["output_name"], definition["output"], strict=False)
        nodes[key] = {
            "id": node_id,
            "type": node["class_type"],
            "title": node["_meta"]["title"],
            "pos": [460 * depth, column_heights[depth]],
            "size": [400, height],
            "flags": {},
            "order": len(nodes),
            "mode": 0,
            "properties": {},
            "inputs": sockets,
            "outputs": [{"name": name, "type": kind, "links": []} for name, kind in outputs],
            "widgets_values": values,
        }
        column_heights[depth] += height + 80
    last_ids = {"last_node_id": next(unused_ids), "last_link_id": len(links)}
    return {"version": 0.4, **last_ids, "nodes": list(nodes.values()), "links": links}


def _add_primitives(graph: Graph, object_info: ObjectInfo) -> Iterator[tuple[str, Node]]:
    """Yield the nodes, with a primitive for each literal on a socket that has no widget."""
    for key, node in graph.items():
        inputs, definition = dict(node["inputs"]), object_info[node["class_type"]]["input"]
        declared = definition.get("required", {}) | definition.get("optional", {})
        for name in sorted((inputs.keys() & declared) - get_widgets(node, object_info).keys()):
            if class_type := _PRIMITIVES.get(type(inputs[name])):
                primitive = {"class_type": class_type, "inputs": {"value": inputs[name]}}
                yield f"{key}.{name}", primitive | {"_meta": {"title": name}}
                inputs[name] = [f"{key}.{name}", 0]
        yield key, node | {"inputs": inputs}


def _read_widget_values(node: Node, object_info: ObjectInfo) -> dict[str, Any]:
    if node["type"] == "CustomCombo":
        raise ValueError("only the editor can read a Custom Combo node")
    saved = node.get("widgets_values") or []
    values: dict[str, Any] = {}
    remaining = list(saved)
    for widget in iter_widgets(object_info.get(node["type"], {}).get("input", {}), values):
        if isinstance(saved, dict):
            value = saved.get(widget.name, _get_default(widget))
        else:
            value = remaining.pop(0) if remaining else _get_default(widget)
            if widget.has_seed_control and remaining and remaining[0] in _SEED_CONTROLS:
                remaining.pop(0)
        if widget.name == "filename_prefix" and isinstance(value, str):
            # Only the editor expands %date:…% and %Node.input%, and Windows rejects the colon.
            value = re.sub(r"%[^%/]*[:.][^%]*%", "batch", value)
        if widget.options.get("dynamicPrompts") and isinstance(value, str):
            value = _COMMENT.sub("", value)
        values[widget.name] = {"__value__": value} if isinstance(value, list) else value
    return values


def _get_default(widget: Widget) -> Any:
    return widget.options.get("default", next(iter(widget.choices), ""))


class _GraphInstance:
    """The root graph, or one instance of a subgraph. `parent` is its graph and node there."""

    def __init__(
        self,
        graph: Mapping[str, Any],
        subgraphs: Mapping[str, Any],
        object_info: ObjectInfo,
        parent: "tuple[_GraphInstance, Node] | None" = None,
    ) -> None:
        self.graph, self.object_info, self.parent = graph, object_info, parent
        self.prefix: str = f"{parent[0].prefix}{parent[1]['id']}:" if parent else ""
        self.nodes = {str(node["id"]): node for node in graph["nodes"]}
        links = (
            link if isinstance(link, dict) else dict(zip(_LINK_FIELDS, link, strict=False))
            for link in filter(None, graph.get("links") or ())
        )
        self.links = {link["id"]: link for link in links}
        self.children = {
            node_id: _GraphInstance(subgraphs[node["type"]], subgraphs, object_info, (self, node))
            for node_id, node in self.nodes.items()
            if node["type"] in subgraphs
        }

    def flatten_nodes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for node_id, node in self.nodes.items():
            class_type = node["type"]
            if node.get("mode") in (_MUTED, _BYPASSED) or class_type in _VIRTUAL_NODES:
                continue
            if node_id in self.children:
                yield from self.children[node_id].flatten_nodes()
                continue
            inputs = _read_widget_values(node, self.object_info)
            for socket in node.get("inputs") or ():
                if (value := self._resolve_input(socket)) is not None:
                    inputs[socket["name"]] = value
            display_name = self.object_info.get(class_type, {}).get("display_name")
            meta = {"title": node.get("title") or display_name or class_type}
            yield self.prefix + node_id, {"class_type": class_type, "inputs": inputs, "_meta": meta}

    def _resolve_input(self, socket: Mapping[str, Any] | None) -> Any:
        """Return the API link or literal value that a socket receives, or None."""
        link = self.links.get(socket.get("link")) if socket else None
        return self._resolve_output(str(link["origin_id"]), link["origin_slot"]) if link else None

    def _resolve_output(self, node_id: str, slot: int) -> Any:
        if node_id == _SUBGRAPH_INPUT:
            return self._resolve_subgraph_input(self.graph["inputs"][slot]["name"])
        node = self.nodes.get(node_id)
        if node is None or node.get("mode") == _MUTED:
            return None
        sockets = node.get("inputs") or []
        if node["type"] in ("Reroute", "SetNode"):
            return self._resolve_input(sockets[0])
        if node["type"] == "PrimitiveNode":
            return node["widgets_values"][0]
        if node["type"] == "GetNode":
            return self._resolve_variable(node["widgets_values"][0])
        if node.get("mode") == _BYPASSED:
            types = (node["outputs"][slot]["type"], "*")
            compatible = (s for s in sockets[slot : slot + 1] + sockets if s["type"] in types)
            return self._resolve_input(next(compatible, None))
        if node_id in self.children:
            return self.children[node_id]._resolve_subgraph_output(slot)
        return [self.prefix + node_id, slot]

    def _resolve_variable(self, name: str) -> Any:
        """Resolve a KJNodes Get node to the input of its Set node."""
        for node_id, node in self.nodes.items():
            if node["type"] == "SetNode" and node["widgets_values"][0] == name:
                return self._resolve_output(node_id, 0)
        return self.parent[0]._resolve_variable(name) if self.parent else None

    def _resolve_subgraph_output(self, slot: int) -> Any:
        for link in self.links.values():
            if (str(link["target_id"]), link["target_slot"]) == (_SUBGRAPH_OUTPUT, slot):
                return self._resolve_input({"link": link["id"]})
        return None

    def _resolve_subgraph_input(self, name: str) -> Any:
        """Return what is linked to the subgraph's node, or else the promoted widget's value."""
        if self.parent is None:
            return None
        parent, node = self.parent
        socket = next((s for s in node.get("inputs") or () if s["name"] == name), None)
        value = parent._resolve_input(socket)
        return self._promoted_values.get(name) if value is None else value

    @cached_property
    def _promoted_values(self) -> dict[str, Any]:
        widgets_by_link = {
            socket.get("link"): (node, socket["name"])
            for node in self.nodes.values()
            for socket in node.get("inputs") or ()
            if "widget" in socket
        }
        values = {}
        for socket in self.graph["inputs"]:
            if widgets := [widgets_by_link[i] for i in socket["linkIds"] if i in widgets_by_link]:
                node, name = widgets[0]
                values[socket["name"]] = _read_widget_values(node, self.object_info).get(name)
        parent_node = self.parent[1] if self.parent else {}
        proxies = parent_node.get("properties", {}).get("proxyWidgets")
        names = [name if owner == "-1" else "" for owner, name, *_ in proxies or ()] or list(values)
        return values | dict(zip(names, parent_node.get("widgets_values") or (), strict=False))
