"""The window cache: a directory of sampled windows, each under a digest of its inputs."""

import dataclasses
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from blake3 import blake3
from torch import Tensor

from ..background import TaskQueue
from ..pipeline import Backend, VideoChunk, WindowRequest
from ..serialization import FileFormat
from .latents import Latents

FORMAT = FileFormat(kind="window", version=1)
MAX_BYTES = 10e9
# No other file in the directory is ever deleted.
WINDOW_PATTERN = f"window-{'[0-9a-f]' * 64}.safetensors"
PARTIAL_PATTERN = f".{'[0-9a-f]' * 32}.partial"
# An older partial file was left by a killed process.
MAX_WRITE_SECONDS = 3600


def compute_digest(value: object, default: Callable[[object], object] | None = None) -> str:
    """Hash tensors and plain data by content.

    As in `json.dumps`, `default` converts any other object, which otherwise raises TypeError.
    """
    hasher = blake3()

    def add_value(value: object) -> None:
        if isinstance(value, Tensor):
            hasher.update(f"{value.dtype}{list(value.shape)}".encode())
            # `flatten` may keep a stride, and `view` needs a stride of 1.
            flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.flatten())
            hasher.update(flat.view(torch.uint8).numpy().data)
        elif value is None or isinstance(value, bool | int | float | str | bytes | range):
            hasher.update(f"{value!r};".encode())
        elif isinstance(value, list | tuple):
            hasher.update(f"[{len(value)}".encode())
            for item in value:
                add_value(item)
        elif isinstance(value, dict):
            hasher.update(b"{")
            add_value(sorted(value.items(), key=lambda item: repr(item[0])))
        elif dataclasses.is_dataclass(value):
            add_value({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
        elif default is not None:
            add_value(default(value))
        else:
            raise TypeError(f"A value of type {type(value).__name__} has no digest.")

    add_value(value)
    return hasher.hexdigest()


class WindowCache:
    """One job's handle on `directory`. Several processes may share it, as each write is atomic.

    Above `max_bytes`, the least recently used windows are evicted, but none that was used since
    this handle was created.
    """

    def __init__(self, directory: Path, max_bytes: float = MAX_BYTES) -> None:
        self.directory, self._max_bytes = directory, max_bytes
        self._start_time = time.time()

    def load(self, key: str) -> Latents | None:
        """Return None for a window that is missing or corrupt."""
        entry = self.load_entry(key)
        return None if entry is None else Latents(entry[0]["video"], entry[0].get("audio"))

    def save(self, key: str, latents: Latents) -> None:
        self.save_entry(key, {name: x for name, x in latents._asdict().items() if x is not None})

    def load_entry(self, key: str) -> tuple[dict[str, Tensor], Any] | None:
        """Return the tensors and the JSON value that `save_entry` wrote."""
        path = self._get_path(key)
        try:
            tensors, fields = FORMAT.load(path)
        except (OSError, ValueError):
            return None
        value = fields.get("value")
        if fields.get("checksum") != compute_digest((key, tensors, value)):
            return None
        self._mark_used(path)
        return tensors, value

    def save_entry(self, key: str, tensors: dict[str, Tensor], value: Any = None) -> None:
        fields = {"checksum": compute_digest((key, tensors, value)), "value": value}
        self.directory.mkdir(parents=True, exist_ok=True)
        FORMAT.save(self._get_path(key), tensors, fields)
        self._mark_used(self._get_path(key))
        self._evict_windows()

    def _get_path(self, key: str) -> Path:
        return self.directory / f"window-{key}.safetensors"

    def _mark_used(self, path: Path) -> None:
        # Set from this clock, as the file system's may be behind `_start_time`.
        with suppress(OSError):
            os.utime(path, (time.time(), time.time()))

    def _list_files(self, pattern: str) -> list[tuple[float, int, Path]]:
        """Return the modification time, size and path of each match, oldest first."""
        files = []
        for path in self.directory.glob(pattern):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        return sorted(files)

    def _evict_windows(self) -> None:
        # Another process may have deleted a file, and Windows cannot delete one that is open.
        for modified, _, path in self._list_files(PARTIAL_PATTERN):
            if modified < time.time() - MAX_WRITE_SECONDS:
                with suppress(OSError):
                    path.unlink()
        windows = self._list_files(WINDOW_PATTERN)
        excess_bytes = sum(size for _, size, _ in windows) - self._max_bytes
        for modified, size, path in windows:
            if excess_bytes <= 0 or modified >= self._start_time:
                break
            with suppress(OSError):
                path.unlink()
                excess_bytes -= size


class KeySource(Protocol):
    def compute_key(self, request: WindowRequest) -> str:
        """Digest everything that the backend's result depends on."""

    def record_chunk(self, chunk: VideoChunk) -> None:
        """Note a finished chunk, on which later windows depend."""


class CachedBackend:
    """A backend that saves each window in the background, and samples none twice.

    After a failed write, `on_error` is called and the video continues without saving.
    """

    def __init__(
        self,
        backend: Backend,
        cache: WindowCache,
        keys: KeySource,
        tasks: TaskQueue,
        on_error: Callable[[OSError], object],
    ) -> None:
        self._backend, self._cache, self._tasks = backend, cache, tasks
        self.keys, self._on_error = keys, on_error
        self._is_writable = True
        self._saved_windows: set[int] = set()
        # By window index, take index and attempt index.
        self._used_keys: dict[tuple[int, int, int], str] = {}

    @property
    def saved_count(self) -> int:
        """The number of this job's windows that are on disk."""
        return len(self._saved_windows)

    def denoise(self, request: WindowRequest) -> Latents:
        key = self._used_keys[_identify_request(request)] = self.keys.compute_key(request)
        if (latents := self._cache.load(key)) is not None:
            self._saved_windows.add(request.window.index)
            return latents
        latents = self._backend.denoise(request)
        self._tasks.submit(partial(self._save_window, key, request.window.index, latents))
        return latents

    def get_key(self, request: WindowRequest) -> str:
        """Return the key under which `denoise` found or saved the request's result."""
        return self._used_keys[_identify_request(request)]

    def run_write(self, write: Callable[[WindowCache], object]) -> bool:
        """Return whether `write` succeeded. None is tried after a failure."""
        if self._is_writable:
            try:
                write(self._cache)
            except OSError as error:
                self._is_writable = False
                self._on_error(error)
        return self._is_writable

    def _save_window(self, key: str, window_index: int, latents: Latents) -> None:
        if latents.is_finite and self.run_write(lambda cache: cache.save(key, latents)):
            self._saved_windows.add(window_index)

    def decode(self, latents: Tensor) -> Tensor:
        return self._backend.decode(latents)


def _identify_request(request: WindowRequest) -> tuple[int, int, int]:
    return request.window.index, request.take_index, request.attempt_index
