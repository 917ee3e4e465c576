import os
import random
from dataclasses import replace
from pathlib import Path

import av
import pytest
import torch
from hypothesis import settings

from temporal_id.benchmarks.demo_model.classifier import load_classifier
from temporal_id.cli.encoders import load_encoder
from temporal_id.cli.files import read_image
from temporal_id.core.identity.encoder import Identity
from temporal_id.core.memory.bank import MAX_THRESHOLD, Subject
from temporal_id.demo.world.character import sample_character
from temporal_id.demo.world.references import render_reference_image
from temporal_id.tests import harness

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")

# Workers share the cores, and so do the servers and commands that they start.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, os.cpu_count() // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


@pytest.fixture(autouse=True)
def _seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def project():
    return Path(__file__).parent.parent


@pytest.fixture(scope="session")
def comfyui_path():
    path = harness.PATH
    if not (path / "comfy").is_dir():
        pytest.skip(f"No ComfyUI in {path}. Install it with comfy-cli, or set COMFYUI_PATH.")
    return path


@pytest.fixture(scope="session")
def comfy(comfyui_path, tmp_path_factory):
    """The real ComfyUI, imported into the test process."""
    return harness.start_comfyui(tmp_path_factory.mktemp("comfyui"))


@pytest.fixture(scope="session")
def photographs():
    """A painted portrait, and the 1927 Solvay conference."""
    directory = Path(os.environ.get("TEMPORAL_ID_FACES", ""))
    if not (directory / "group.jpg").exists():
        pytest.skip("Set TEMPORAL_ID_FACES to a directory with portrait.jpg and group.jpg.")
    return {name: read_image(directory / f"{name}.jpg")[..., :3] for name in ("portrait", "group")}


@pytest.fixture(scope="session")
def head_masks(photographs):
    """Masks for six adjacent heads in the group photograph."""
    corners = [(705, 677), (942, 663), (1105, 664), (1256, 666), (503, 671), (320, 676)]
    masks = torch.zeros(len(corners), *photographs["group"].shape[:2])
    for mask, (x, y) in zip(masks, corners, strict=True):
        mask[y : y + 112, x : x + 74] = 1
    return masks


@pytest.fixture(scope="session")
def encoder():
    return load_encoder()


@pytest.fixture(scope="session")
def build_subject(encoder):
    def build(*images, **options):
        identity = Identity.from_images(encoder, images)
        return Subject.from_identity(identity, **options)

    return build


@pytest.fixture(scope="session")
def subject(build_subject):
    return build_subject(render_reference_image(0))


@pytest.fixture(scope="session")
def frozen_subject(subject):
    """A frozen bank skips tracking, which takes longer than sampling a small model."""
    return subject._replace(bank=replace(subject.bank, threshold=MAX_THRESHOLD))


@pytest.fixture(scope="session")
def compute_color_error():
    """The fraction of predicted hair, skin and shirt labels that differ from character `seed`'s."""
    classifier = load_classifier()

    def compute_error(frames, seed):
        character = sample_character(random.Random(seed), held_out=True)
        prediction = classifier.classify_frames(frames)
        is_wrong = prediction.labels != torch.tensor(character)
        return is_wrong[:, :3][prediction.label_visibility[:, :3]].float().mean()

    return compute_error


@pytest.fixture(scope="session")
def read_video():
    def read(path):
        with av.open(str(path)) as file:
            frames = [torch.from_numpy(f.to_ndarray(format="rgb24")) for f in file.decode(video=0)]
            return torch.stack(frames) / 255, file.streams.video[0].codec_context.name

    return read
