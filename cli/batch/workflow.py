"""Loads a workflow file, and resolves column names to its inputs."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from .object_info import (
    SEED_INPUTS,
    Graph,
    ObjectInfo,
    Widget,
    get_ancestors,
    get_widgets,
    is_link,
    suggest_match,
)
from .table import SECONDS_PER_UNIT
from .workflow_converter import to_api

LONG_VIDEO_SAMPLERS = ("TemporalIDSampler", "TemporalIDSamplerCustom")
_TEXT_INPUTS = ("text", "prompt", "shots")
_SWITCH_INPUTS = ("on_false", "on_true")
_NOTE_COLUMNS = "name id status note notes comment comments remark remarks".split()
_ROLES = {
    name: role
    for role, names in {
        "picture": "picture image photo reference",
        "positive": "prompt positive positiveprompt",
        "negative": "negative negativeprompt",
        "seed": "seed",
        "length": "length seconds duration",
    }.items()
    for name in names.split()
}
_UNIT = re.compile(r"[(\[]([^()\[\]]*)[)\]]$")
# By widget name. A unit in a column name is never ignored.
_UNITS = {"seconds": [*SECONDS_PER_UNIT], "length": ["frames"], "width": ["px"], "height": ["px"]}


class Target(NamedTuple):
    """An input to set. On a primitive, `widget` has the name of the input that it feeds."""

    node_id: str
    input_name: str
    widget: Widget

    def get_value(self, graph: Graph) -> Any:
        return graph[self.node_id]["inputs"].get(self.input_name)

    def set_value(self, graph: Graph, value: Any) -> None:
        """Replace the node with a copy, since graphs share their nodes."""
        node = graph[self.node_id]
        graph[self.node_id] = node | {"inputs": node["inputs"] | {self.input_name: value}}


class Column(NamedTuple):
    targets: list[Target]
    unit: str
    is_seed: bool

    @property
    def widget(self) -> Widget:
        return self.targets[0].widget


def normalize_name(name: str) -> str:
    """Remove case, spaces, underscores and a trailing unit in brackets."""
    return re.sub(r"[\s_-]+", "", _UNIT.sub("", _fold_case(name)))


def _fold_case(name: str) -> str:
    return normalize("NFKC", name).strip().casefold()


def _parse_javascript_number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _load_graph(path: Path, object_info: ObjectInfo) -> Graph:
    content = json.loads(path.read_bytes(), parse_float=_parse_javascript_number)
    nodes = to_api(content, object_info) if "nodes" in content else content
    graph = {
        node_id: {
            "class_type": node["class_type"],
            "inputs": {str(name): value for name, value in node["inputs"].items()},
            "_meta": {"title": str(node.get("_meta", {}).get("title") or node["class_type"])},
        }
        for node_id, node in nodes.items()
    }

    def is_output(node: dict[str, Any]) -> bool:
        if node["class_type"] in object_info:
            return bool(object_info[node["class_type"]]["output_node"])
        # Notes and labels exist only in the editor, and have no linked inputs.
        return any(map(is_link, node["inputs"].values()))

    return get_ancestors(graph, [node_id for node_id, node in graph.items() if is_output(node)])


class Workflow:
    def __init__(self, path: Path, object_info: ObjectInfo) -> None:
        try:
            self.graph = _load_graph(path, object_info)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"{path} cannot be read as a workflow ({type(error).__name__}: {error}). "
                "Open it in ComfyUI, and choose File > Export (API)."
            ) from error
        if missing := {node["class_type"] for node in self.graph.values()} - object_info.keys():
            raise ValueError(
                f"The server lacks nodes that {path} uses: {', '.join(sorted(map(str, missing)))}. "
                "Install their packs. If only the editor has them, choose File > Export (API)."
            )
        if not self.graph:
            raise ValueError(f"{path} has no output node. Add a Save Video node.")
        self._widgets = {key: get_widgets(node, object_info) for key, node in self.graph.items()}
        self._targets_by_label: dict[str, list[Target]] = {}
        for label, target in self._iter_labels():
            self._targets_by_label.setdefault(normalize_name(label), []).append(target)
        self.seeds = self._find_inputs(self.graph, *SEED_INPUTS)
        dynamic = [t for _, t in self._iter_labels() if t.widget.options.get("dynamicPrompts")]
        texts = self._find_prompts("positive") + self._find_prompts("negative")
        self.dynamic_prompts = _deduplicate_targets(dynamic + texts)

    def is_column_name(self, name: str) -> bool:
        name = normalize_name(name)
        return name == "name" or name in _ROLES or name in self._targets_by_label

    def resolve_columns(self, names: list[str], errors: list[str]) -> dict[str, Column]:
        """Return the columns that set inputs, and append to `errors` for the invalid ones."""
        has_prompt = any(_ROLES.get(normalize_name(name)) == "positive" for name in names)
        # Without a prompt column, a description is probably meant as the prompt.
        note_columns = _NOTE_COLUMNS + ["description"] * has_prompt
        columns: dict[str, Column] = {}
        names_by_label: dict[str, str] = {}
        for name in names:
            if name.startswith("#") or normalize_name(name) in note_columns:
                continue
            try:
                targets = self.find_targets(name)
                columns[name] = Column(targets, _parse_unit(name, targets), targets == self.seeds)
            except ValueError as error:
                errors.append(f'The column "{name}" {error}')
                continue
            for label in map(self._format_label, targets):
                if (other := names_by_label.setdefault(label, name)) != name:
                    errors.append(f'The columns "{other}" and "{name}" both set {label}.')
        return columns

    def find_targets(self, name: str) -> list[Target]:
        """Return the inputs that a column sets. An error completes 'The column "name" …'."""
        role = _ROLES.get(normalize_name(name))
        targets = self._find_by_role(role) if role else []
        # A subgraph input is copied to each node that it feeds, so equal texts are one prompt.
        is_one_text = len({str(target.get_value(self.graph)) for target in targets}) == 1
        if targets and (role in ("seed", "length") or (role != "picture" and is_one_text)):
            return targets
        targets = targets or _deduplicate_targets(
            self._targets_by_label.get(normalize_name(name), [])
        )
        if len(targets) > 1:
            labels = " or ".join(map(self._format_label, targets))
            raise ValueError(f"could mean {labels}. Rename it to one of those.")
        if not targets:
            known_names = [*_ROLES, "name", *dict(self._iter_labels())]
            raise ValueError(
                f"is no input of the workflow.{'' if role else suggest_match(name, known_names)} "
                "Rename it (to prompt, for example), or start its name with # to keep it as a note."
            )
        return targets

    def _format_label(self, target: Target) -> str:
        titles = [node["_meta"]["title"] for node in self.graph.values()]
        title = self.graph[target.node_id]["_meta"]["title"]
        return f'"{title if titles.count(title) == 1 else target.node_id}.{target.input_name}"'

    def _iter_labels(self) -> Iterator[tuple[str, Target]]:
        for node_id, node in self.graph.items():
            for name in self._widgets[node_id]:
                target = self._get_target(node_id, name)
                yield name, target
                for prefix in (node["_meta"]["title"], node["class_type"], node_id):
                    yield f"{prefix}.{name}", target
                if len(self._widgets[node_id]) == 1:
                    yield node["_meta"]["title"], target

    def _get_target(self, node_id: str, name: str) -> Target:
        """Redirect an input that a primitive feeds to the primitive, for all its consumers."""
        value = self.graph[node_id]["inputs"].get(name)
        is_primitive = is_link(value) and self.graph[value[0]]["class_type"].startswith("Primitive")
        if is_primitive and "value" in self._widgets[value[0]]:
            target = self._get_target(value[0], "value")
            return target._replace(widget=target.widget._replace(name=name))
        return Target(node_id, name, self._widgets[node_id][name])

    def _find_nodes(self, *class_types: str) -> list[str]:
        return [key for key, node in self.graph.items() if node["class_type"] in class_types]

    def _find_inputs(self, node_ids: Iterable[str], *names: str) -> list[Target]:
        inputs = [(key, name) for key in node_ids for name in names if name in self._widgets[key]]
        return _deduplicate_targets(self._get_target(node_id, name) for node_id, name in inputs)

    def _find_by_role(self, role: str) -> list[Target]:
        if role == "seed":
            return self.seeds
        if role == "length":
            return self._find_inputs(self._find_nodes(*LONG_VIDEO_SAMPLERS), "seconds")
        if role == "picture":
            loaders = self._find_nodes("LoadImage")
            encoded = get_ancestors(self.graph, self._find_nodes("TemporalIDEncode"))
            return self._find_inputs([key for key in loaders if key in encoded] or loaders, "image")
        return self._find_prompts(role)

    def _find_prompts(self, role: str) -> list[Target]:
        """Trace each sampler's positive or negative conditioning to its literal texts."""
        text_names = (f"{role}_prompt", *_TEXT_INPUTS)
        # A schedule replaces the positive's text.
        link_names = ("prompts",) * (role == "positive") + (role, "guider", "conditioning")

        def trace_conditioning(node_id: str) -> Iterator[Target]:
            inputs = self.graph[node_id]["inputs"]
            if names := [name for name in text_names if name in self._widgets[node_id]]:
                yield from self._trace_text(node_id, names[0], self._widgets[node_id][names[0]])
                return
            links = [inputs[name] for name in link_names if is_link(inputs.get(name))][:1]
            for source_id, _ in links or filter(is_link, map(inputs.get, _SWITCH_INPUTS)):
                yield from trace_conditioning(source_id)

        samplers = [key for key, node in self.graph.items() if "latent_image" in node["inputs"]]
        targets = [target for node_id in samplers for target in trace_conditioning(node_id)]
        # A zeroed negative is derived from the positive's text.
        excluded = [t[:2] for t in self._find_prompts("positive")] if role == "negative" else []
        return _deduplicate_targets(target for target in targets if target[:2] not in excluded)

    def _trace_text(self, node_id: str, name: str, widget: Widget) -> Iterator[Target]:
        """Follow a text input through primitives, switches, previews and prompt enhancers."""
        value = self.graph[node_id]["inputs"].get(name)
        source_names = []
        if is_link(value):
            inputs, widgets = self.graph[value[0]]["inputs"], self._widgets[value[0]].values()
            source_names = (
                [key for key in _TEXT_INPUTS if key in inputs][:1]
                or [key for key in (*_SWITCH_INPUTS, "value", "source") if key in inputs]
                or [other.name for other in widgets if other.options.get("multiline")]
            )
        for source_name in source_names:
            yield from self._trace_text(value[0], source_name, widget)
        if not source_names:
            yield Target(node_id, name, widget)


def _parse_unit(column_name: str, targets: list[Target]) -> str:
    if not (match := _UNIT.search(_fold_case(column_name))):
        return "s"
    unit, supported = match[1].strip(" .").removeprefix("in "), _UNITS.get(targets[0].widget.name)
    if unit not in (supported or ()):
        hint = f"Use one of: {', '.join(supported)}." if supported else "Remove it."
        raise ValueError(f"has the unit {match[0]}, which its input does not support. {hint}")
    return unit


def _deduplicate_targets(targets: Iterable[Target]) -> list[Target]:
    return list({(target.node_id, target.input_name): target for target in targets}.values())
