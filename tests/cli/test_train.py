import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from temporal_id.cli.diffusers_backend.adapter import apply_adapter
from temporal_id.cli.diffusers_backend.models import load_model
from temporal_id.cli.training import cache
from temporal_id.cli.training.dataset import SigmaDistribution
from temporal_id.cli.training.trainer import CHECKPOINT_FORMAT, build_optimizers, set_learning_rate
from temporal_id.cli.training.videos import find_videos, read_caption, read_windows
from temporal_id.core.adapter.file import load_adapter
from temporal_id.core.identity.encoder import Identity
from temporal_id.core.image_ops import resize
from temporal_id.core.video.writer import open_video_writer
from temporal_id.demo import weights

pytest_plugins = ["temporal_id.tests.trained", "temporal_id.tests.stubs"]

RUN_MAIN = "import sys; from temporal_id.cli.main import main; main(sys.argv[1:])"
USE_FLOAT32_MUON = (
    "from temporal_id.tests.trained import keep_muon_in_float32; keep_muon_in_float32(); "
)
EXIT_IN_STEP_FOUR = """
import itertools, os
from temporal_id.cli.training.trainer import Trainer
step, count = Trainer.run_step, itertools.count(1)
Trainer.run_step = lambda *args: os._exit(9) if next(count) == 4 else step(*args)
"""


def load_checkpoint_tensors(output):
    return CHECKPOINT_FORMAT.load(output.with_suffix(".checkpoint"))[0]


def compute_distance(path, expected_path):
    """Return the relative distance between two runs' output layers, which start at zero."""
    a, b = (
        torch.cat(
            [x for name, x in load_checkpoint_tensors(run).items() if name.endswith(".out.weight")]
        )
        for run in (path, expected_path)
    )
    return (a - b).norm() / b.norm()


def test_killed_run_resumes_to_identical_weights(
    run_training, adapter_path, build_train_arguments, tmp_path
):
    output = tmp_path / "killed.safetensors"
    arguments = build_train_arguments(output, "--save-every 2")
    assert (
        subprocess.run([sys.executable, "-c", EXIT_IN_STEP_FOUR + RUN_MAIN, *arguments]).returncode
        == 9
    )
    assert CHECKPOINT_FORMAT.read_fields(output.with_suffix(".checkpoint"))["step"] == 2
    torch.testing.assert_close(
        load_checkpoint_tensors(run_training(output)),
        load_checkpoint_tensors(adapter_path),
        atol=0,
        rtol=0,
    )


def test_training_saves_and_resumes_while_its_files_are_open(
    run_training, adapter_path, tmp_path, monkeypatch
):
    output, replace = tmp_path / "open.safetensors", Path.replace

    def replace_unless_open(source, target):
        if target.stem == "open" and target.exists():
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_open)
        patch.setattr("temporal_id.core.serialization.RETRY_DELAYS", ())
        run_training(output, "--save-every 2")
    pending = tmp_path / "open.pending.safetensors"
    torch.testing.assert_close(
        load_checkpoint_tensors(pending), load_checkpoint_tensors(adapter_path), atol=0, rtol=0
    )
    torch.testing.assert_close(
        load_adapter(pending).state_dict(), load_adapter(adapter_path).state_dict()
    )
    # The pending checkpoint is at the last step, so no step remains.
    monkeypatch.setattr("temporal_id.cli.training.trainer.Trainer.run_step", None)
    run_training(output)


def test_two_processes_match_one(float32_adapter_path, build_train_arguments, tmp_path):
    output = tmp_path / "two.safetensors"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    environment |= {"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    launch = [sys.executable, "-c", USE_FLOAT32_MUON + RUN_MAIN, *build_train_arguments(output)]
    ranks = [subprocess.Popen(launch, env=environment | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert compute_distance(output, float32_adapter_path) < 1e-3


def test_micro_batching_and_checkpointing_preserve_the_result_and_memory_changes_it(
    run_training, float32_adapter_path, tmp_path
):
    micro_batched = run_training(tmp_path / "a.safetensors", "--at-once 4 --keep-activations")
    without_memory = run_training(tmp_path / "b.safetensors", "--memory-share 0")
    assert (
        compute_distance(micro_batched, float32_adapter_path)
        < 1e-3
        < 0.2
        < compute_distance(without_memory, float32_adapter_path)
    )


@pytest.mark.parametrize("loss", ["face", "consistency"])
def test_each_loss_has_gradients_in_the_adapter(run_training, tmp_path, loss):
    off, on = (
        run_training(tmp_path / f"{weight}.safetensors", f"--steps 1 --{loss}-weight {weight}")
        for weight in (0, 1000)
    )
    assert compute_distance(on, off) > 0.01


def test_every_parameter_receives_gradients(adapter_path):
    assert load_adapter(adapter_path).encoder.detail.alpha != 0
    moments = [
        x
        for name, x in load_checkpoint_tensors(adapter_path).items()
        if name.endswith(("exp_avg", "buffer"))
    ]
    assert all(moment.any() for moment in moments)


@pytest.mark.parametrize(("pretraining", "encoder_rate"), [(True, 1.0), (False, 0.2)])
def test_learning_rate_and_optimizer_of_each_parameter(pretraining, encoder_rate):
    adapter = load_adapter(weights.ADAPTER_FILE).requires_grad_()
    optimizers = build_optimizers(adapter, pretraining=pretraining)
    set_learning_rate(optimizers, peak=1.0, step=50, step_count=100)
    assignments = {
        parameter: (type(optimizer).__name__, pytest.approx(group["lr"]))
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    detail = adapter.encoder.detail
    assert assignments[detail.alpha] == ("AdamW", 10 * encoder_rate)
    assert assignments[detail.backbone.weights["value1"]] == ("AdamW", 0.3 * encoder_rate)
    assert assignments[detail.position_embedding] == ("AdamW", encoder_rate)
    assert assignments[detail.query[1].weight] == ("Muon", encoder_rate)
    assert assignments.get(adapter.blocks[0].out.weight) == (None if pretraining else ("Muon", 1))


def test_checkpoint_and_cache_keep_their_released_keys(adapter_path, dataset_directory):
    tensors, fields = CHECKPOINT_FORMAT.load(adapter_path.with_suffix(".checkpoint"))
    assert {"encoder.detail.places", "encoder.detail.trunk.weights.value1"} <= set(tensors)
    assert {"0/0/momentum_buffer", "1/0/exp_avg"} <= set(tensors)
    assert set(fields) == {"step", "settings", "scaler"}
    assert ", ".join(fields["settings"]) == (
        "--expert, --window, --size, --width, --single-stream, --face-weight, --face-frames, "
        "--consistency-weight, --memory-share, --priming, --shift, --batch, --rate, --seed, "
        "the model, the encoder, the recogniser, the clips"
    )
    for pattern, expected_keys in {
        "*/*.reference": {"tokens", "crop", "still", "subject"},
        "*/*.clip": {"latents", "warped", "landmarks", "faces"},
        "*/index": {"text"},
    }.items():
        assert (
            set(cache.FORMAT.load(next((dataset_directory / "cache").glob(pattern)))[0])
            == expected_keys
        )


def test_other_run_is_neither_resumed_nor_overwritten(run_training, adapter_path, tmp_path):
    before = adapter_path.read_bytes()
    with pytest.raises(SystemExit, match="--seed was 0 and is 1"):
        run_training(adapter_path, "--seed 1")
    with pytest.raises(SystemExit, match="exists"):
        run_training(Path(shutil.copy(adapter_path, tmp_path)))
    assert adapter_path.read_bytes() == before


def test_unusable_videos_are_reported_and_skipped(
    run_training, dataset_directory, tmp_path, capsys
):
    valid = (dataset_directory / "videos" / "0000.mp4").read_bytes()
    for name, content in {"truncated.mp4": valid[: len(valid) // 2], "text.mov": b"hello"}.items():
        (tmp_path / name).write_bytes(content)
    with open_video_writer(tmp_path / "short.mp4", 16, 80, 128) as write:
        write(torch.rand(3, 80, 128, 3))
    with pytest.raises(SystemExit, match="None of the 3 videos"):
        run_training(tmp_path / "a.safetensors", videos=tmp_path)
    capsys.readouterr()
    (tmp_path / "valid.MP4").write_bytes(valid)
    run_training(tmp_path / "a.safetensors", "--steps 1", videos=tmp_path)
    skipped = [line for line in capsys.readouterr().err.splitlines() if "Skipped" in line]
    assert len(skipped) == 3
    assert all(n in line for n, line in zip(("short", "text", "truncated"), skipped, strict=True))


def test_cache_is_not_reused_with_another_vae(
    run_training, adapter_path, dataset_directory, tmp_path, monkeypatch
):
    other, directory_count = weights.load_vae(), len(list((dataset_directory / "cache").iterdir()))
    next(other.encoder.parameters()).neg_()
    monkeypatch.setattr(weights, "load_vae", lambda: other)
    run_training(tmp_path / "other.safetensors", "--steps 1")
    assert len(list((dataset_directory / "cache").iterdir())) == directory_count + 3


def test_clip_and_dino_tokens_are_not_interchanged(
    run_training, adapter_path, open_clip_directory, tmp_path, run_generate
):
    with pytest.raises(SystemExit, match=r"the encoder was .* and is .*clip"):
        run_training(adapter_path, f"--clip {open_clip_directory}")
    output = run_training(tmp_path / "clip.safetensors", f"--clip {open_clip_directory} --steps 1")
    assert (
        load_adapter(output).config.semantic_hidden_size
        != load_adapter(adapter_path).config.semantic_hidden_size
    )
    options = "--seconds", "0.5", "--steps", "2", "--adapter", str(output)
    with pytest.raises(SystemExit, match="trained on the semantic model clip"):
        run_generate("demo", *options)
    run_generate("demo", *options, "--clip", str(open_clip_directory))


def test_wan_checkpoint_trains_on_faces_in_mixed_precision(
    run_training, photographs, face_pack, face_encoder, subject, save_checkpoint, tmp_path, capsys
):
    save_checkpoint(tmp_path / "wan", "two experts")
    group = photographs["group"]
    first_person, second_person = (
        resize(group[650:830, x : x + 144], 160, 128) for x in (670, 907)
    )
    for name, people in {
        "same": [first_person] * 10,
        "changed": [first_person] * 5 + [second_person] * 5,
    }.items():
        with open_video_writer(tmp_path / f"{name}.mp4", 16, 160, 128) as write:
            write(torch.stack(people))
    options = f"--face-model {face_pack} --steps 2 --batch 1 --precision bf16"
    output = run_training(
        tmp_path / "a.safetensors", options, model=tmp_path / "wan", videos=tmp_path
    )
    assert "changed.mp4: No two windows of it show the same subject" in capsys.readouterr().err
    config = (adapter := load_adapter(output)).config
    assert (config.base_model, config.face_model) == ("wan (low noise)", face_encoder.face_name)

    experts = load_model(str(tmp_path / "wan")).experts
    with (
        pytest.raises(ValueError, match="no face model"),
        apply_adapter(experts, adapter, subject.identity),
    ):
        pass
    arguments = torch.randn(1, 16, 2, 4, 4), torch.tensor([500.0]), torch.randn(1, 3, 16)
    baseline = [expert(*arguments).sample for expert in experts]
    with apply_adapter(experts, adapter, Identity.from_images(face_encoder, [first_person])):
        high_noise, low_noise = (expert(*arguments).sample for expert in experts)
    assert torch.equal(high_noise, baseline[0])
    assert (low_noise - baseline[1]).norm() > 1e-3 * baseline[1].norm()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_caption_is_independent_of_file_encoding(tmp_path, encoding):
    (tmp_path / "a.b.txt").write_bytes(" in a\r\ncafe\u0301\r\n".encode(encoding))
    assert read_caption(tmp_path / "a.b.mp4") == "in a café"
    assert read_caption(tmp_path / "c.mp4") == ""


def test_windows_keep_aspect_ratio_at_the_model_frame_rate(tmp_path):
    with open_video_writer(tmp_path / "tall.mp4", 32, 300, 150) as write:
        write(torch.zeros(24, 300, 150, 3))
    (tmp_path / "._tall.mp4").touch()
    (video,) = find_videos(tmp_path)
    shapes = [window.shape[:3] for window in read_windows(video, 5, 16, 100, 16)]
    assert shapes == [(5, 128, 64), (5, 128, 64), (2, 128, 64)]


@given(st.floats(0, 1), st.floats(1, 12), st.floats(0.5, 0.95))
def test_sigmas_stay_in_the_experts_range(probability, shift, boundary):
    low, high = (
        SigmaDistribution(shift, max_sigma=boundary),
        SigmaDistribution(shift, min_sigma=boundary),
    )
    assert 0 < low.compute_quantile(probability) <= boundary + 1e-6
    assert boundary - 1e-6 <= high.compute_quantile(probability) < 1
    assert SigmaDistribution(shift).compute_quantile(0.5) == pytest.approx(shift / (1 + shift))
