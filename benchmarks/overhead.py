"""Measure the pack's work outside the model and the VAE, for a window of 81 frames at 832x480.

The window is a zoom into a photograph with added noise, and the bank is full.
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from temporal_id.cli.encoders import load_encoder
from temporal_id.cli.files import read_image
from temporal_id.core.identity.encoder import Identity, IdentityEncoder
from temporal_id.core.identity.faces import FaceModel
from temporal_id.core.image_ops import Box, resize
from temporal_id.core.memory.bank import DEFAULT_BUDGET, Anchor, Subject
from temporal_id.core.memory.write import track_subject, update_bank
from temporal_id.core.pipeline import TRACKED_FRAMES_PER_WINDOW
from temporal_id.core.video.latents import Latents
from temporal_id.core.video.window_cache import WindowCache
from temporal_id.core.video.writer import open_video_writer

from .measurement import Timing, measure_time, print_table
from .shapes import LATENT_SHAPE

FRAME_COUNT, HEIGHT, WIDTH = 81, 480, 832
# The channel count and the residual block count of each stage of ArcFace-R50.
R50_STAGES = (64, 3), (128, 4), (256, 14), (512, 3)
# The higher it is, the closer two faces' features must be for their embeddings to match.
FOURIER_FEATURE_SCALE = 4.0


def write_random_r50(path: Path) -> None:
    """Write an ONNX model with the architecture of buffalo_l's ArcFace-R50, and random weights."""
    nodes: list[Any] = []
    weights: list[Any] = []

    def add_node(operator: str, *inputs: str | Tensor, **attributes: Any) -> str:
        names = []
        for value in inputs:
            if isinstance(value, str):
                names.append(value)
            else:
                names.append(f"weight{len(weights)}")
                weights.append(onnx.numpy_helper.from_array(value.numpy(), names[-1]))
        nodes.append(onnx.helper.make_node(operator, names, [f"x{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def add_conv(x: str, in_channels: int, channels: int, size: int = 3, stride: int = 1) -> str:
        weight = torch.randn(channels, in_channels, size, size) / (size * in_channels**0.5)
        return add_node("Conv", x, weight, strides=[stride] * 2, pads=[size // 2] * 4)

    def add_prelu(x: str, channels: int) -> str:
        return add_node("PRelu", x, torch.full((channels, 1, 1), 0.25))

    x, in_channels = add_prelu(add_conv("crops", 3, 64), 64), 64
    for channels, block_count in R50_STAGES:
        for stride in [2] + [1] * (block_count - 1):
            ones, zeros = torch.ones(in_channels), torch.zeros(in_channels)
            y = add_node("BatchNormalization", x, ones, zeros, zeros, ones)
            y = add_prelu(add_conv(y, in_channels, channels), channels)
            y = add_conv(y, channels, channels, stride=stride)
            shortcut = x if stride == 1 else add_conv(x, in_channels, channels, 1, 2)
            x, in_channels = add_node("Add", y, shortcut), channels
    x = add_node("MatMul", add_node("Flatten", x), torch.randn(512 * 7 * 7, 512))
    # A random network matches all faces, which would inflate the cost. Fourier features do not.
    x = add_node("LpNormalization", x)
    x = add_node("Sin", add_node("MatMul", x, FOURIER_FEATURE_SCALE * torch.randn(512, 512)))
    dtype = onnx.TensorProto.FLOAT
    crops = onnx.helper.make_tensor_value_info("crops", dtype, ["batch", 3, 112, 112])
    embedding = onnx.helper.make_tensor_value_info(x, dtype, ["batch", 512])
    graph = onnx.helper.make_graph(nodes, "r50", [crops], [embedding], weights)
    opsets = [onnx.helper.make_opsetid("", 13)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def render_zoom(image: Tensor, zoom: float) -> Tensor:
    max_width = min(image.shape[1], image.shape[0] * WIDTH / HEIGHT)
    frames = torch.empty(FRAME_COUNT, HEIGHT, WIDTH, 3)
    for frame, progress in zip(frames, torch.linspace(0, 1, FRAME_COUNT).tolist(), strict=True):
        width = round(max_width * (1 - zoom * progress))
        box = Box(0, (image.shape[1] - width) // 2, width * HEIGHT // WIDTH, width)
        frame.copy_(resize(box.crop(image), HEIGHT, WIDTH) + 0.005 * torch.randn_like(frame))
    return frames.clamp_(0, 1)


def build_full_subject(encoder: IdentityEncoder, frames: Tensor) -> Subject:
    # Detect the reference as in a frame: random weights match a face only at the same landmarks.
    reference = encoder.find(frames[0], [encoder.describe(frames[0])])[0]
    bank = Subject.from_identity(Identity(encoder, (reference,))).bank
    # The other anchors are mirrored, so that the window's detections are novel and cause evictions.
    mirrored = encoder.look(list(frames[: DEFAULT_BUDGET - 1].flip(2)), bank.views)
    anchors = [Anchor(detections.views[0], 1) for detections in mirrored]
    return Subject(replace(bank, anchors=(*bank.anchors, *anchors)), encoder)


def measure_stages(
    subject: Subject, frames: Tensor, directory: Path, repeats: int
) -> dict[str, str]:
    stride = FRAME_COUNT // TRACKED_FRAMES_PER_WINDOW
    latents, cache = Latents(torch.randn(1, 16, *LATENT_SHAPE)), WindowCache(directory / "windows")

    def track_and_write() -> object:
        tracking = track_subject(subject, frames[stride::stride])
        return update_bank(subject.bank, tracking), tracking.is_identity_mismatch, tracking.distance

    def encode_video() -> None:
        with open_video_writer(directory / "window.mp4", 16, HEIGHT, WIDTH) as write_frames:
            write_frames(frames)

    timings = {
        "Track and update the bank": measure_time(track_and_write, repeats),
        "Save": measure_time(lambda: cache.save("0" * 64, latents), repeats),
        "H.264": measure_time(encode_video, repeats),
    }
    timings["Total"] = Timing(*map(sum, zip(*timings.values(), strict=True)))
    return {name: f"{cpu:.2f} ({wall:.2f})" for name, (cpu, wall) in timings.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="a photograph; its largest face is the subject")
    parser.add_argument("--face-model", type=Path, help="an insightface pack's directory")
    parser.add_argument("--detector", type=Path, help="a detector, used with a random ArcFace-R50")
    parser.add_argument("--zoom", type=float, default=0.4, help="fraction of the width cropped")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    frames = render_zoom(read_image(args.image)[..., :3], args.zoom)

    with tempfile.TemporaryDirectory() as name:
        directory, encoders, face_directory = Path(name), {"none": load_encoder()}, args.face_model
        if args.detector:
            shutil.copy(args.detector, directory)
            write_random_r50(directory / "r50.onnx")
            face_directory = directory
        if face_directory:
            faces = FaceModel(face_directory)
            encoders[faces.recogniser_path.stem] = replace(encoders["none"], faces=faces)
        rows = []
        for label, encoder in encoders.items():
            subject = build_full_subject(encoder, frames)
            rows.append((label, measure_stages(subject, frames, directory, args.repeats)))
    print(f"{torch.get_num_threads()} PyTorch threads; CPU seconds (wall seconds)")
    print_table("Face model", rows)


if __name__ == "__main__":
    main()
