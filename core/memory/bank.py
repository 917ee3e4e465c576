"""The memory bank: the anchors of one character, as plain data."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..identity.detection import Detection
from ..identity.encoder import Identity, IdentityEncoder
from ..identity.matching import Gallery

DEFAULT_THRESHOLD = 0.15
# At this threshold nothing is written.
MAX_THRESHOLD = 2.0
DEFAULT_BUDGET, MAX_BUDGET = 32, 256


class Anchor(NamedTuple):
    """`entropy` is Eq. 2's value when the anchor was written. A user's reference has none."""

    detection: Detection
    entropy: float | None = None

    @property
    def is_reference(self) -> bool:
        return self.entropy is None


def check_budget(budget: int, reference_count: int) -> None:
    if not 1 <= budget <= MAX_BUDGET:
        raise ValueError(f"budget is {budget}, but must be from 1 to {MAX_BUDGET}.")
    if reference_count > budget:
        raise ValueError(
            f"budget is {budget}, but the identity has {reference_count} images, which are never "
            "evicted. Raise the budget or use fewer images."
        )


@dataclass(frozen=True)
class MemoryBank:
    """Immutable: an update returns a new bank. It holds images, so it suits any video model.

    `encoder_name` and `distance_scale` describe the encoder that computed the embeddings.
    """

    anchors: tuple[Anchor, ...]
    encoder_name: str
    distance_scale: float
    threshold: float = DEFAULT_THRESHOLD
    budget: int = DEFAULT_BUDGET

    @property
    def detections(self) -> list[Detection]:
        return [anchor.detection for anchor in self.anchors]

    @property
    def references(self) -> tuple[Detection, ...]:
        """The user's own images."""
        return tuple(anchor.detection for anchor in self.anchors if anchor.is_reference)

    @property
    def gallery(self) -> Gallery:
        written = [anchor.detection for anchor in self.anchors if not anchor.is_reference]
        return Gallery(self.references, written)

    @cached_property
    def embeddings(self) -> Tensor:
        return torch.stack([detection.embedding for detection in self.detections])

    @property
    def is_frozen(self) -> bool:
        return self.threshold >= MAX_THRESHOLD or len(self.references) >= self.budget

    def compute_distance(self, embedding: Tensor, others: Tensor) -> Tensor:
        return self.distance_scale * (1 - F.cosine_similarity(embedding, others, dim=-1))

    def compute_entropy(self, detection: Detection) -> float:
        """Eq. 2: identity entropy, the cosine distance from the centroid of the bank.

        It is the larger of ArcFace's distance and the body's, so that new clothes count too.
        """
        body_distance = float(self.compute_distance(detection.embedding, self.embeddings.mean(0)))
        faces = [known.face.embedding for known in self.detections if known.face]
        if not (detection.face and faces):
            return body_distance
        centroid = F.normalize(torch.stack(faces).mean(0), dim=0)
        return max(1 - float(detection.face.embedding @ centroid), body_distance)

    def compute_novelty(self, detection: Detection) -> float:
        """Return the distance from the nearest anchor. A new face alone is drift: it is ignored."""
        return float(self.compute_distance(detection.embedding, self.embeddings).min())

    def compute_pairwise_distances(self) -> Tensor:
        """Return [anchor, anchor], exactly symmetric so that the two of a pair tie."""
        cosines = self.embeddings @ self.embeddings.T
        return self.distance_scale * (1 - (cosines + cosines.T) / 2)


class Subject(NamedTuple):
    """A bank, and the encoder that tracks its character. A MEMORY_BANK socket carries one."""

    bank: MemoryBank
    encoder: IdentityEncoder

    @classmethod
    def from_identity(
        cls, identity: Identity, threshold: float = DEFAULT_THRESHOLD, budget: int = DEFAULT_BUDGET
    ) -> Self:
        check_budget(budget, len(identity.references))
        anchors, encoder = tuple(map(Anchor, identity.references)), identity.encoder
        bank = MemoryBank(anchors, encoder.name, encoder.distance_scale, threshold, budget)
        return cls(bank, encoder)

    @property
    def identity(self) -> Identity:
        return Identity(self.encoder, self.bank.references)
