from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from temporal_id.core.serialization import FileFormat

NOTE = FileFormat("note", 2)


@pytest.fixture
def saved_path(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    NOTE.save(
        path := tmp_path / "é a.safetensors", {"a": matrix, "b": matrix.T}, {"size": [1, None]}
    )
    return path


def test_tensors_and_fields_round_trip(saved_path):
    tensors, fields = NOTE.load(saved_path)
    assert torch.equal(tensors["b"], torch.arange(12.0).view(3, 4).T)
    assert (
        fields
        == NOTE.read_fields(saved_path)
        == FileFormat("note", 3).read_fields(saved_path)
        == {"size": [1, None]}
    )


def test_truncation_at_any_offset_is_reported(saved_path):
    content = saved_path.read_bytes()
    for length in range(len(content)):
        saved_path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"é a\.safetensors is truncated"):
            NOTE.load(saved_path)


def test_other_formats_and_newer_versions_have_distinct_errors(saved_path):
    with pytest.raises(ValueError, match=r"newer Temporal-ID.*version 2.*up to 1"):
        FileFormat("note", 1).load(saved_path)
    with pytest.raises(ValueError, match="not a Temporal-ID bank file: it is a Temporal-ID note"):
        FileFormat("bank", 1).load(saved_path)
    save_file({"lora": torch.ones(2)}, saved_path)
    with pytest.raises(ValueError, match="another program made it"):
        NOTE.load(saved_path)
    torch.save({"lora": torch.ones(2)}, saved_path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        NOTE.load(saved_path)


def test_full_disk_keeps_previous_file_and_leaves_no_temporary(saved_path, monkeypatch):
    def fail_fsync(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"):
        NOTE.save(saved_path, {}, {})
    assert list(saved_path.parent.iterdir()) == [saved_path]
    assert NOTE.read_fields(saved_path) == {"size": [1, None]}


@pytest.mark.parametrize(("failure_count", "file_count"), [(2, 1), (99, 2)])
def test_save_uses_pending_path_while_target_is_open(
    saved_path, monkeypatch, caplog, failure_count, file_count
):
    replace, failures = Path.replace, iter(range(failure_count))

    def replace_unless_open(source, target):
        if target == saved_path and next(failures, None) is not None:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_open)
        patch.setattr("time.sleep", lambda seconds: None)
        NOTE.save(saved_path, {}, {"step": 2})
    latest = saved_path.with_name("é a.pending.safetensors") if file_count == 2 else saved_path
    assert NOTE.read_fields(latest) == {"step": 2}
    assert len(list(saved_path.parent.iterdir())) == file_count
    assert (f"{latest} was written instead" in caplog.text) == (file_count == 2)
    NOTE.save(saved_path, {}, {"step": 3})
    assert list(saved_path.parent.iterdir()) == [saved_path]
    assert NOTE.read_fields(saved_path) == {"step": 3}
