"""`--parts`: divides each job's film among the servers, by the sampler's `part` input."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from .client import CONNECTION_ERRORS, Client, OutputMissingError
from .jobs import Job, Part, compute_key, hash_graph
from .object_info import Graph, get_ancestors, get_widgets, is_link, iter_file_inputs
from .outputs import find_samplers
from .uploads import Upload, find_upload
from .workflow import Target


def check_splittable(job: Job, clients: Sequence[Client]) -> None:
    sampler_ids = find_samplers(job.graph)
    if len(sampler_ids) != 1:
        found = f"the nodes {', '.join(sampler_ids)}" if sampler_ids else "none"
        raise ValueError(
            f"--parts needs a workflow with exactly one Long Video Sampler, but it has {found}. "
            "Run each sampler as a workflow of its own, or omit --parts."
        )
    sampler = job.graph[sampler_ids[0]]
    if sampler["inputs"].get("part"):
        raise ValueError(f"{job.label} sets the sampler's part input. Clear it, or omit --parts.")
    for client in clients:
        # A server ignores an input that it does not know, and would generate the whole film.
        if "part" not in get_widgets(sampler, client.object_info):
            raise ValueError(f"The sampler on {client.name} has no part input. Update its pack.")


async def download_inputs(
    jobs: Sequence[Job], clients: Sequence[Client], directory: Path
) -> dict[str, Upload]:
    """Fetch the input files that the workflow itself names, from the first server that has each.

    Another server may lack such a file, or have a different one under the same name.
    """
    uploads: dict[str, Upload] = {}
    for job in jobs:
        table_files = {upload.server_path for upload in job.uploads}
        for node in job.graph.values():
            for widget, name in iter_file_inputs(node, clients[0].object_info):
                if widget.accepts_upload and name not in uploads and name not in table_files:
                    # A name may end with its directory's type, as in "a.png [output]".
                    suffix = re.sub(r"[^.\w].*", "", PurePosixPath(name).suffix)
                    path = directory / f"{len(uploads)}{suffix}"
                    await _download_input(name, clients, path)
                    try:
                        is_image = "image_upload" in widget.options
                        uploads[name] = find_upload(path.name, directory, is_image)
                    except ValueError as error:
                        raise ValueError(f"The workflow's input is {name}, {error}") from error
    return uploads


async def _download_input(name: str, clients: Sequence[Client], path: Path) -> None:
    source = PurePosixPath(name)
    file = {"type": "input", "subfolder": str(source.parent), "filename": source.name}
    for client in clients:
        with suppress(OutputMissingError, *CONNECTION_ERRORS):
            await client.download_file(file, path)
            return
    raise ValueError(f"No server has the workflow's input file {name}. Upload it to one of them.")


def split_job(job: Job, part_count: int, inputs: Mapping[str, Upload], client: Client) -> list[Job]:
    """Return a job for each part. Seeds and prompt choices are already drawn, so all share them."""
    graph, uploads = dict(job.graph), list(job.uploads)
    for node_id, node in job.graph.items():
        for widget, name in iter_file_inputs(node, client.object_info):
            if widget.accepts_upload and name in inputs:
                Target(node_id, widget.name, widget).set_value(graph, inputs[name].server_path)
                uploads.append(inputs[name])
    (sampler_id,) = find_samplers(graph)
    target = Target(sampler_id, "part", get_widgets(graph[sampler_id], client.object_info)["part"])
    parts = []
    for index in range(part_count):
        # Outputs that do not depend on the sampler are made once, with the first part.
        part_graph = _select_branch(graph, sampler_id) if index else dict(graph)
        target.set_value(part_graph, f"{index + 1}/{part_count}")
        key, part = compute_key([job.key, hash_graph(part_graph)]), Part(job, index, part_count)
        parts.append(job._replace(graph=part_graph, key=key, uploads=uploads, part=part))
    return parts


def _select_branch(graph: Graph, node_id: str) -> Graph:
    """Return the node, its descendants, and the ancestors of all those."""
    descendants = {node_id}
    for key, node in graph.items():
        if any(link[0] in descendants for link in filter(is_link, node["inputs"].values())):
            descendants.add(key)
    branch = get_ancestors(graph, descendants)
    return {key: node for key, node in graph.items() if key in branch}
