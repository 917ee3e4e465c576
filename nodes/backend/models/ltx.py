"""LTX-Video, and LTX-2 with its audio."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F

from ....core.attention.layout import TokenLayout
from ....core.attention.rope import RotaryEmbedding
from ....core.memory.settings import MemorySettings
from ....core.video.compression import TemporalCompression
from ..compat import BlockSlot, Cond, Options
from ..sampling.conditioning import MaskedLatent, TimedInput, WindowConditioning
from .spec import AudioFormat, ModelSpec

AXIS_COUNT = 3


class Guide(NamedTuple):
    """`frames` maps the index of each appended latent frame to the video frames that it guides."""

    frames: dict[int, range]
    attention_entry: Cond | None
    is_end_frame: bool

    @property
    def span(self) -> range:
        ranges = list(self.frames.values())
        return range(ranges[0].start, ranges[-1].stop)


def _list_guides(cond: Cond, window: WindowConditioning) -> list[Guide]:
    if window.guides is None or cond.get("keyframe_idxs") is None:
        return []
    frame_tokens = window.shape[3] * window.shape[4]
    ranges = [range(*pair) for pair in cond["keyframe_idxs"][0, 0, ::frame_tokens].long().tolist()]
    entries = cond.get("guide_attention_entries") or [None] * len(ranges)
    sizes = (entry["pre_filter_count"] // frame_tokens if entry else 1 for entry in entries)
    last_stride = window.clip_frame_count - window.compression.stride
    guides = []
    for (first, stop), entry in zip(pairwise(accumulate(sizes, initial=0)), entries, strict=True):
        is_end_frame = ranges[first].start > 0 and ranges[stop - 1].start >= last_stride
        guides.append(Guide({i: ranges[i] for i in range(first, stop)}, entry, is_end_frame))
    return guides


def _select_guides(cond: Cond, window: WindowConditioning) -> list[tuple[Guide, list[int], int]]:
    """Return each guide in `window`, the indices of its latent frames there, and its time shift."""
    selected = []
    for guide in _list_guides(cond, window):
        indices, shift = list(guide.frames), -window.start_frame
        if guide.is_end_frame:
            is_used, shift = window.uses_end_frame, window.frame_count - window.clip_frame_count
        elif guide.span.stop <= 0:
            # Frames from before the video lead into its first window.
            is_used = window.uses_start_frame
        else:
            is_used = window.uses_guide(guide.span)
            indices = [
                index
                for index, frames in guide.frames.items()
                if window.overlaps(frames) or (window.uses_start_frame and frames.start < 0)
            ]
        if is_used:
            selected.append((guide, indices, shift))
    return selected


def _slice_attention_entry(entry: Cond, guide: Guide, indices: list[int]) -> Cond:
    count, (_, height, width) = len(guide.frames), entry["latent_shape"]
    if len(indices) == count:
        return entry
    mask = entry.get("pixel_mask")
    if mask is not None:
        by_latent = F.adaptive_avg_pool3d(mask.float(), (count, None, None))
        mask = by_latent[:, :, [index - min(guide.frames) for index in indices]]
    return entry | {
        "pre_filter_count": entry["pre_filter_count"] // count * len(indices),
        "latent_shape": [len(indices), height, width],
        "pixel_mask": mask,
    }


def _encode_end_image(window: WindowConditioning) -> tuple[Cond, MaskedLatent] | None:
    """Return the conditioning and the latent frame of a guide for the window's end image."""
    from comfy_extras.nodes_lt import LTXVAddGuide

    if window.end_image is None:
        return None
    image, index = window.end_image

    def add_guide() -> tuple[Cond, MaskedLatent]:
        empty: list[tuple[None, Cond]] = [(None, {})]
        arguments = window.vae, {"samples": torch.zeros(window.shape)}, image[None], index, 1.0
        positive, _, latent = LTXVAddGuide.execute(empty, empty, *arguments)
        return positive[0][1], MaskedLatent.from_prefix(latent["samples"][:, :, -1:], 1)

    return window.get_or_compute("end image", add_guide)


class LtxSpec(ModelSpec):
    fps = 25
    compression = TemporalCompression(stride=8)
    patch_size = 1
    single_window_keys: ClassVar = {"generated_keyframes": "LTXV Add Generated Keyframes"}

    @property
    def supports_end_image(self) -> bool:
        return True

    @property
    def head_count(self) -> int:
        return int(self.transformer.num_attention_heads)

    @property
    def block_slots(self) -> list[BlockSlot]:
        return [("double_block", i) for i in range(len(self.transformer.transformer_blocks))]

    @property
    def memory_defaults(self) -> MemorySettings:
        # Reading in the last quarter of the blocks over-sharpens. Most RoPE frequencies are far
        # higher than Wan's, so any offset in time or in x would blur most of each key.
        return MemorySettings(first_block=0.5, last_block=0.77, spread=0.0, age=0.0)

    def get_attention_layer(self, block_index: int) -> Any:
        return self.transformer.transformer_blocks[block_index].attn1

    def get_fps(self, cond: Cond) -> float:
        return float(cond.get("frame_rate", self.fps))

    @cached_property
    def _rope(self) -> RotaryEmbedding:
        """Positions are seconds and pixels. The axes are interleaved across all heads' channels."""
        model = self.transformer
        frequencies = model.freq_grid_generator(
            model.positional_embedding_theta, AXIS_COUNT, model.inner_dim, "cpu"
        )
        by_axis = torch.diag(2 / torch.tensor(model.positional_embedding_max_pos))
        frequencies = (by_axis[:, None] * frequencies[:, None]).flatten(1)
        frequencies = F.pad(frequencies, (model.inner_dim // 2 - frequencies.shape[1], 0))
        is_split_half = model.split_positional_embedding.name == "SPLIT"
        return RotaryEmbedding(
            frequencies.view(AXIS_COUNT, model.num_attention_heads, -1), is_split_half
        )

    def build_layout(self, shape: Sequence[int], inputs: Cond, options: Options) -> TokenLayout:
        model, stride, fps = self.transformer, self.compression.stride, self.get_fps(inputs)
        edges = stride * torch.arange(shape[2] + 1.0)
        if model.causal_temporal_positioning:
            edges = (edges + 1 - stride).clamp(min=0)
        times = (edges[:-1] + edges[1:]) / 2 if model.use_middle_indices_grid else edges[:-1]
        # Relative to the first frame, so that the rounding error of large angles cancels.
        seconds = ((times - times[0]) / fps).tolist()
        width = model.vae_scale_factors[2]
        columns = range(0, width * shape[4], width)
        head_dim = model.inner_dim // self.head_count
        return TokenLayout(seconds, shape[3], columns, self._rope, head_dim, stride / fps)

    def has_self_attention(self, options: Options) -> bool:
        return options.get("run_vx", True) and not options.get("stg_skip_self_attn")

    def count_extra_frames(self, cond: Cond, shape: Sequence[int]) -> tuple[int, int]:
        positions = cond.get("keyframe_idxs")
        return 0, 0 if positions is None else positions.shape[2] // (shape[3] * shape[4])

    def has_start_frame(self, cond: Cond, window: WindowConditioning) -> bool:
        return any(guide.span == range(1) for guide in _list_guides(cond, window))

    def has_end_frame(self, cond: Cond, window: WindowConditioning) -> bool:
        return any(guide.is_end_frame for guide in _list_guides(cond, window))

    def list_timed_inputs(self, cond: Cond, window: WindowConditioning) -> list[TimedInput]:
        """A guide that fills the graph's clip is an IC-LoRA's control or reference video."""
        clip_frames = range(window.clip_frame_count)
        return [
            TimedInput("LTXVAddGuide guide", guide.span, is_source=guide.span == clip_frames)
            for guide in _list_guides(cond, window)
            if not guide.is_end_frame and guide.span.stop > 0
        ]

    def build_conditioning(self, cond: Cond, window: WindowConditioning) -> Cond:
        positions, entries = [], []
        for guide, indices, shift in _select_guides(cond, window):
            by_frame = cond["keyframe_idxs"].unflatten(2, (-1, window.shape[3] * window.shape[4]))
            shifted = by_frame[:, :, indices].flatten(2, 3)
            shifted[:, 0] += shift
            if shift:
                # A latent that began before the window stands where the window's first one does.
                shifted[:, 0].clamp_(min=0)
            positions.append(shifted)
            if guide.attention_entry is not None:
                entries.append(_slice_attention_entry(guide.attention_entry, guide, indices))
        if end_guide := _encode_end_image(window):
            # The entries must describe all guides or none.
            if len(entries) == len(positions):
                entries += end_guide[0]["guide_attention_entries"]
            positions.append(end_guide[0]["keyframe_idxs"])
        return cond | {
            "keyframe_idxs": torch.cat(positions, dim=2) if positions else None,
            "guide_attention_entries": entries or None,
        }

    def add_extra_frames(
        self, video: MaskedLatent, cond: Cond, window: WindowConditioning
    ) -> MaskedLatent:
        if window.guides is not None:
            indices = [index for _, indices, _ in _select_guides(cond, window) for index in indices]
            video = video.concatenate(window.guides.select_frames(indices))
        end_guide = _encode_end_image(window)
        return video if end_guide is None else video.concatenate(end_guide[1])


class Ltx2Spec(LtxSpec):
    audio = AudioFormat(time_axis=2, latents_per_second=25)
