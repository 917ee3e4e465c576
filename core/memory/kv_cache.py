"""The capture pass and the K/V cache: one model's keys and values for the selected anchors."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from ..attention.affinity import compute_affinities
from ..attention.layout import (
    AttentionHook,
    AttentionHooks,
    AttentionInputs,
    MergeOutput,
    TokenLayout,
)
from ..attention.read import KeyGroup, build_query_rotation, compute_memory_attention
from ..attention.rope import Rotation
from .routing import Router
from .selection import AnchorLatent, SelectedTokens
from .settings import MemorySettings

# At strength 1, each reference has the attention mass of this many windows. Anchors do not divide
# one weight among them: a side that only one anchor shows would fade as others were added.
ANCHOR_WEIGHT = 8.0
# The standard deviation of the memory's temporal offset, as a fraction of that offset. With an
# exact offset, one RoPE phase would dominate.
OFFSET_DEVIATION = 1 / 3
# With several characters, at most this many of the blocks that read also vote on the routing.
MAX_VOTING_BLOCKS = 4

type BuildHooks = Callable[[TokenLayout], AttentionHooks]
# A backend's forward pass on one image: (input latent, clean latent, sigma, build_hooks).
type RunCapturePass = Callable[[Tensor, Tensor, float, BuildHooks], object]


class NeverReadError(ValueError):
    """No step of a window reads the memory."""


class AnchorKVCache:
    """Keeps one model's captured K/V in RAM between windows, and evicts the least recently used."""

    def __init__(self, settings: MemorySettings, strength: float, block_count: int) -> None:
        if not 0 < strength < math.inf:
            raise ValueError(f"strength is {strength:g}, but must be above 0, or 0 for no memory.")
        self.settings, self.strength = settings, strength * settings.gain
        self.blocks = settings.get_block_range(block_count)
        # Whether any block has read since the cache was created.
        self.was_read = False
        # Each is [block, (key, value), head, token, channel], by anchor and capture sigma.
        self._captures: OrderedDict[tuple[AnchorLatent, float], Tensor] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(capture.nbytes for capture in self._captures.values())

    def gather_kv(
        self, selected: SelectedTokens, sigma: float, run_capture_pass: RunCapturePass
    ) -> dict[AnchorLatent, Tensor]:
        """Return the selected tokens' K/V for each anchor, capturing those that are not cached."""
        # An anchor that is selected again later is a new AnchorLatent.
        for key in [key for key in self._captures if key[0] not in selected]:
            del self._captures[key]
        gathered = {}
        for anchor, indices in selected.items():
            capture = self._captures.pop((anchor, sigma), None)
            if capture is None:
                capture = self._capture_kv(anchor, sigma, run_capture_pass)
            gathered[anchor] = capture[..., indices, :]
            self._captures[anchor, sigma] = capture
            while self.nbytes > self.settings.cache_gigabytes * 1e9:
                self._captures.popitem(last=False)
        return gathered

    def _capture_kv(
        self, anchor: AnchorLatent, sigma: float, run_capture_pass: RunCapturePass
    ) -> Tensor:
        """Run the model on `anchor`, and return its subject's K/V moved to RoPE time 0."""
        settings = self.settings
        head_groups: dict[int, list[Tensor]] = defaultdict(list)

        def build_hooks(layout: TokenLayout) -> AttentionHooks:
            times, columns = layout.get_position_ids()
            offsets = -times[0], -settings.spread * columns[anchor.tokens % len(columns)]
            deviation = OFFSET_DEVIATION * settings.age * layout.step
            rotation = layout.rope.build_rotation(*offsets, layout.head_dim, deviation)

            def record_kv(block: int, inputs: AttentionInputs) -> None:
                tokens = layout.start % inputs.key.shape[2] + anchor.tokens
                key, value = (x[:, :, tokens].cpu() for x in (inputs.key, inputs.value))
                key = rotation.select(inputs.heads).apply(key.float()).to(value.dtype)
                head_groups[block].append(torch.cat([key, value]))

            return {block: partial(record_kv, block) for block in self.blocks}

        # By default no noise is added: one fixed sample would be copied into every window.
        latent = (1 - sigma) * anchor.latent
        if settings.capture == "noised":
            noise = torch.randn(latent.shape, generator=torch.Generator().manual_seed(0))
            latent += sigma * noise.to(latent)
        run_capture_pass(latent, anchor.latent, sigma, build_hooks)
        if len(head_groups) != len(self.blocks):
            raise RuntimeError(
                f"The memory reached {len(head_groups)} of {len(self.blocks)} attention blocks. "
                "Another patch replaces this model's blocks or its attention; remove that patch."
            )
        return torch.stack([torch.cat(head_groups[block], dim=1) for block in self.blocks])


class _GroupKey(NamedTuple):
    character_index: int
    is_reference: bool


class WindowMemory:
    """The selected K/V and the RoPE tables of one window, on the model's device.

    They are moved at the first step that reads, and released with this object. Without a `router`,
    every token reads every character.
    """

    def __init__(
        self,
        cache: AnchorKVCache,
        selected: SelectedTokens,
        device: torch.device,
        router: Router | None = None,
    ) -> None:
        self._cache, self._selected, self._device, self._router = cache, selected, device, router
        self._capture_sigma: float | None = None
        # Each is [block, (key, value), head, token, channel].
        self._groups: dict[_GroupKey, Tensor] = {}
        self._gains = _compute_share_gains(selected)
        self._rotations: dict[object, Rotation] = {}

    def build_hooks(
        self,
        sigma: float,
        schedule: Sequence[float],
        layout: TokenLayout,
        run_capture_pass: RunCapturePass,
        frames: Sequence[int] | None = None,
    ) -> AttentionHooks:
        """Return the hooks for a model call at `sigma`, which lies in a step of `schedule`.

        `frames` are the indices of the call's latent frames in the window, if it has only some.
        """
        cache, settings = self._cache, self._cache.settings
        step, weights = find_step(schedule, sigma), {}
        for is_reference in {anchor.is_reference for anchor in self._selected}:
            if weight := settings.compute_step_weight(*step, is_reference=is_reference):
                weights[is_reference] = ANCHOR_WEIGHT * cache.strength * weight
        if not weights:
            return {}
        self._upload_kv(settings.get_capture_sigma(sigma), run_capture_pass)
        rotation, route = self._upload_rotation(layout), None
        if self._router:
            frames = frames or range(len(layout.times))
            route = self._router.open_route(step[0], layout, frames, self._device)
        biases: dict[_GroupKey, float | Tensor] = {}
        for key in self._groups:
            if key.is_reference in weights:
                bias = math.log(weights[key.is_reference] * self._gains[key])
                biases[key] = bias + route.biases[key.character_index] if route else bias
        voting_interval = math.ceil(len(cache.blocks) / MAX_VOTING_BLOCKS)

        def build_hook(index: int) -> AttentionHook:
            kvs = {key: kv[index] for key, kv in self._groups.items()}
            groups = [KeyGroup(kvs[key][0], kvs[key][1], bias) for key, bias in biases.items()]

            def read_memory(inputs: AttentionInputs) -> MergeOutput:
                cache.was_read = True
                if route and index % voting_interval == 0:
                    character_kvs = _concatenate_by_character(kvs)
                    route.affinities.add_(
                        compute_affinities(character_kvs, layout, rotation, route.stride, inputs)
                    )
                return compute_memory_attention(groups, layout, rotation, settings.top_k, inputs)

            return read_memory

        return {block: build_hook(index) for index, block in enumerate(cache.blocks)}

    def _upload_kv(self, capture_sigma: float, run_capture_pass: RunCapturePass) -> None:
        if capture_sigma == self._capture_sigma:
            return
        self._groups, parts = {}, defaultdict(list)
        gathered = self._cache.gather_kv(self._selected, capture_sigma, run_capture_pass)
        for anchor, kv in gathered.items():
            parts[_GroupKey(anchor.character_index, anchor.is_reference)].append(kv)
        for key, kvs in parts.items():
            self._groups[key] = torch.cat(kvs, dim=-2).to(self._device)
        self._capture_sigma = capture_sigma

    def _upload_rotation(self, layout: TokenLayout) -> Rotation:
        # Under context windows, the calls of one step can differ in layout.
        key, settings = (tuple(layout.times), tuple(layout.columns)), self._cache.settings
        if key not in self._rotations:
            dtype = torch.float32 if settings.top_k else next(iter(self._groups.values())).dtype
            rotation = build_query_rotation(layout, settings.age, settings.spread)
            self._rotations[key] = rotation.to(self._device, dtype)
        return self._rotations[key]


def _concatenate_by_character(kvs: dict[_GroupKey, Tensor]) -> list[Tensor]:
    by_character = groupby(kvs, lambda key: key.character_index)
    return [torch.cat([kvs[key] for key in keys], dim=-2) for _, keys in by_character]


def _compute_share_gains(selected: SelectedTokens) -> dict[_GroupKey, float]:
    """Return the factors that restore the attention mass that sharing the token budget removes."""
    character_count = len({anchor.character_index for anchor in selected})
    ratios = defaultdict(list)
    for anchor, indices in selected.items():
        ratio = min(len(anchor.tokens) / len(indices), character_count)
        ratios[_GroupKey(anchor.character_index, anchor.is_reference)].append(ratio)
    return {key: fmean(values) for key, values in ratios.items()}


def find_step(schedule: Sequence[float], sigma: float) -> tuple[float, float]:
    """Return the interval of `schedule` that holds `sigma`. A solver may evaluate inside a step."""
    for start, end in pairwise(schedule):
        # Some hosts round sigma to an integer timestep.
        if sigma > end + min(1e-3, (start - end) / 2):
            return start, end
    return schedule[-2], schedule[-1]


def check_schedule_reads(settings: MemorySettings, schedules: Iterable[Sequence[float]]) -> None:
    """Before sampling: at least one step of one of the `schedules` must read the memory."""
    steps = (step for schedule in schedules for step in pairwise(schedule))
    if not any(settings.compute_step_weight(*step, is_reference=True) for step in steps):
        raise NeverReadError(
            f"No step gives the memory any weight between lowest_sigma ({settings.lowest_sigma:g}) "
            f"and highest_sigma ({settings.highest_sigma:g}), with fade_sigma at "
            f"{settings.fade_sigma:g}, so it would never be read. Widen that range, or lower "
            "fade_sigma."
        )


def check_was_read(kv_caches: Sequence[AnchorKVCache]) -> None:
    """After a window: at least one step of one model must have read the memory."""
    if kv_caches and not any(kv_cache.was_read for kv_cache in kv_caches):
        raise NeverReadError(
            "The memory was never read: a cache skipped every step that reads it. Lower the "
            "cache's threshold."
        )
