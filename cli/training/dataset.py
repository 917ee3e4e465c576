"""Training samples. Each depends only on the seed and its index, not on processes or restarts."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.memory.selection import MIN_ANCHORS
from .cache import CacheEntry, Clip, Reference

# Classifier-free guidance also runs the adapter without the prompt.
CAPTION_DROPOUT = 0.1


class TrainingSample(NamedTuple):
    clip: Clip
    text: Tensor
    reference: Reference
    anchors: list[Reference]
    sigma: float
    noise: Tensor


class SigmaDistribution(NamedTuple):
    """Logit-normal with the timestep `shift`, truncated to an expert's range."""

    shift: float
    min_sigma: float = 0.0
    max_sigma: float = 1.0

    def compute_quantile(self, probability: float) -> float:
        logits = NormalDist(math.log(self.shift))
        low, high = (
            logits.cdf(math.log(sigma / (1 - sigma))) if 0 < sigma < 1 else sigma
            for sigma in (self.min_sigma, self.max_sigma)
        )
        probability = min(max(low + probability * (high - low), 1e-9), 1 - 1e-9)
        return 1 / (1 + math.exp(-logits.inv_cdf(probability)))


@dataclass(frozen=True)
class Dataset:
    entries: list[CacheEntry]
    empty_text: Tensor
    sigmas: SigmaDistribution
    batch_size: int
    memory_fraction: float
    seed: int

    def load_sample(self, index: int) -> TrainingSample:
        epoch, position = divmod(index, len(self.entries))
        order = _get_permutation(len(self.entries), f"{self.seed} epoch {epoch}")
        entry = self.entries[order[position]]
        rng = random.Random(f"{self.seed} draw {index}")
        clip = entry.load_clip()
        generator = torch.Generator().manual_seed(rng.getrandbits(63))
        noise = torch.randn(clip.latents.shape, generator=generator)
        # Sigmas are stratified over each batch.
        probability = (index % self.batch_size + rng.random()) / self.batch_size
        sigma = self.sigmas.compute_quantile(probability)
        text = self.empty_text if rng.random() < CAPTION_DROPOUT else entry.load_text()
        uses_memory = rng.random() < self.memory_fraction
        anchor_count = rng.randint(1, min(len(entry.reference_indices), MIN_ANCHORS))
        indices = rng.sample(entry.reference_indices, anchor_count)
        # As at inference, the adapter's reference is also the memory's first anchor.
        reference = entry.load_reference(indices[0])
        anchors = [reference, *map(entry.load_reference, indices[1:])] if uses_memory else []
        return TrainingSample(clip, text, reference, anchors, sigma, noise)


def stack_references(
    references: Sequence[Reference], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the dual-stream encoder's inputs: semantic tokens, and crops in 0..1."""
    tokens = torch.stack([reference.semantic_tokens.float() for reference in references])
    crops = torch.stack([reference.detail_crop for reference in references])
    return tokens.to(device), crops.to(device) / 255


@lru_cache(maxsize=2)
def _get_permutation(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)
