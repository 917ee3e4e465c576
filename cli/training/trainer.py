"""Optimizers, encoder pretraining, the distributed training step, and checkpoints."""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import trange

from ...core.adapter.adapter import Adapter
from ...core.adapter.file import export_weights, import_weights
from ...core.adapter.onnx_module import OnnxModule
from ...core.serialization import FileFormat, get_pending_path
from ..diffusers_backend.adapter import register_block_hooks
from ..diffusers_backend.attention import add_attention_hooks
from .cache import CacheEntry
from .dataset import TrainingSample, stack_references
from .objective import Objective

# One safetensors file, because accelerate's own checkpoints are pickles.
CHECKPOINT_FORMAT = FileFormat(kind="training checkpoint", version=1)
WARMUP_FRACTION, DECAY_FRACTION = 0.02, 0.4
# The backbone may be pretrained, and α is one scalar that starts at 0.
BACKBONE_LR_MULTIPLIER, ALPHA_LR_MULTIPLIER = 0.3, 10.0
# The encoder is pretrained, and its gradients through the video model are noisy.
ENCODER_LR_MULTIPLIER = 0.2
PRETRAINING_BATCH_SIZE, PRETRAINING_LEARNING_RATE = 32, 3e-3
# The fraction of F_ID's variance that pretraining assigns to the identity embedding.
IDENTITY_VARIANCE_FRACTION = 0.6


def build_optimizers(adapter: Adapter, *, pretraining: bool = False) -> list[Optimizer]:
    """Return Muon for the linear layers' weights and AdamW for the other parameters."""
    module = adapter.encoder if pretraining else adapter
    multipliers = dict.fromkeys(module.parameters(), 1.0)
    if detail := adapter.encoder.detail:
        multipliers.update(dict.fromkeys(detail.backbone.parameters(), BACKBONE_LR_MULTIPLIER))
        multipliers[detail.alpha] = ALPHA_LR_MULTIPLIER
    if not pretraining:
        for parameter in adapter.encoder.parameters():
            multipliers[parameter] *= ENCODER_LR_MULTIPLIER

    def group_parameters(parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        # Checkpoints index the optimizer's state in this order.
        groups: dict[float, list[nn.Parameter]] = {}
        for parameter in parameters:
            groups.setdefault(multipliers[parameter], []).append(parameter)
        return [{"params": group, "lr_multiplier": key} for key, group in groups.items()]

    matrices = {layer.weight for layer in module.modules() if isinstance(layer, nn.Linear)}
    muon_groups = group_parameters([x for x in multipliers if x in matrices])
    adam_groups = group_parameters(
        [x for x in multipliers if x.requires_grad and x not in matrices]
    )
    return [
        torch.optim.Muon(muon_groups, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(adam_groups, betas=(0.9, 0.98), weight_decay=0.0),
    ]


def set_learning_rate(
    optimizers: Sequence[Optimizer], peak: float, step: int, step_count: int
) -> None:
    """Apply linear warmup and decay at `step`, counted from 0."""
    warmup = (step + 1) / (WARMUP_FRACTION * step_count)
    decay = (1 - step / step_count) / DECAY_FRACTION
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = peak * min(warmup, 1, decay) * group["lr_multiplier"]


def pretrain_encoder(
    adapter: Adapter,
    recognizer: OnnxModule,
    entries: Sequence[CacheEntry],
    step_count: int,
    accelerator: Accelerator,
) -> None:
    """Regress the mean of F_ID on a random projection of the recognizer's embedding.

    An untrained F_ID is nearly the same for every subject, and the diffusion loss is too noisy to
    change that quickly. This stage is cheap, because it does not run the video model.
    """
    device, rng = accelerator.device, random.Random(0)
    adapter.encoder.to(device)
    optimizers = build_optimizers(adapter, pretraining=True)

    @torch.no_grad()
    def load_batch() -> tuple[Tensor, Tensor, Tensor]:
        batch = rng.choices(entries, k=PRETRAINING_BATCH_SIZE)
        tokens, crops = stack_references([x.load_reference(x.window_index) for x in batch], device)
        return tokens, crops, F.normalize(recognizer(recognizer.resize_crops(crops)).float())

    embeddings = torch.cat([load_batch()[2] for _ in range(8)])
    mean, std = embeddings.mean(0), embeddings.var(0).sum().sqrt().clamp(min=1e-3)
    projection = torch.randn(len(mean), adapter.config.hidden_size).to(device)
    projection = projection * IDENTITY_VARIANCE_FRACTION**0.5 / std
    for step in trange(step_count, desc="pretraining", disable=not accelerator.is_main_process):
        with accelerator.autocast():
            tokens, crops, embeddings = load_batch()
            identity = adapter(tokens, crops).float()
        F.mse_loss(identity.mean(1), (embeddings - mean) @ projection).backward()
        set_learning_rate(optimizers, PRETRAINING_LEARNING_RATE, step, step_count)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


class Trainer:
    def __init__(
        self,
        accelerator: Accelerator,
        adapter: Adapter,
        objective: Objective,
        micro_batch_size: int,
    ) -> None:
        self.accelerator, self.adapter = accelerator, adapter
        self._objective, self._micro_batch_size = objective, micro_batch_size
        self._distributed_adapter = accelerator.prepare(adapter)
        self.optimizers = build_optimizers(adapter)
        self._scaler = accelerator.scaler or torch.GradScaler(enabled=False)

    def run_step(self, samples: Sequence[TrainingSample]) -> Tensor:
        """Train on this process's `samples`, and return each loss's mean over all processes."""
        micro_batches: list[Sequence[TrainingSample]] = []
        for _, group in groupby(sorted(samples, key=_get_shape), _get_shape):
            micro_batches += batched(group, self._micro_batch_size)
        losses = torch.zeros_like(self._objective.loss_weights)
        for batch in micro_batches:
            is_last = batch is micro_batches[-1]
            with nullcontext() if is_last else self.accelerator.no_sync(self._distributed_adapter):
                losses += self._accumulate_gradients(batch, len(samples))
        for optimizer in self.optimizers:
            self._scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(self.adapter.parameters(), 1.0)
        for optimizer in self.optimizers:
            self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()
        return self.accelerator.reduce(losses, "mean")

    def _accumulate_gradients(self, batch: Sequence[TrainingSample], sample_count: int) -> Tensor:
        accelerator, objective = self.accelerator, self._objective
        transformer = objective.base.transformer
        # As at inference, anchors are captured without the adapter.
        with accelerator.autocast():
            hooks = objective.build_memory_hooks(batch)
        tokens, crops = stack_references([x.reference for x in batch], accelerator.device)
        identity = self._distributed_adapter(tokens, crops)
        # The backward pass needs the hooks too: gradient checkpointing runs the blocks again.
        with (
            register_block_hooks(transformer, self.adapter.build_block_hooks(identity)),
            add_attention_hooks(transformer, hooks),
        ):
            with accelerator.autocast():
                losses = objective.compute_losses(batch) / sample_count
            accelerator.backward(losses @ objective.loss_weights)
        return losses.detach()

    def save_checkpoint(self, path: Path, settings: dict[str, Any], step: int) -> None:
        tensors = export_weights(self.adapter)
        for i, optimizer in enumerate(self.optimizers):
            for parameter_index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{i}/{parameter_index}/{name}": x for name, x in state.items()}
        fields = {"step": step, "settings": settings, "scaler": self._scaler.state_dict() or None}
        CHECKPOINT_FORMAT.save(path, tensors, fields)

    def load_checkpoint(self, path: Path) -> int:
        """Restore the weights and the optimizers, and return the number of completed steps."""
        tensors, fields = CHECKPOINT_FORMAT.load(_find_latest_checkpoint(path))
        import_weights(self.adapter, {key: x for key, x in tensors.items() if "/" not in key})
        for i, optimizer in enumerate(self.optimizers):
            state: dict[int, dict[str, Tensor]] = {}
            for key, tensor in tensors.items():
                if key.startswith(f"{i}/"):
                    _, parameter_index, name = key.split("/")
                    state.setdefault(int(parameter_index), {})[name] = tensor
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        if fields["scaler"]:
            self._scaler.load_state_dict(fields["scaler"])
        return int(fields["step"])


def check_checkpoint_settings(path: Path, settings: dict[str, Any]) -> None:
    """Raise ValueError if any of `settings` differs from its value in the checkpoint."""
    saved = CHECKPOINT_FORMAT.read_fields(_find_latest_checkpoint(path))["settings"]
    if changed := [name for name in settings if saved.get(name) != settings[name]]:
        changes = "; ".join(f"{x} was {saved.get(x)} and is {settings[x]}" for x in changed)
        raise ValueError(
            f"{path} is from another run ({changes}). Revert that to resume, choose another "
            "--output, or add --overwrite to restart."
        )


def _find_latest_checkpoint(path: Path) -> Path:
    """Return `path`, or its pending file if the last save found `path` open in another program."""
    pending = get_pending_path(path)
    is_newer = pending.exists() and pending.stat().st_mtime_ns >= path.stat().st_mtime_ns
    return pending if is_newer else path


def _get_shape(sample: TrainingSample) -> torch.Size:
    return sample.noise.shape
