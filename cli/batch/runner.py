"""Distributes jobs among servers, and runs each: upload, execute, download, score."""

import asyncio
import json
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tqdm import tqdm

from .client import (
    CONNECTION_ERRORS,
    Client,
    JobCancelledError,
    JobError,
    OutputMissingError,
    ProgressCallback,
)
from .jobs import Job, compute_key
from .object_info import Graph, is_link
from .outputs import (
    OutputFile,
    Plan,
    add_plan_node,
    find_samplers,
    is_video,
    list_output_files,
    read_plan,
)
from .results import Result, ResultStore, format_result, parse_scores
from .workflow_converter import to_editor

# A job that crashes servers must not reach all of them.
_MAX_ATTEMPTS = 2
_POLL_INTERVAL = 0.25
_IDENTITY_OUTPUT_SLOTS = {"TemporalIDEncode": 0, "TemporalIDLoadBank": 1}


class BatchRunner:
    """Each server takes the next pending job when it becomes free. `on_result` follows each."""

    def __init__(
        self,
        jobs: Sequence[Job],
        store: ResultStore,
        timeout: float,
        on_result: Callable[[Job], Awaitable[None]] | None = None,
    ) -> None:
        self._store, self._timeout, self._on_result = store, timeout, on_result
        self._pending = {job.key: job for job in jobs}
        self._active_keys: set[str] = set()
        # For each attempt, the client on which the job failed, or None after a connection error.
        self._attempts: defaultdict[str, list[Client | None]] = defaultdict(list)

    async def run_jobs(self, clients: Sequence[Client]) -> None:
        # Bars appear only on a terminal.
        create_bar = partial(tqdm, disable=None, leave=False)
        with ExitStack() as stack:
            self._job_bar = stack.enter_context(create_bar(total=len(self._pending), unit="job"))
            self._step_bars = {
                client: stack.enter_context(create_bar(desc=client.name, total=1, unit="step"))
                for client in clients
            }
            resumed_jobs = [await self._claim_submitted_jobs(client) for client in clients]
            await asyncio.gather(*map(self._run_worker, clients, resumed_jobs))

    async def _claim_submitted_jobs(self, client: Client) -> list[Job]:
        """Claim the jobs that an interrupted batch left running or finished on the server."""
        with suppress(*CONNECTION_ERRORS):
            queued = await client.get_queued_ids()
            ids = {key: get_prompt_id(job, client) for key, job in self._pending.items()}
            keys = [key for key, i in ids.items() if i in queued or await client.has_succeeded(i)]
            return list(map(self._claim_job, keys))
        return []

    def _claim_job(self, key: str) -> Job:
        self._active_keys.add(key)
        return self._pending.pop(key)

    def _find_next_key(self, client: Client) -> str | None:
        return next((key for key in self._pending if client not in self._attempts[key]), None)

    async def _run_worker(self, client: Client, resumed_jobs: list[Job]) -> None:
        for job in resumed_jobs:
            await self._attempt_job(client, job)
        last_activity_time = time.monotonic()
        # An active job may become pending again, and an unreachable server may recover.
        while self._active_keys or self._find_next_key(client):
            if self._find_next_key(client) and await client.is_reachable():
                if key := self._find_next_key(client):
                    await self._attempt_job(client, self._claim_job(key))
                last_activity_time = time.monotonic()
                continue
            if self._active_keys:
                last_activity_time = time.monotonic()
            elif time.monotonic() - last_activity_time > self._timeout:
                return
            await asyncio.sleep(_POLL_INTERVAL)

    async def _attempt_job(self, client: Client, job: Job) -> None:
        attempts, may_retry, bar = self._attempts[job.key], False, self._step_bars[client]
        bar.reset()
        bar.set_description_str(f"{client.name}, {job.label.lower()}")

        def show_progress(step: int, step_count: int) -> None:
            bar.total = step_count
            bar.update(step - bar.n)

        try:
            result = await _run_job(job, client, self._store, show_progress)
        except JobError as error:
            result = Result(client.name, problem=str(error))
            attempts.append(client)
            may_retry = not isinstance(error, JobCancelledError)
        except CONNECTION_ERRORS:
            result = Result(client.name, problem="The server stopped responding.")
            attempts.append(None)
            may_retry = True
        self._store.save_result(job, result)
        self._job_bar.update(bool(result.files))
        tqdm.write(format_result(job, result), file=sys.stderr)
        self._active_keys.remove(job.key)
        if may_retry and len(attempts) < _MAX_ATTEMPTS:
            self._pending[job.key] = job
        if self._on_result:
            await self._on_result(job)


def get_prompt_id(job: Job, client: Client) -> str:
    """Return a deterministic id, by which a later batch finds the job on the server."""
    versions = client.get_file_versions(job.graph.values())
    return compute_key([job.key, versions]) if versions else job.key


async def _run_job(
    job: Job, client: Client, store: ResultStore, on_progress: ProgressCallback
) -> Result:
    prompt_id, graph = get_prompt_id(job, client), _add_file_versions(job.graph, client)
    workflow = to_editor((job.part.film if job.part else job).graph, client.object_info)
    extra_data = {"extra_pnginfo": {"workflow": workflow}}
    # `_add_file_versions` changes node ids, and keeps their order.
    original_ids = dict(zip(graph, job.graph, strict=True))
    if job.part or _find_cast(graph):
        graph = add_plan_node(graph, client.object_info)

    async def generate_files(tag: str) -> tuple[list[str], list[OutputFile], Plan | None]:
        tagged = _tag_filename_prefixes(graph, tag)
        outputs = await client.run_prompt(prompt_id, tagged, on_progress, extra_data=extra_data)
        saved, plan = list_output_files(graph, outputs, client.object_info), read_plan(outputs)
        is_empty_part = job.part is not None and plan is None
        if not (saved or is_empty_part):
            await client.delete_history(prompt_id)
            raise JobError("The workflow saved no file. Add a Save Video node.")
        names = []
        for index, (_, file) in enumerate(saved):
            path = store.get_output_path(job, prompt_id, index, file["filename"])
            await client.download_file(file, path)
            names.append(path.name)
        if job.part:
            # A part's last file is this manifest, so an empty part has a result too.
            manifest = {"plan": plan, "node_ids": [original_ids[key] for key, _ in saved]}
            names.append(store.save_plan(job, prompt_id, manifest).name)
        return names, [file for _, file in saved], plan

    for upload in job.uploads:
        await client.upload_file(upload)
    try:
        names, files, plan = await generate_files(prompt_id[:8])
    except OutputMissingError:
        # With the same prefix, ComfyUI's cache would return the deleted file's name again.
        await client.delete_history(prompt_id)
        names, files, plan = await generate_files(uuid.uuid4().hex[:8])
    result = Result(client.name, names, file_versions=client.get_file_versions(job.graph.values()))
    if not files:
        return result
    try:
        scores = await _score_video(prompt_id, graph, files[0], plan, client, on_progress)
    except (JobError, *CONNECTION_ERRORS) as error:
        return replace(result, problem=f"Not scored. {error}")
    return replace(result, **scores)


def _add_file_versions(graph: Graph, client: Client) -> Graph:
    """Make the server load a file again after it has been replaced under the same name.

    ComfyUI caches outputs by a node's inputs, including undeclared ones that it never passes on.
    Load LoRA also keeps its file in the node object, which is cached by the node's id.
    """
    node_ids: dict[str, str] = {}
    versioned: Graph = {}
    for node_id, node in graph.items():
        inputs = {
            name: [node_ids[value[0]], value[1]] if is_link(value) else value
            for name, value in node["inputs"].items()
        }
        node_ids[node_id] = node_id
        if versions := client.get_file_versions([node]):
            inputs["temporal_id_file_version"] = version = compute_key(versions)[:8]
            node_ids[node_id] += f"-{version}"
        versioned[node_ids[node_id]] = node | {"inputs": inputs}
    return versioned


def _tag_filename_prefixes(graph: Graph, tag: str) -> Graph:
    """Give each job its own prefix, since ComfyUI reuses the numbers of deleted files."""
    tagged = dict(graph)
    for key, node in graph.items():
        if isinstance(prefix := node["inputs"].get("filename_prefix"), str):
            tagged[key] = node | {"inputs": node["inputs"] | {"filename_prefix": f"{prefix}-{tag}"}}
    return tagged


def _find_cast(graph: Graph) -> Any:
    """Return the link to the last sampler's `cast` input, if it has one."""
    return next((graph[key]["inputs"].get("cast") for key in reversed(find_samplers(graph))), None)


def _build_subject_inputs(graph: Graph, plan: Plan | None) -> dict[str, Any]:
    """Return the inputs that tell Identity Report whom to look for, or none."""
    if plan and (cast := _find_cast(graph)):
        has_characters = any(shot["characters"] for shot in plan["shots"])
        return {"cast": cast, "plan": json.dumps(plan)} if has_characters else {}
    links = ([key, _IDENTITY_OUTPUT_SLOTS.get(node["class_type"])] for key, node in graph.items())
    return next(({"identity": link} for link in links if link[1] is not None), {})


async def _score_video(
    prompt_id: str,
    graph: Graph,
    file: OutputFile,
    plan: Plan | None,
    client: Client,
    on_progress: ProgressCallback,
) -> dict[str, Any]:
    """Run Identity Report as a separate prompt, so that its failure does not lose the video."""
    subject_inputs = _build_subject_inputs(graph, plan)
    if not subject_inputs or not is_video(file["filename"]):
        return {}
    name = "/".join(filter(None, (file["subfolder"], file["filename"])))
    # Without the rest of the graph, ComfyUI would evict the loaded models.
    graph = graph | {
        "scored": {"class_type": "LoadVideo", "inputs": {"file": f"{name} [output]"}},
        "score": {
            "class_type": "TemporalIDReport",
            "inputs": subject_inputs | {"video": ["scored", 0]},
        },
    }
    outputs = await client.run_prompt(
        compute_key([prompt_id, name]), graph, on_progress, partial_execution_targets=["score"]
    )
    return parse_scores(outputs["score"]["text"][0])
