"""`temporal-id queue`: runs a workflow once for each row of a table, on ComfyUI servers."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from ..batch.client import CONNECTION_ERRORS, Client, parse_server_url
from ..batch.jobs import Job, build_single_job, check_dependencies, read_jobs
from ..batch.parts import check_splittable, download_inputs, split_job
from ..batch.results import ResultStore, format_result
from ..batch.runner import BatchRunner, get_prompt_id
from ..batch.workflow import Workflow

_MAX_RESULTS_SHOWN = 10


def run(args: Namespace) -> str:
    if not args.timeout > 0:
        raise ValueError(f"--patience is {args.timeout:g}. Give a number of seconds above 0.")
    try:
        return asyncio.run(_run_batch(args))
    except KeyboardInterrupt:
        sys.exit("temporal-id: interrupted. Servers finish their rows; run it again to resume.")


async def _run_batch(args: Namespace) -> str:
    urls = dict.fromkeys(map(parse_server_url, args.server or ["127.0.0.1:8188"]))
    timeout = aiohttp.ClientTimeout(sock_connect=min(args.timeout, 10), sock_read=args.timeout)
    async with aiohttp.ClientSession(timeout=timeout) as session:
        clients = [Client(url, session, args.timeout) for url in urls]
        clients = await _filter_reachable(clients, Client.load_object_info)
        workflow = Workflow(args.workflow, clients[0].object_info)
        jobs = _load_jobs(args, workflow, clients)

        graphs = [job.graph for job in jobs]
        clients = await _filter_reachable(clients, lambda client: client.load_file_versions(graphs))
        source = args.jobs or args.workflow
        store = ResultStore(args.output or source.with_name(f"{source.stem}-results"))
        pending = _list_pending(jobs, store, clients)
        # A split job's input files are downloaded here, and uploaded to each server.
        with TemporaryDirectory() as directory:
            parts = await _split_jobs(pending, args.part_count, clients, Path(directory))
            if args.check:
                return "\n".join(_format_status(job, clients[0], store) for job in jobs)

            # An unwritable directory must fail before any job runs.
            store.write_summary(jobs)
            try:
                if parts:
                    await _run_parts(parts, store, clients, args.timeout)
                else:
                    await BatchRunner(pending, store, args.timeout).run_jobs(clients)
            finally:
                _update_summary(jobs, store)
    return _summarize_batch(jobs, store)


def _load_jobs(args: Namespace, workflow: Workflow, clients: Sequence[Client]) -> list[Job]:
    object_infos = {client.name: client.object_info for client in clients}
    is_split = args.part_count > 1
    if args.jobs:
        return read_jobs(args.jobs, workflow, object_infos, args.encoding, shares_inputs=is_split)
    jobs = [build_single_job(workflow, args.workflow.stem)]
    check_dependencies(jobs, object_infos, shares_inputs=is_split)
    return jobs


def _list_pending(jobs: Sequence[Job], store: ResultStore, clients: Sequence[Client]) -> list[Job]:
    """Return the jobs that have no result, or one made with files that have since changed."""
    for job in jobs:
        for client in clients:
            versions = client.get_file_versions(job.graph.values())
            store.check_file_versions(job, client.name, versions)
    return [job for job in jobs if not store.load_result(job).files]


async def _split_jobs(
    jobs: Sequence[Job], part_count: int, clients: Sequence[Client], directory: Path
) -> list[Job]:
    if part_count == 1:
        return []
    for job in jobs:
        check_splittable(job, clients)
    inputs = await download_inputs(jobs, clients, directory)
    return [part for job in jobs for part in split_job(job, part_count, inputs, clients[0])]


async def _run_parts(
    parts: Sequence[Job], store: ResultStore, clients: Sequence[Client], timeout: float
) -> None:
    # Imported lazily: it loads PyTorch, which no other batch needs.
    from ..batch.joiner import FilmJoiner

    store.part_store.create_directories()
    pending = _list_pending(parts, store.part_store, clients)
    joiner = FilmJoiner(parts, store, clients)
    # An earlier run may have stopped between a film's last part and its join.
    for part in parts:
        await joiner.update_film(part)
    await BatchRunner(pending, store.part_store, timeout, joiner.update_film).run_jobs(clients)


async def _filter_reachable(
    clients: Sequence[Client], request: Callable[[Client], Awaitable[None]]
) -> list[Client]:
    """Run `request` on each client concurrently, and return those whose server responded."""

    async def try_request(client: Client) -> Client | None:
        try:
            await request(client)
        except CONNECTION_ERRORS as error:
            print(f"{client.name} does not respond ({type(error).__name__}).", file=sys.stderr)
            return None
        return client

    if reachable := list(filter(None, await asyncio.gather(*map(try_request, clients)))):
        return reachable
    raise ValueError("No server responds. Start ComfyUI, or give its address with --server.")


def _format_status(job: Job, client: Client, store: ResultStore) -> str:
    result = store.load_result(job)
    expected_path = store.get_output_path(job, get_prompt_id(job, client), 0, "")
    return f"{Path(next(iter(result.files), expected_path)).stem}: {result.status}"


def _update_summary(jobs: Sequence[Job], store: ResultStore) -> None:
    try:
        store.write_summary(jobs)
    except PermissionError:
        # Excel locks the files that it has open.
        message = "is locked and out of date. Close it, and run the command again."
        print(store.summary_path, message, file=sys.stderr)


def _summarize_batch(jobs: Sequence[Job], store: ResultStore) -> str:
    """Return the summary, or raise it as a ValueError if any job is unfinished."""
    rows = store.rank_results(jobs)
    done_count = sum(bool(result.files) for _, result in rows)
    lines = [f"{done_count} of {len(rows)} rows are done. Worst first, from {store.summary_path}:"]
    lines += [format_result(*row) for row in rows[:_MAX_RESULTS_SHOWN]]
    if done_count < len(rows):
        raise ValueError("\n  ".join(lines) + "\nRun the command again to retry the others.")
    return "\n  ".join(lines)
