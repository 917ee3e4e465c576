import hashlib
import math

import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from temporal_id.cli.diffusers_backend.adapter import register_block_hooks
from temporal_id.cli.diffusers_backend.models import load_demo
from temporal_id.core.adapter.adapter import Adapter, AdapterConfig
from temporal_id.core.adapter.conditioning import (
    check_model,
    compute_box_landmarks,
    compute_signature,
)
from temporal_id.core.adapter.encoder import apply_high_pass
from temporal_id.core.adapter.file import FORMAT, load_adapter, save_adapter
from temporal_id.core.adapter.losses import compute_consistency_loss, warp_frame
from temporal_id.core.adapter.onnx_module import build_backbone, load_recognizer
from temporal_id.core.identity.alignment import aligned_crops
from temporal_id.core.image_ops import Box, resize
from temporal_id.core.serialization import FileFormat
from temporal_id.demo.weights import ADAPTER_FILE

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class IResNet(nn.Module):
    """A narrow insightface recognizer. One converted from MXNet takes pixels in 0..255."""

    def __init__(self, from_mxnet):
        super().__init__()
        self.from_mxnet = from_mxnet
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.PReLU(4))
        self.block = nn.Sequential(
            nn.BatchNorm2d(4),
            nn.Conv2d(4, 8, 3, 1, 1, groups=4),
            nn.PReLU(8),
            nn.Conv2d(8, 8, 3, 2, 1),
        )
        self.shortcut = nn.Conv2d(4, 8, 1, 2, bias=False)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(8 * 8 * 8, 16), nn.BatchNorm1d(16))
        for name, statistic in self.named_buffers():
            if "running" in name:
                statistic.uniform_(0.5, 2)

    def forward(self, x):
        x = self.stem((x - 127.5) * 0.0078125 if self.from_mxnet else x)
        x = self.block(x) + self.shortcut(x)
        return self.head(x.view(x.size(0), -1) if self.from_mxnet else x.flatten(1))


def export_onnx(module, path):
    axes = {"input_names": ["input.1"], "dynamic_axes": {"input.1": {0: "batch"}}}
    torch.onnx.export(module.eval(), (torch.zeros(1, 3, 16, 16),), path, dynamo=False, **axes)
    return path


def build_adapter(backbone):
    tables = torch.randn(3, 1, 6, 256)
    config = AdapterConfig("Wan-X", 3, 256, "dino", 24, "none", 32)
    return Adapter(config, compute_signature(tables), backbone), tables


@pytest.fixture
def inputs():
    return torch.randn(2, 5, 24), torch.rand(2, 112, 112, 3)


@pytest.mark.parametrize("from_mxnet", [False, True])
def test_recognizer_matches_onnx_runtime_and_is_differentiable(tmp_path, from_mxnet):
    path = export_onnx(IResNet(from_mxnet), tmp_path / "r.onnx")
    images = torch.rand(3, 3, 16, 16)
    scaled = 255 * images if from_mxnet else 2 * images - 1
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"input.1": scaled.numpy()})
    recognizer = load_recognizer(path)
    with torch.enable_grad():
        embeddings = recognizer(images.requires_grad_())
        embeddings.sum().backward()
    torch.testing.assert_close(embeddings, torch.tensor(expected), atol=1e-4, rtol=0)
    assert images.grad.abs().mean() > 0
    assert recognizer.extract_backbone().compute_output_shape() == (8, 8, 8)


def test_invalid_recognizer_file_is_rejected(tmp_path):
    (tmp_path / "notes.onnx").write_text("not a model")
    with pytest.raises(ValueError, match=r"notes\.onnx is damaged, or is not an ONNX"):
        load_recognizer(tmp_path / "notes.onnx")
    with pytest.raises(ValueError, match="Tanh layer"):
        load_recognizer(
            export_onnx(nn.Sequential(nn.Conv2d(3, 1, 1), nn.Tanh()), tmp_path / "t.onnx")
        )


def test_high_pass_keeps_small_features_and_removes_flat_color():
    light, dark = (torch.full((1, 3, 64, 64), level) for level in (0.8, 0.3))
    torch.testing.assert_close(apply_high_pass(light), apply_high_pass(dark))
    light[..., 30:32, 30:32] -= 0.5
    assert apply_high_pass(light)[0, 0, 30, 30] < 0.05


def test_detail_stream_is_gated_by_alpha(inputs):
    (adapter, _), (tokens, crops) = build_adapter(build_backbone()), inputs
    encoder, crops[1] = adapter.encoder, 0.5
    semantic = encoder.semantic(tokens)
    assert torch.equal(adapter(tokens, crops), encoder.norm(semantic))
    encoder.detail.alpha.fill_(1)
    detail = encoder.detail(semantic, crops)
    assert (encoder.detail(semantic, crops.flip(0)) - detail).norm() > 0.1 * detail.norm() > 0
    encoder.detail.alpha.fill_(0.5)
    torch.testing.assert_close(adapter(tokens, crops), encoder.norm(semantic + 0.5 * detail))


def test_released_adapter_gives_its_recorded_output():
    """The values were recorded with the code that released version 1 of the format."""
    assert hashlib.sha256(ADAPTER_FILE.read_bytes()).hexdigest().startswith("d3635318d31e59aa")
    adapter, model = load_adapter(ADAPTER_FILE), load_demo("cpu")
    assert adapter.config == AdapterConfig("demo", 5, 256, "dinov2-384-a6fdf155", 384, "none", 128)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(1, 9, 384, generator=generator)
    identity = adapter(tokens, torch.rand(1, 112, 112, 3, generator=generator))
    expected = [-0.26986, -0.14921, 0.63366, 0.01489, -0.92672, 0.35213]
    assert identity[0, 0, :6].tolist() == pytest.approx(expected, abs=1e-4)

    (transformer,) = model.experts
    latents = torch.randn(1, 16, 2, 10, 16, generator=generator)
    arguments = latents, torch.tensor([900.0]), model.encode_prompt("walks on the beach")
    baseline = transformer(*arguments).sample
    with register_block_hooks(transformer, adapter.build_block_hooks(identity)):
        residual = transformer(*arguments).sample - baseline
    expected = [0.04514, 0.06582, 0.08642, -0.09347, 0.04534, -0.08494]
    assert residual[0, :6, 1, 5, 8].tolist() == pytest.approx(expected, abs=2e-4)
    assert float(residual.norm()) == pytest.approx(23.79, abs=0.01)


def test_saving_keeps_the_released_keys_and_fields(tmp_path):
    save_adapter(load_adapter(ADAPTER_FILE), tmp_path / "a.safetensors", steps=2500)
    tensors, fields = FORMAT.load(tmp_path / "a.safetensors")
    expected_tensors, expected_fields = FORMAT.load(ADAPTER_FILE)
    assert fields == expected_fields
    torch.testing.assert_close(tensors, expected_tensors, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_untrained_adapter_is_the_identity(inputs, dtype):
    (adapter, _), hidden = build_adapter(build_backbone()), torch.randn(2, 7, 256).to(dtype)
    assert all(torch.equal(f(hidden), hidden) for f in adapter.build_block_hooks(adapter(*inputs)))


@pytest.mark.parametrize("stream", ["none", "new", "recognizer"])
def test_adapter_file_round_trips(tmp_path, inputs, stream):
    backbone = {
        "none": lambda: None,
        "new": build_backbone,
        "recognizer": lambda: load_recognizer(
            export_onnx(IResNet(True), tmp_path / "r.onnx")
        ).extract_backbone(),
    }[stream]()
    (adapter, _), hidden = build_adapter(backbone), torch.randn(2, 7, 256)
    for weight in filter(lambda weight: weight.requires_grad, adapter.parameters()):
        weight += 0.05 * torch.randn_like(weight)
    save_adapter(adapter, tmp_path / "a.safetensors", steps=1)
    loaded = load_adapter(tmp_path / "a.safetensors")
    assert loaded.config == adapter.config
    expected, actual = (a.build_block_hooks(a(*inputs))[1](hidden) for a in (adapter, loaded))
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)
    assert (expected - hidden).abs().max() > 0.02


def test_invalid_adapter_file_reports_the_cause(tmp_path):
    path = tmp_path / "a.safetensors"
    save_adapter(build_adapter(None)[0], path, steps=1)
    content, (tensors, fields) = path.read_bytes(), FORMAT.load(path)
    corruptions = {
        "is truncated": lambda: path.write_bytes(content[:-100]),
        "another program made it": lambda: save_file(tensors, path),
        "it is a Temporal-ID bank": lambda: FileFormat("bank", 1).save(path, tensors, fields),
        "from a newer Temporal-ID": lambda: FileFormat("adapter", 2).save(path, tensors, fields),
        "do not match": lambda: FORMAT.save(path, {"signature": tensors["signature"]}, fields),
        "NaN": lambda: FORMAT.save(path, {n: x * math.nan for n, x in tensors.items()}, fields),
    }
    for message, corrupt in corruptions.items():
        corrupt()
        with pytest.raises(ValueError, match=message):
            load_adapter(path)


def test_signature_accepts_fine_tunes_and_rejects_other_models():
    adapter, tables = build_adapter(None)
    fine_tuned = (tables + 0.2 * torch.randn_like(tables)).to(torch.float8_e4m3fn)
    check_model(adapter, "it", compute_signature(fine_tuned))
    with pytest.raises(
        ValueError, match="trained for Wan-X, and it has the same size but unrelated"
    ):
        check_model(adapter, "it", compute_signature(torch.randn_like(tables)))
    with pytest.raises(ValueError, match="2 blocks of width 256, not 3"):
        check_model(adapter, "it", compute_signature(tables[:2]))


@given(st.integers(2, 21), st.data())
def test_consistency_loss_is_high_frequency_power(length, data):
    cycles = data.draw(st.integers(0, length // 2))
    wave = torch.cos(math.tau * cycles * torch.arange(length) / length).view(-1, 1, 1)
    warped = torch.randn(2, length, 3, 3)
    expected = float(wave.square().mean()) if cycles / length >= 0.25 else 0
    assert float(compute_consistency_loss(warped + wave, warped)) == pytest.approx(
        expected, abs=1e-5
    )


def test_warped_frames_follow_motion_without_flicker():
    texture = resize(torch.rand(16, 30, 3), 64, 120)
    steady = torch.stack([texture[:, 2 * t : 2 * t + 96] for t in range(9)])
    clip = steady + 0.015 * (torch.arange(9) % 2).view(-1, 1, 1, 1)
    clip[8, 40:, 60:] = 1
    mask = torch.zeros(64, 96, dtype=torch.bool)
    mask[10:30, 30:50] = True
    warped, masks = warp_frame(clip, 4, mask)
    assert (warped - steady)[1::2, :32, 16:-16].abs().mean() < 0.005
    assert [Box.from_mask(m).left for m in masks[::4]] == pytest.approx([38, 30, 22], abs=1)
    assert torch.equal(warped[8, 44:, 64:], clip[8, 44:, 64:])


def test_box_landmarks_align_to_the_box():
    image, box = torch.rand(150, 160, 3), Box(10, 30, 112, 112)
    crop = aligned_crops(image[None], compute_box_landmarks(box)[None])[0]
    torch.testing.assert_close(crop, box.crop(image), atol=1e-3, rtol=0)
