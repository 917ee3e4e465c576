"""The frozen base model, and the training objective (Eq. 6) for clips of one size."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...core.adapter.losses import (
    compute_consistency_loss,
    compute_diffusion_loss,
    compute_face_loss,
)
from ...core.adapter.onnx_module import OnnxModule
from ...core.attention.layout import AttentionHooks, AttentionInputs, MergeOutput, get_token_grid
from ...core.identity.alignment import crop_aligned_faces
from ...core.memory.kv_cache import AnchorKVCache, WindowMemory
from ...core.memory.selection import AnchorLatent, TokenBudget
from ...core.wan import TIME_STRIDE, get_wan_memory_defaults
from ..diffusers_backend.attention import build_layout, run_capture_pass
from ..diffusers_backend.models import WanModel, load_model
from .dataset import SigmaDistribution, TrainingSample

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "no": torch.float32}
LOSS_NAMES = ("diffusion", "face", "consistency")
# Above this sigma the pose is undecided, and the face loss would force the target's position.
MAX_FACE_LOSS_SIGMA = 0.9
# An aligned crop lies within this multiple of the landmarks' radius from their center.
FACE_CROP_RADIUS = 2.5


@dataclass(frozen=True)
class BaseModel:
    """`model` holds the VAE and the text encoder. `transformer` is the expert to train for."""

    name: str
    model: WanModel
    transformer: Any
    sigmas: SigmaDistribution

    @classmethod
    def load(cls, source: str, expert: str, device: torch.device) -> Self:
        model = load_model(source)
        pipeline, name = model.pipeline, Path(source).resolve().name
        if model.needs_start_image:
            raise ValueError(
                f"{source} is an image-to-video model, which would copy the character from its "
                "first frame and ignore the adapter. Train on the matching text-to-video model."
            )
        shift = pipeline.scheduler.config.get("flow_shift") or pipeline.scheduler.config["shift"]
        sigmas = SigmaDistribution(shift)
        transformer = model.experts[0 if expert == "high" else -1]
        if boundary := pipeline.config.get("boundary_ratio"):
            name += f" ({expert} noise)"
            sigma_range = (boundary, 1.0) if expert == "high" else (0.0, boundary)
            sigmas = SigmaDistribution(shift, *sigma_range)
        # The transformer moves to the device only after the text encoder has been released.
        pipeline.remove_all_hooks()
        pipeline.transformer = pipeline.transformer_2 = None
        for module in filter(None, (transformer, pipeline.vae)):
            module.requires_grad_(False)
        pipeline.to(device)
        return cls(name, model, transformer, sigmas)

    def prepare_training(
        self, device: torch.device, precision: str, *, checkpointing: bool
    ) -> None:
        self.model.pipeline.text_encoder = None
        # The modulation and RoPE tables keep their dtype.
        for layer in self.transformer.modules():
            if isinstance(layer, nn.Linear | nn.Conv3d | nn.RMSNorm):
                layer.to(DTYPES[precision])
        self.transformer.to(device)
        if checkpointing:
            self.transformer.enable_gradient_checkpointing()


@dataclass(frozen=True)
class Objective:
    """`loss_weights` follow `LOSS_NAMES`. Without a `recognizer`, the face loss is 0."""

    base: BaseModel
    loss_weights: Tensor
    recognizer: OnnxModule | None
    face_latent_count: int

    @torch.no_grad()
    def build_memory_hooks(self, samples: Sequence[TrainingSample]) -> AttentionHooks:
        """Return the hooks with which each sample reads its own anchors."""
        hooks = [self._capture_anchors(sample) if sample.anchors else {} for sample in samples]
        blocks = set[int]().union(*hooks)
        return {block: partial(_read_per_sample, hooks, block) for block in blocks}

    def compute_losses(self, samples: Sequence[TrainingSample]) -> Tensor:
        """Return each of `LOSS_NAMES`, summed over `samples`."""
        transformer = self.base.transformer
        device = transformer.device
        # Cast before stacking: bf16 autocast rejects the cache's float16.
        clean = torch.stack([x.clip.latents.float() for x in samples]).to(device)
        warped = torch.stack([x.clip.warped_latents.float() for x in samples]).to(device)
        noise = torch.stack([x.noise for x in samples]).to(device)
        text = torch.cat([x.text.to(clean) for x in samples])
        sigma = torch.tensor([x.sigma for x in samples], device=device).view(-1, 1, 1, 1, 1)
        noised = clean.lerp(noise, sigma)
        velocity = transformer(noised, 1000 * sigma.flatten(), text).sample.float()
        denoised = noised - sigma * velocity
        diffusion_loss = len(samples) * compute_diffusion_loss(velocity, clean, noise)
        face_loss = self._compute_face_loss(samples, denoised)
        consistency_loss = len(samples) * compute_consistency_loss(denoised, warped)
        return torch.stack([diffusion_loss, face_loss, consistency_loss])

    def _capture_anchors(self, sample: TrainingSample) -> AttentionHooks:
        transformer = self.base.transformer
        settings = get_wan_memory_defaults(len(transformer.blocks))
        shape = sample.clip.latents.shape
        rows, columns = get_token_grid(shape)
        budget = TokenBudget(shape[1] * rows * columns, settings.token_share, len(sample.anchors))
        selected = {}
        for anchor in sample.anchors:
            if (indices := budget.allocate_tokens(len(anchor.subject_tokens))) is not None:
                selected[AnchorLatent(anchor.anchor_latent.float(), anchor.subject_tokens)] = (
                    indices
                )
        text = sample.text.to(transformer.device, torch.float32)
        capture = partial(run_capture_pass, transformer, text, None)
        kv_cache = AnchorKVCache(settings, 1.0, len(transformer.blocks))
        memory, step = WindowMemory(kv_cache, selected, text.device), [sample.sigma] * 2
        return memory.build_hooks(sample.sigma, step, build_layout(transformer, shape), capture)

    def _compute_face_loss(self, samples: Sequence[TrainingSample], denoised: Tensor) -> Tensor:
        faces, targets = [], []
        for sample, latents in zip(samples, denoised, strict=True):
            landmarks = sample.clip.landmarks[: self.face_latent_count]
            indices = landmarks[:, 0, 0].isfinite().nonzero()[:, 0]
            if self.recognizer and sample.sigma < MAX_FACE_LOSS_SIGMA and len(indices):
                faces.append(self._decode_faces(latents, indices, landmarks[indices]))
                targets.append(sample.clip.faces[indices] / 255)
        if not (self.recognizer and faces):
            return denoised.new_zeros(())
        distances = compute_face_loss(
            self.recognizer, torch.cat(faces).to(denoised), torch.cat(targets).to(denoised)
        )
        return torch.stack([x.mean() for x in distances.split(list(map(len, faces)))]).sum()

    def _decode_faces(self, latents: Tensor, indices: Tensor, landmarks: Tensor) -> Tensor:
        """Decode only the region around the face. A causal VAE must start at the first latent."""
        stride = self.base.model.spatial_stride
        centers = landmarks.mean(1, keepdim=True)
        radii = FACE_CROP_RADIUS * (landmarks - centers).norm(dim=-1).amax(1).view(-1, 1, 1)
        low = ((centers - radii).amin((0, 1)) / stride).floor().clamp(min=0)
        high = ((centers + radii).amax((0, 1)) / stride).ceil()
        (left, top), (right, bottom) = low.long().tolist(), high.long().tolist()
        region = latents[None, :, : int(indices[-1]) + 1, top:bottom, left:right]
        frames = self.base.model.vae.decode(region.cpu())[TIME_STRIDE * indices].float()
        return crop_aligned_faces(frames, landmarks - stride * low)


def _read_per_sample(
    hooks: Sequence[AttentionHooks], block: int, inputs: AttentionInputs
) -> MergeOutput:
    merges = []
    splits = inputs.query.split(1), inputs.key.split(1), inputs.value.split(1)
    for sample_hooks, query, key, value in zip(hooks, *splits, strict=True):
        hook = sample_hooks.get(block)
        merges.append(hook(AttentionInputs(query, key, value)) if hook else None)

    def merge_outputs(output: Tensor) -> Tensor:
        pairs = zip(merges, output.split(1), strict=True)
        return torch.cat([merge(part) if merge else part for merge, part in pairs])

    return merge_outputs
