"""The pack's file format: safetensors whose metadata gives a kind, a version and JSON fields."""

import json
import logging
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

METADATA_KEY = "temporal_id"
# Seconds between attempts to replace a file. Virus scanners and indexers hold one only briefly.
RETRY_DELAYS = (0.05, 0.2, 0.75)

logger = logging.getLogger(__name__)


def get_pending_path(path: Path) -> Path:
    """Return the path that `FileFormat.save` writes to while another program holds `path` open."""
    return path.with_suffix(f".pending{path.suffix}")


def _replace_file(source: Path, target: Path) -> None:
    """Replace `target`, or else its pending path: Windows cannot replace an open file."""
    pending = get_pending_path(target)
    for delay in (0, *RETRY_DELAYS):
        time.sleep(delay)
        with suppress(PermissionError):
            source.replace(target)
            break
    else:
        source.replace(pending)
        logger.warning("%s is open in another program, so %s was written instead.", target, pending)
        return
    with suppress(PermissionError):
        pending.unlink(missing_ok=True)


@dataclass(frozen=True)
class FileFormat:
    """One kind of file. `kind` is stored in the header, and used in error messages."""

    kind: str
    version: int

    def save(self, path: Path, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> None:
        """Write atomically: a killed process or a full disk leaves the previous file intact."""
        header = json.dumps({"kind": self.kind, "version": self.version, "fields": fields})
        # safetensors refuses tensors that share memory.
        copies = {key: x.detach().to("cpu", copy=True).contiguous() for key, x in tensors.items()}
        temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with temporary.open("wb") as file:
                file.write(save(copies, {METADATA_KEY: header}))
                file.flush()
                os.fsync(file.fileno())
            _replace_file(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)

    def load(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        with self._open(path) as (file, fields):
            # Copies, since Windows cannot replace a file that is still mapped.
            return {name: file.get_tensor(name).clone() for name in file.keys()}, fields  # noqa: SIM118

    def read_fields(self, path: Path) -> dict[str, Any]:
        """Return the fields without reading any tensor."""
        with self._open(path) as (_, fields):
            return fields

    def build_corruption_error(self, path: Path, reason: object) -> ValueError:
        return ValueError(
            f"The {self.kind} file {path.name} is damaged ({reason}). Copy or save it again."
        )

    @contextmanager
    def _open(self, path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
        with path.open("rb") as raw:
            prefix = raw.read(9)
        # The first eight bytes are the length of the header, which is a JSON object.
        if prefix[4:] != b"\0\0\0\0{"[: len(prefix[4:])]:
            raise self._build_format_error(path, "it is not a safetensors file")
        try:
            with safe_open(path, "pt") as file:
                yield file, self._parse_header(path, file.metadata() or {})
        except SafetensorError as error:
            size = path.stat().st_size
            if size < 8 + int.from_bytes(prefix[:8], "little") or "not fully covered" in str(error):
                raise ValueError(
                    f"The {self.kind} file {path.name} is truncated: it ends after {size:,} "
                    "bytes. Copy or download it again."
                ) from error
            raise self.build_corruption_error(path, error) from error

    def _parse_header(self, path: Path, metadata: dict[str, str]) -> dict[str, Any]:
        if METADATA_KEY not in metadata:
            raise self._build_format_error(path, "another program made it")
        try:
            header = json.loads(metadata[METADATA_KEY])
            kind, version = header["kind"], header["version"]
            if kind == self.kind and version <= self.version:
                return dict(header["fields"])
        except (ValueError, KeyError, TypeError) as error:
            raise self.build_corruption_error(path, "its header cannot be read") from error
        if kind != self.kind:
            raise self._build_format_error(path, f"it is a Temporal-ID {kind} file")
        raise ValueError(
            f"The {self.kind} file {path.name} is from a newer Temporal-ID: its format is version "
            f"{version}, and this one reads up to {self.version}. Update Temporal-ID."
        )

    def _build_format_error(self, path: Path, reason: str) -> ValueError:
        return ValueError(
            f"{path.name} is not a Temporal-ID {self.kind} file: {reason}. Choose another file."
        )
