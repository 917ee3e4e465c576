"""Graphs in ComfyUI's API format, and the node definitions from a server's /object_info."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

type Graph = dict[str, dict[str, Any]]
type ObjectInfo = Mapping[str, Any]

SEED_INPUTS = ("seed", "noise_seed")
_DYNAMIC_COMBO = "COMFY_DYNAMICCOMBO_V3"
_WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", _DYNAMIC_COMBO)


class Widget(NamedTuple):
    """An input that takes a literal value."""

    name: str
    type: str
    options: Mapping[str, Any]

    @property
    def choices(self) -> list[Any]:
        choices = self.options.get("options", [])
        return [choice["key"] for choice in choices] if self.type == _DYNAMIC_COMBO else choices

    @property
    def accepts_upload(self) -> bool:
        return any(self.options.get(f"{media}_upload") for media in ("image", "video", "audio"))

    @property
    def has_seed_control(self) -> bool:
        return bool(self.options.get("control_after_generate", self.name in SEED_INPUTS))


def is_link(value: Any) -> bool:
    return isinstance(value, list) and [type(part) for part in value] == [str, int]


def iter_widgets(
    inputs: Mapping[str, Any], values: Mapping[str, Any], prefix: str = ""
) -> Iterator[Widget]:
    """Yield widgets in the editor's order. A dynamic combo's value is read after it is yielded."""
    definitions = inputs.get("required", {}) | inputs.get("optional", {})
    for name, (input_type, *rest) in definitions.items():
        options = rest[0] if rest else {}
        if isinstance(input_type, list):
            input_type, options = "COMBO", options | {"options": input_type}
        input_type = options.get("widgetType", input_type)
        is_widget = input_type in _WIDGET_TYPES or options.get("socketless")
        if is_widget and not options.get("forceInput"):
            yield Widget(prefix + name, input_type, options)
        for choice in options["options"] if input_type == _DYNAMIC_COMBO else ():
            if choice["key"] == values.get(prefix + name):
                yield from iter_widgets(choice["inputs"], values, f"{prefix}{name}.")


def get_widgets(node: Mapping[str, Any], object_info: ObjectInfo) -> dict[str, Widget]:
    widgets = iter_widgets(object_info[node["class_type"]]["input"], node["inputs"])
    return {widget.name: widget for widget in widgets}


def get_ancestors(graph: Graph, node_ids: Iterable[str]) -> Graph:
    """Return the nodes in `node_ids` and their ancestors, in topological order."""
    ancestors: Graph = {}

    def visit_node(node_id: str) -> None:
        if node_id not in ancestors:
            for source_id, _ in filter(is_link, graph[node_id]["inputs"].values()):
                visit_node(source_id)
            ancestors[node_id] = graph[node_id]

    for node_id in node_ids:
        visit_node(node_id)
    return ancestors


def iter_file_inputs(
    node: Mapping[str, Any], object_info: ObjectInfo
) -> Iterator[tuple[Widget, str]]:
    """Yield each combo whose value is a filename, with that filename."""
    for name, widget in get_widgets(node, object_info).items():
        value = node["inputs"].get(name)
        if widget.type == "COMBO" and isinstance(value, str) and PurePosixPath(value).suffix:
            yield widget, value


def find_missing_dependencies(
    node: Mapping[str, Any], object_info: ObjectInfo, *, shares_inputs: bool = False
) -> Iterator[str]:
    """Describe the node class, models or input files that a server lacks."""
    if node["class_type"] not in object_info:
        yield f"the node {node['class_type']}. Install its pack."
        return
    for widget, filename in iter_file_inputs(node, object_info):
        if widget.accepts_upload and shares_inputs:
            continue
        # Loaders list neither subdirectories nor annotated names such as "a.png [output]".
        is_listable = not (widget.accepts_upload and ("/" in filename or filename.endswith("]")))
        if is_listable and filename not in widget.choices:
            hint = suggest_match(filename, map(str, widget.choices))
            yield f"{filename}, the {widget.name} of {node['class_type']}.{hint}"


def suggest_match(value: str, candidates: Iterable[str]) -> str:
    matches = difflib.get_close_matches(value, list(candidates), n=1, cutoff=0.7)
    return f" Did you mean {matches[0]}?" if matches else ""
