"""Fixtures that run `temporal-id train` on a few short videos of the demo's characters."""

import pytest
import torch
from accelerate.state import AcceleratorState

from temporal_id.benchmarks.demo_model import precision
from temporal_id.benchmarks.demo_model.dataset import write_training_videos
from temporal_id.benchmarks.demo_model.recognizer import train_recognizer
from temporal_id.cli.main import main

SMALL_RUN = "--window 5 --width 32 --priming 2 --steps 4 --batch 4 --rate 0.01 --precision no"


def keep_muon_in_float32(patch=setattr):
    """Muon's bf16 amplifies a gradient's last bit to several percent of a short run's weights."""

    def step_in_float32(optimizer, step=torch.optim.Muon.step):
        with precision.use_muon_precision("cpu"):
            return step(optimizer)

    patch(precision, "HAS_BF16", False)
    patch(torch.optim.Muon, "step", step_in_float32)


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    write_training_videos(directory / "videos", 3, 15)
    with torch.enable_grad():
        train_recognizer(2, directory / "recognizer.onnx")
    return directory


@pytest.fixture(scope="session")
def build_train_arguments(dataset_directory):
    def build(output, options="", model="demo", videos=dataset_directory / "videos"):
        paths = [str(model), str(videos), f"-o{output}", f"--cache={dataset_directory / 'cache'}"]
        if model == "demo":
            paths.append(f"--recogniser={dataset_directory / 'recognizer.onnx'}")
        return ["train", *paths, *SMALL_RUN.split(), *options.split()]

    return build


@pytest.fixture(scope="session")
def run_training(build_train_arguments):
    def run(output, *args, **kwargs):
        # accelerate allows one precision for each process.
        AcceleratorState._reset_state(reset_partial_state=True)
        with torch.enable_grad():
            main(build_train_arguments(output, *args, **kwargs))
        return output

    return run


@pytest.fixture(scope="session")
def adapter_path(run_training, dataset_directory):
    return run_training(dataset_directory / "adapters" / "trained.safetensors")


@pytest.fixture
def float32_adapter_path(run_training, tmp_path, monkeypatch):
    """Muon stays in float32 for the requesting test's own runs too."""
    keep_muon_in_float32(monkeypatch.setattr)
    return run_training(tmp_path / "float32.safetensors")
