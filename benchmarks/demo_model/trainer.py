"""The resumable training loop for all toy models."""

import logging
import random
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from .precision import mixed_precision, use_muon_precision

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL = 250
WARMUP_STEPS = 100
DECAY_FRACTION = 0.4


def train_model(
    model: nn.Module,
    compute_loss: Callable[[random.Random], Tensor],
    steps: int,
    learning_rate: float,
    checkpoint: Path,
    muon_layers: Iterable[nn.Module] = (),
) -> None:
    """Train up to `steps`, resuming from `checkpoint`, whose stem and the step seed each batch.

    Muon optimizes the matrices and kernels of `muon_layers`, and AdamW all other parameters.
    """
    # Muon accepts only 2D parameters, so it is given flattened views.
    matrix_views = {}
    for layer in muon_layers:
        for weight in layer.parameters():
            if weight.ndim > 1:
                matrix_views[weight] = weight.detach().view(len(weight), -1)
    other_weights = [weight for weight in model.parameters() if weight not in matrix_views]
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(
            other_weights, learning_rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True
        )
    ]
    if matrix_views:
        views = list(matrix_views.values())
        optimizers.append(
            torch.optim.Muon(views, learning_rate, 0.02, adjust_lr_fn="match_rms_adamw")
        )
    components: list[nn.Module | torch.optim.Optimizer] = [model, *optimizers]
    completed_steps = 0
    if checkpoint.exists():
        completed_steps, states = torch.load(checkpoint, weights_only=True)
        for component, state in zip(components, states, strict=True):
            component.load_state_dict(state)

    device = next(model.train().parameters()).device.type
    losses, start_time = [], time.monotonic()
    for step in range(completed_steps + 1, steps + 1):
        torch.manual_seed(step)
        with mixed_precision(device):
            loss = compute_loss(random.Random(f"{checkpoint.stem} {step}"))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for weight, view in matrix_views.items():
            assert weight.grad is not None
            view.grad = weight.grad.flatten(1)
        lr_multiplier = min(step / WARMUP_STEPS, 1, (1 - (step - 1) / steps) / DECAY_FRACTION)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * lr_multiplier
            with use_muon_precision(device):
                optimizer.step()
        model.zero_grad()
        losses.append(loss.detach())

        if step % CHECKPOINT_INTERVAL == 0 or step == steps:
            save_atomically((step, [x.state_dict() for x in components]), checkpoint)
            mean_loss = torch.stack(losses).mean()
            step_seconds = (time.monotonic() - start_time) / len(losses)
            message = "%s %d/%d: loss %.4f, %.3f s/step"
            logger.info(message, checkpoint.stem, step, steps, mean_loss, step_seconds)
            losses, start_time = [], time.monotonic()
    model.eval()


def save_atomically(value: object, path: Path) -> None:
    temporary_path = path.with_suffix(".partial")
    torch.save(value, temporary_path)
    temporary_path.replace(path)
