import errno
import os
from dataclasses import dataclass
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from temporal_id.core.background import TaskQueue
from temporal_id.core.pipeline import WindowRequest
from temporal_id.core.video.latents import Latents
from temporal_id.core.video.window_cache import CachedBackend, WindowCache, compute_digest

LATENTS = Latents(torch.arange(2500.0), None)
THREE_WINDOWS_BYTES = 33_000


def get_key(index):
    return f"{index:064x}"


def list_saved(directory):
    return sorted(int(path.stem[7:], 16) for path in directory.glob("window-0*"))


def run_job(directory, *indices, max_bytes=THREE_WINDOWS_BYTES):
    cache = WindowCache(directory, max_bytes)
    for index in indices:
        if cache.load(get_key(index)) is None:
            cache.save(get_key(index), LATENTS)


@dataclass
class Point:
    x: int


def test_digest_distinguishes_values_types_and_nesting():
    zeros = torch.zeros(2, 3)
    values = [1, 1.0, True, "1", b"1", None, [1], [[1]], [1, []], [[], 1], {"x": 2}, Point(1)]
    values += [["a", "b"], ["ab"], zeros, zeros.T, zeros.int(), zeros + 1e-30, zeros.bfloat16()]
    for one, other in combinations(values, 2):
        assert compute_digest(one) != compute_digest(other), (one, other)


def test_digest_ignores_key_order_and_strides():
    matrix = torch.randn(4, 6)
    assert compute_digest({"a": matrix[:, ::2], "b": 1}) == compute_digest(
        {"b": 1, "a": matrix[:, ::2].clone()}
    )


def test_digest_rejects_unknown_objects():
    with pytest.raises(TypeError, match="type object has no digest"):
        compute_digest([object()])


def test_window_round_trips_between_jobs(tmp_path):
    directory = tmp_path / "new ü" / "windows"
    latents = Latents(LATENTS.video, torch.rand(2, 3).half().T)
    assert WindowCache(directory).load(get_key(1)) is None
    WindowCache(directory).save(get_key(1), latents)
    torch.testing.assert_close(WindowCache(directory).load(get_key(1)), latents, rtol=0, atol=0)


@given(st.integers(0, 400) | st.integers(0, 10**4), st.integers(0, 7), st.booleans())
def test_corrupt_window_is_a_miss(tmp_path_factory, offset, bit, is_truncated):
    directory = tmp_path_factory.mktemp("cache")
    run_job(directory, 1)
    (path,) = directory.glob("window*")
    content = bytearray(path.read_bytes())
    header_bytes = 8 + int.from_bytes(content[:8], "little")
    content[offset] ^= 1 << bit
    path.write_bytes(content[:offset] if is_truncated else content)
    cache = WindowCache(directory)
    if (latents := cache.load(get_key(1))) is not None:
        # The header's padding and version hold nothing of the window.
        assert offset < header_bytes
        assert not is_truncated
        assert torch.equal(latents.video, LATENTS.video)
    cache.save(get_key(1), LATENTS)
    assert torch.equal(cache.load(get_key(1)).video, LATENTS.video)


def test_renamed_window_is_a_miss(tmp_path):
    run_job(tmp_path, 1)
    next(tmp_path.glob("window*")).rename(tmp_path / f"window-{get_key(2)}.safetensors")
    assert WindowCache(tmp_path).load(get_key(2)) is None


def test_eviction_is_lru_and_spares_the_running_job(tmp_path):
    run_job(tmp_path, 1, 2, 3)
    for timestamp, path in enumerate(sorted(tmp_path.glob("window*"))):
        os.utime(path, (timestamp, timestamp))
    run_job(tmp_path, 1)
    run_job(tmp_path, 4)
    assert list_saved(tmp_path) == [1, 3, 4]
    run_job(tmp_path, 3, 5, 6, 7, 8)
    assert list_saved(tmp_path) == [3, 5, 6, 7, 8]
    run_job(tmp_path, 9)
    assert list_saved(tmp_path) == [7, 8, 9]


def test_eviction_deletes_only_windows_and_stale_partial_files(tmp_path):
    stale, active = (tmp_path / f".{digit * 32}.partial" for digit in "01")
    names = "model.safetensors", "window-1.safetensors", ".notes.partial"
    user_files = [tmp_path / name for name in names]
    for path in (*user_files, stale):
        path.touch()
        os.utime(path, (0, 0))
    active.touch()
    run_job(tmp_path, 1, max_bytes=0)
    run_job(tmp_path, 2, max_bytes=0)
    window = tmp_path / f"window-{get_key(2)}.safetensors"
    assert set(tmp_path.iterdir()) == {*user_files, active, window}


class RecordingBackend:
    def __init__(self, latents=LATENTS):
        self.latents, self.sampled = latents, []

    def denoise(self, request):
        self.sampled.append(request.window.index)
        return self.latents


def denoise_windows(backend, directory, indices, errors):
    keys = SimpleNamespace(compute_key=lambda request: get_key(request.window.index))
    with TaskQueue() as tasks:
        cached = CachedBackend(backend, WindowCache(directory), keys, tasks, errors.append)
        for index in indices:
            cached.denoise(WindowRequest(SimpleNamespace(index=index), 0, None))
    return cached.saved_count


def test_full_disk_is_reported_once_and_keeps_saved_windows(tmp_path, monkeypatch):
    def fail_to_sync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_job(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", fail_to_sync)
    backend, errors = RecordingBackend(), []
    assert denoise_windows(backend, tmp_path, [1, 2, 3], errors) == 1
    assert backend.sampled == [2, 3]
    assert [error.errno for error in errors] == [errno.ENOSPC]
    assert [path.name for path in tmp_path.iterdir()] == [f"window-{get_key(1)}.safetensors"]


def test_nan_window_is_not_saved(tmp_path):
    backend = RecordingBackend(Latents(torch.tensor([torch.nan]), None))
    assert denoise_windows(backend, tmp_path, [1, 1], []) == 0
    assert backend.sampled == [1, 1]
