"""A full disk stops the sampler with an error that counts the windows in the cache."""

import errno
import io
import itertools
import os
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest
from safetensors.torch import load_file

from temporal_id.core.video.writer import open_video_writer

DISK_FULL_MESSAGE = os.strerror(errno.ENOSPC)
THREE_WINDOWS = {"seconds": 3.0, "steps": 1}


def build_expected_message(saved_count):
    return (
        f"The video, written to {import_module('folder_paths').get_temp_directory()}, stopped: "
        f"{DISK_FULL_MESSAGE}. {saved_count} of 3 windows are saved, and the next run reuses them."
    )


def test_error_counts_the_windows_that_the_next_run_reuses(
    run_long_video, cache_inputs, window_requests, monkeypatch
):
    @contextmanager
    def open_failing_writer(*arguments):
        with open_video_writer(*arguments) as write_chunk:
            chunk_indices = itertools.count()

            def write_until_second_window(frames, waveform):
                if next(chunk_indices) == 1:
                    raise OSError(errno.ENOSPC, DISK_FULL_MESSAGE)
                write_chunk(frames, waveform)

            yield write_until_second_window

    module = import_module("temporal_id.nodes.backend.sampling.master")
    with monkeypatch.context() as patch:
        patch.setattr(module, "open_video_writer", open_failing_writer)
        with pytest.raises(OSError, match=DISK_FULL_MESSAGE) as error:
            run_long_video(**THREE_WINDOWS, **cache_inputs)
    assert str(error.value) == build_expected_message(2)

    video, *_ = run_long_video(**THREE_WINDOWS, **cache_inputs)
    # The second window is encoded in the background, so its error interrupts the third.
    assert [request.window.index for request in window_requests] == [0, 1, 2, 2]
    assert video.get_frame_count() == 48


def test_failed_write_inside_ffmpeg_gives_the_same_error(
    run_long_video, cache_inputs, tmp_path, monkeypatch
):
    """FFmpeg buffers its output, so the number of windows before its first write may vary."""

    class FullFile(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, DISK_FULL_MESSAGE)

    open_path = Path.open

    def open_on_full_disk(path, *arguments, **options):
        if path.suffix == ".mp4":
            return io.BufferedWriter(FullFile())
        return open_path(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with pytest.raises(OSError, match=DISK_FULL_MESSAGE) as error:
        run_long_video(**THREE_WINDOWS, **cache_inputs)
    # A take's manifest is an entry of the same cache.
    saved_count = sum("video" in load_file(path) for path in tmp_path.rglob("window-*"))
    assert saved_count > 0
    assert str(error.value) == build_expected_message(saved_count)
