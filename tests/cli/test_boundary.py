"""The diffusers backend corrects a window's boundary as ComfyUI's does, under any solver."""

import diffusers
import pytest
import torch

from temporal_id.cli.diffusers_backend.backend import DiffusersBackend, Job
from temporal_id.cli.diffusers_backend.models import SamplingConfig, load_demo
from temporal_id.core.pipeline import WindowRequest
from temporal_id.core.video.schedule import Window

SCHEDULERS = {
    "euler": lambda: diffusers.FlowMatchEulerDiscreteScheduler(shift=8.0),
    "unipc": lambda: diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=8.0
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_boundary_correction_survives_the_solver(name, monkeypatch):
    """The model predicts 0 in the noisiest steps, and afterwards the x0 that its input implies."""
    model, predictions = load_demo("cpu"), []
    model.pipeline.scheduler = SCHEDULERS[name]()
    backend = DiffusersBackend(model, Job("plays", SamplingConfig(80, 128, 21, steps=20, cfg=1.0)))
    noise = torch.randn(1, 16, 6, 10, 16, generator=torch.Generator().manual_seed(0))
    overlap = torch.rand(5, 80, 128, 3)
    fixed = model.vae.encode(overlap)[:, :, -1]

    def predict_velocity(hidden_states, timestep, **_):
        sigma = float(timestep.max()) / 1000
        if sigma < 0.9 and not predictions:
            predictions.append((hidden_states - sigma * noise) / (1 - sigma))
        return ((hidden_states - (predictions[0] if predictions else 0)) / sigma,)

    monkeypatch.setattr(model.pipeline.transformer, "forward", predict_velocity)
    backend.denoise(WindowRequest(Window(0, 0, 0, 21, 5), 0, overlap))
    fractions = (predictions[0] * fixed[:, :, None]).sum((0, 1, 3, 4)) / fixed.square().sum()
    assert fractions[2:5].tolist() == pytest.approx([0.65, 0.42, 0.27], abs=0.03)
