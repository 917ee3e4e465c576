"""Wan 2.1 and 2.2: text-to-video, image-to-video, 5B, Phantom, Bernini, VACE and ID-V2V."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....core.attention.layout import TokenLayout
from ....core.memory.settings import MemorySettings
from ....core.wan import FPS, TIME_STRIDE, build_wan_layout, get_wan_memory_defaults
from ..compat import Cond, Options
from ..sampling.conditioning import MaskedLatent, TimedInput, WindowConditioning, find_timed_latents
from .spec import ModelSpec, build_concat_keys, get_concat_latent

MAX_REFERENCES = 4
GRAY = 0.5
# Two paddings are the same if their decoded frames differ by less than this on average.
PADDING_TOLERANCE = 0.05
# The padding is sampled this far after the start image, whose ghost a VAE leaves just after it.
PADDING_SAMPLE_LATENTS = 4


def _encode_concat(window: WindowConditioning, padding: Tensor) -> MaskedLatent:
    """As Wan was trained: a fixed start image and end image, and `padding` in every other frame.

    The end image is held to the window's last frame, where first-last-frame models expect it.
    """
    frames = padding.repeat(window.frame_count, 1, 1, 1)
    is_padding = torch.ones(window.frame_count)
    if window.prefix_frames is not None:
        frames[0], is_padding[0] = window.prefix_frames[0], 0
    if window.end_image is not None:
        image, index = window.end_image
        frames[index:], is_padding[index:] = image, 0
    # The mask has one channel for each frame of a latent frame. The first frame fills all of its.
    is_padding = torch.cat([is_padding[:1].repeat(TIME_STRIDE - 1), is_padding])
    mask = is_padding.view(-1, TIME_STRIDE).T[None, :, :, None, None]
    latents = window.encode_frames(frames)
    return MaskedLatent(latents, mask.repeat(1, 1, 1, *latents.shape[3:]))


def _build_concat(window: WindowConditioning, concat: MaskedLatent | None) -> MaskedLatent:
    """Pad this window's images as the graph's `concat` is: with gray, or `ref_pad_image`."""
    gray_image = torch.full((*window.size, 3), GRAY)
    default = _encode_concat(window, gray_image)
    if concat is None:
        return default
    concat = concat.resize(*window.shape[3:])
    is_padding = ~concat.has_fixed_pixels[: window.shape[2]]
    if not is_padding.any():
        return default
    # A causal VAE decodes exactly only from the first latent on.
    count = int(is_padding.nonzero()[:PADDING_SAMPLE_LATENTS].max()) + 1
    probe = default
    if default.has_fixed_pixels[1:count].any():
        probe = _encode_concat(replace(window, end_image=None), gray_image)
    padding, gray = (window.decode_latents(x.values[:, :, :count])[-1] for x in (concat, probe))
    if (padding - gray).abs().mean() < PADDING_TOLERANCE:
        return default
    return _encode_concat(window, padding.cpu())


def _slice_context(latents: Tensor, window: WindowConditioning) -> Tensor:
    """Slice one of Bernini's videos. Its last latent is repeated past the output's last frame."""
    if latents.shape[2] == 1:
        return latents
    part = window.slice_video(latents)
    count = min(latents.shape[2], window.shape[2])
    return part[:, :, torch.arange(count).clamp(max=part.shape[2] - 1)]


class WanSpec(ModelSpec):
    fps = FPS

    @property
    def _extra_channels(self) -> int:
        return int(self.transformer.in_dim - self.channel_count)

    @property
    def is_supported(self) -> bool:
        """The control models condition their frames in other ways."""
        return self._extra_channels in (0, self.channel_count + TIME_STRIDE)

    @property
    def supports_end_image(self) -> bool:
        return bool(self._extra_channels)

    @property
    def memory_defaults(self) -> MemorySettings:
        return get_wan_memory_defaults(len(self.block_slots))

    def get_attention_layer(self, block_index: int) -> Any:
        return self.transformer.blocks[block_index].self_attn

    def build_layout(self, shape: Sequence[int], inputs: Cond, options: Options) -> TokenLayout:
        layout = build_wan_layout(shape, self.transformer.dim // self.transformer.num_heads)
        step, width = ((options.get("rope_options") or {}).get(f"scale_{a}", 1.0) for a in "tx")
        times, columns = [step * t for t in layout.times], [width * x for x in layout.columns]
        return layout._replace(times=times, columns=columns, step=step)

    def build_anchor_conditioning(self, latent: Tensor) -> Cond:
        return build_concat_keys(MaskedLatent.from_prefix(latent, 1))

    def has_start_frame(self, cond: Cond, window: WindowConditioning) -> bool:
        return bool(self._extra_channels)

    def list_timed_inputs(self, cond: Cond, window: WindowConditioning) -> list[TimedInput]:
        name = "Bernini source_video or reference_video"
        videos = [
            TimedInput(name, range(self.compression.count_frames(latents.shape[2])), is_source=True)
            for latents in cond.get("context_latents") or ()
            if latents.shape[2] > 1
        ]
        return videos + super().list_timed_inputs(cond, window)

    def build_conditioning(self, cond: Cond, window: WindowConditioning) -> Cond:
        if (references := cond.get("time_dim_concat")) is not None:
            cond = cond | {"time_dim_concat": self._add_anchors(references, window)}
        if contexts := cond.get("context_latents"):
            cond = cond | {"context_latents": [_slice_context(x, window) for x in contexts]}
        if not self._extra_channels:
            return cond
        concat = get_concat_latent(cond)

        def build_default() -> MaskedLatent:
            return window.get_or_compute("concat", lambda: _build_concat(window, concat))

        if concat is not None:
            sliced = window.slice_masked(concat, build_default)
            return cond | build_concat_keys(window.add_end_image(sliced, build_default))
        if window.uses_start_frame and window.end_image is None:
            return cond
        return cond | build_concat_keys(build_default())

    def _build_blank(self, latents: Tensor) -> Tensor:
        """Return the latents that the model sees as zeros."""
        return self.model.latent_format.process_out(torch.zeros_like(latents))

    def _are_blank(self, latents: Tensor) -> Tensor:
        """One boolean for each latent frame. The graph may have rounded them to half precision."""
        errors = (latents.float() - self._build_blank(latents.float())).abs()
        return errors.amax((0, 1, 3, 4)) < 0.01

    def _add_anchors(self, references: Tensor, window: WindowConditioning) -> Tensor:
        """Extend Phantom's references. Its image-free negative gets as many blanks."""
        free_count = max(0, MAX_REFERENCES - references.shape[2])
        extended = torch.cat([references.cpu(), *window.anchor_latents[:free_count]], dim=2)
        return self._build_blank(extended) if self._are_blank(references).all() else extended


class Wan5BSpec(WanSpec):
    fps = 24


def _build_vace_context(window: WindowConditioning) -> MaskedLatent:
    """Keep the prefix frames and the end image, and follow Footage's control video between."""
    from comfy_extras.nodes_wan import WanVaceToVideo

    frames = torch.full((window.frame_count, *window.size, 3), GRAY)
    masks = torch.ones(window.frame_count, *window.size)
    for target, control in zip((frames, masks), window.control or (None, None), strict=True):
        if control is not None:
            target[: len(control)] = control
    if (prefix := window.prefix_frames) is not None:
        frames[: len(prefix)], masks[: len(prefix)] = prefix, 0
    if window.end_image is not None:
        image, index = window.end_image
        frames[index:], masks[index:] = image, 0
    empty: list[tuple[None, Cond]] = [(None, {})]
    height, width = window.size
    arguments = window.vae, width, height, window.frame_count, 1, 1.0, frames, masks
    cond = WanVaceToVideo.execute(empty, empty, *arguments)[0][0][1]
    return MaskedLatent(cond["vace_frames"][0], cond["vace_mask"][0])


def _find_control(context: MaskedLatent) -> Tensor:
    """One boolean for each latent frame. Without a control video, both halves encode gray."""
    kept, changed = context.values[0].chunk(2)
    return (kept != changed).movedim(1, 0).flatten(1).any(1).cpu()


class VaceSpec(WanSpec):
    """Its context holds kept and changed frames on two halves of its channels."""

    supports_control = True

    @property
    def supports_end_image(self) -> bool:
        """ID-V2V's frames after the start image are its reference image and its control video."""
        return not self._extra_channels

    def build_anchor_conditioning(self, latent: Tensor) -> Cond:
        return super().build_anchor_conditioning(latent) | {"vace_strength": [0.0]}

    def count_extra_frames(self, cond: Cond, shape: Sequence[int] = ()) -> tuple[int, int]:
        """References come first, and only theirs is a blank second half."""
        if "vace_frames" not in cond:
            return 0, 0
        return int(self._are_blank(cond["vace_frames"][0][:, self.channel_count :]).sum()), 0

    def _split_contexts(self, cond: Cond) -> list[tuple[MaskedLatent, MaskedLatent]]:
        """Return the references and the video of each context."""
        count = self.count_extra_frames(cond)[0]
        contexts = map(MaskedLatent, cond.get("vace_frames", ()), cond.get("vace_mask", ()))
        return [
            (context.select_frames(slice(count)), context.select_frames(slice(count, None)))
            for context in contexts
        ]

    def _get_anchors(self, cond: Cond, window: WindowConditioning) -> list[Tensor]:
        # ID-V2V's start image has no frames for references, and its padding holds the character.
        if self._extra_channels:
            return []
        return window.anchor_latents[: max(0, MAX_REFERENCES - self.count_extra_frames(cond)[0])]

    def has_start_frame(self, cond: Cond, window: WindowConditioning) -> bool:
        is_kept = (not video.mask[:, :, 0].any() for _, video in self._split_contexts(cond))
        return any(is_kept) or super().has_start_frame(cond, window)

    def has_end_frame(self, cond: Cond, window: WindowConditioning) -> bool:
        videos = [video for _, video in self._split_contexts(cond)]
        return any(video.end_frame_count for video in videos) or super().has_end_frame(cond, window)

    def list_timed_latents(self, cond: Cond) -> list[Tensor]:
        timed = [find_timed_latents(x, _find_control(x)) for _, x in self._split_contexts(cond)]
        return timed + super().list_timed_latents(cond)

    def build_conditioning(self, cond: Cond, window: WindowConditioning) -> Cond:
        cond, anchors = super().build_conditioning(cond, window), self._get_anchors(cond, window)
        contexts = self._split_contexts(cond)
        has_inputs = contexts or anchors or window.control or window.end_image
        if window.uses_start_frame and not has_inputs:
            return cond

        def build_default() -> MaskedLatent:
            return window.get_or_compute("vace", lambda: _build_vace_context(window))

        if not contexts:
            contexts = [(build_default().select_frames(slice(0)), build_default())]
            videos = [build_default()]
        elif window.control is None:
            videos = [window.slice_masked(x, build_default, _find_control(x)) for _, x in contexts]
            videos[0] = window.add_end_image(videos[0], build_default)
        else:
            videos = [window.add_end_frame(build_default(), contexts[0][1])]

        results = []
        for (references, _), video in zip(contexts, videos, strict=False):
            for latent in anchors:
                halves = torch.cat([latent, self._build_blank(latent)], dim=1)
                mask = torch.zeros_like(video.mask[:, :, :1])
                references = references.concatenate(MaskedLatent(halves, mask))
            results.append(references.concatenate(video))
        return cond | {
            "vace_frames": [context.values for context in results],
            "vace_mask": [context.mask for context in results],
            "vace_strength": cond.get("vace_strength", [1.0])[: len(results)],
        }

    def add_extra_frames(
        self, video: MaskedLatent, cond: Cond, window: WindowConditioning
    ) -> MaskedLatent:
        """The model denoises a copy of each reference, which a second pass must start from too."""
        references = [x.values[:, : self.channel_count] for x, _ in self._split_contexts(cond)[:1]]
        latents = [video.values[:, :, :0], *references, *self._get_anchors(cond, window)]
        count = sum(latent.shape[2] for latent in latents)
        if window.has_source:
            slots = torch.cat([latent.float().cpu() for latent in latents], dim=2)
        else:
            slots = torch.zeros_like(video.values[:, :, :1]).expand(-1, -1, count, -1, -1)
        return MaskedLatent.from_prefix(slots, 0).concatenate(video)
