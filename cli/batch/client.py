"""A client for one ComfyUI server's HTTP and WebSocket API."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
from yarl import URL

from .object_info import Graph, ObjectInfo, iter_file_inputs
from .outputs import OutputFile, Outputs
from .uploads import READ_ERRORS, SUBFOLDER, Upload, copy_without_metadata

CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError)
_PROBE_TIMEOUT = 10

type ProgressCallback = Callable[[int, int], None]


class JobError(Exception):
    """A job failed on a server that still responds."""


class JobCancelledError(JobError):
    pass


class OutputMissingError(JobError):
    pass


def parse_server_url(text: str) -> URL:
    url = URL(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError(f'--server is "{text}". Write it as http://127.0.0.1:8188.')
    return url.with_path(url.path.rstrip("/") + "/")


class Client:
    def __init__(self, url: URL, session: aiohttp.ClientSession, timeout: float) -> None:
        # The name is printed and saved, so it omits the password.
        self.name = str(url.with_user(None)).rstrip("/")
        self.object_info: ObjectInfo = {}
        self._url, self._session, self._timeout = url, session, timeout
        self._uploaded_names: set[str] = set()
        self._file_versions: dict[str, str] = {}

    async def _request(self, route: str, body: Any = None) -> Any:
        method = "GET" if body is None else "POST"
        async with self._session.request(method, self._url / "api" / route, json=body) as response:
            # A rejected graph's response lists its validation errors.
            if (route, response.status) != ("prompt", 400):
                response.raise_for_status()
            return await response.json(content_type=None) if body else await response.json()

    async def load_object_info(self) -> None:
        self.object_info = await self._request("object_info")

    async def load_file_versions(self, graphs: Iterable[Graph]) -> None:
        """Record the size and modification time of each server file that the graphs name."""
        model_versions: dict[str, str] = {}
        for directory in await self._request("experiment/models"):
            for file in await self._request(f"experiment/models/{directory['name']}"):
                name = file["name"].replace("\\", "/")
                version = f"{file['size']}@{file['modified']};"
                model_versions[name] = model_versions.get(name, "") + version
        nodes = {id(node): node for graph in graphs for node in graph.values()}.values()
        inputs = (pair for node in nodes for pair in iter_file_inputs(node, self.object_info))
        for name, widget in {name: widget for widget, name in inputs}.items():
            if widget.accepts_upload and not name.startswith(f"{SUBFOLDER}/"):
                version = await self._get_etag("input", name)
            elif widget.name == "bank_name" and name.startswith("output/"):
                version = await self._get_etag("output", "banks" + name.removeprefix("output"))
            else:
                version = model_versions.get(name.replace("\\", "/"), "")
            self._file_versions[name] = version

    async def _get_etag(self, directory_type: str, name: str) -> str:
        path = PurePosixPath(name)
        query = {"type": directory_type, "subfolder": str(path.parent), "filename": path.name}
        async with self._session.head(self._url / "api/view", params=query) as response:
            return response.headers.get("ETag", "")

    def get_file_versions(self, nodes: Iterable[Mapping[str, Any]]) -> dict[str, str]:
        """Return the known versions of the server files that `nodes` name."""
        names = (v for node in nodes for v in node["inputs"].values() if isinstance(v, str))
        return {name: version for name in names if (version := self._file_versions.get(name))}

    async def get_queued_ids(self) -> set[str]:
        queue = await self._request("queue")
        return {item[1] for item in queue["queue_running"] + queue["queue_pending"]}

    async def is_reachable(self) -> bool:
        try:
            await asyncio.wait_for(self.get_queued_ids(), _PROBE_TIMEOUT)
        except CONNECTION_ERRORS:
            return False
        return True

    async def _get_history(self, prompt_id: str) -> Any:
        return (await self._request(f"history/{prompt_id}")).get(prompt_id)

    async def has_succeeded(self, prompt_id: str) -> bool:
        entry = await self._get_history(prompt_id)
        return entry is not None and entry["status"]["status_str"] == "success"

    async def delete_history(self, prompt_id: str) -> None:
        await self._request("history", {"delete": [prompt_id]})

    async def upload_file(self, upload: Upload) -> None:
        if upload.name in self._uploaded_names:
            return
        with TemporaryDirectory() as directory:
            path = Path(directory, upload.name)
            try:
                await asyncio.to_thread(copy_without_metadata, upload, path)
            except (ValueError, *READ_ERRORS) as error:
                raise JobError(f"Cannot remove the metadata of {upload.path}: {error}.") from error
            with path.open("rb") as file:
                form = aiohttp.FormData({"subfolder": SUBFOLDER, "overwrite": "true"})
                form.add_field("image", file, filename=upload.name)
                async with self._session.post(self._url / "api/upload/image", data=form) as reply:
                    if reply.status == 413:
                        raise JobError(f"{upload.path} exceeds the server's --max-upload-size.")
                    reply.raise_for_status()
        self._uploaded_names.add(upload.name)

    async def run_prompt(
        self, prompt_id: str, graph: Graph, on_progress: ProgressCallback, **fields: Any
    ) -> Outputs:
        """Queue `graph` with further /prompt `fields`, unless the server has `prompt_id`."""
        # Progress goes to the client that queued the prompt, so a later process needs the same id.
        url = (self._url / "api/ws").with_query(clientId=prompt_id)
        async with self._session.ws_connect(url, heartbeat=self._timeout, max_msg_size=0) as socket:
            if not (
                prompt_id in await self.get_queued_ids() or await self.has_succeeded(prompt_id)
            ):
                await self._submit_prompt(prompt_id, {"prompt": graph, **fields})
            while prompt_id in await self.get_queued_ids():
                await _wait_for_queue_change(socket, on_progress)
        return _get_outputs(await self._get_history(prompt_id))

    async def _submit_prompt(self, prompt_id: str, body: dict[str, Any]) -> None:
        await self.delete_history(prompt_id)
        ids = {"prompt_id": prompt_id, "client_id": prompt_id}
        response = await self._request("prompt", body | ids)
        errors = [
            f"{node['class_type']}: {error['message']}: {error['details']}"
            for node in response["node_errors"].values()
            for error in node["errors"]
        ]
        if "error" in response:
            raise JobError(" ".join(errors) or response["error"]["message"])
        if errors:
            # ComfyUI would run the valid outputs, and report success.
            await self._request("queue", {"delete": [prompt_id]})
            await self._request("interrupt", {"prompt_id": prompt_id})
            raise JobError(" ".join(errors))

    async def download_file(self, file: OutputFile, path: Path) -> None:
        query = {field: file[field] for field in ("filename", "subfolder", "type")}
        partial_path = path.with_name(path.name + ".part")
        async with self._session.get(self._url / "api/view", params=query) as response:
            if response.status == 404:
                raise OutputMissingError(f"{file['filename']} was deleted from the server.")
            response.raise_for_status()
            with partial_path.open("wb") as stream:
                async for block in response.content.iter_any():
                    stream.write(block)
        partial_path.replace(path)


async def _wait_for_queue_change(
    socket: aiohttp.ClientWebSocketResponse, on_progress: ProgressCallback
) -> None:
    async for message in socket:
        if message.type != aiohttp.WSMsgType.TEXT:
            continue
        event = message.json()
        if event["type"] == "status":
            return
        if event["type"] == "progress":
            on_progress(event["data"]["value"], event["data"]["max"])
    raise aiohttp.ServerDisconnectedError


def _get_outputs(history_entry: Any) -> Outputs:
    events = dict(history_entry["status"]["messages"]) if history_entry else {}
    if error := events.get("execution_error"):
        raise JobError(f"{error['node_type']}: {error['exception_message'].strip()}")
    if history_entry is None or history_entry["status"]["status_str"] != "success":
        raise JobCancelledError("It was cancelled on the server.")
    return history_entry["outputs"]
