"""MiniMax H3."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from comfy.ldm.minimax.model import PackedLayout

from ....core.attention.layout import TokenLayout, get_token_grid
from ....core.attention.rope import RotaryEmbedding
from ....core.memory.settings import MemorySettings
from ....core.video.compression import TemporalCompression
from ..compat import Cond, Options
from ..sampling.conditioning import TimedInput, WindowConditioning
from ..sampling.prompts import H3_IMAGE_TAG
from . import minimax_inputs
from .minimax_inputs import AUDIO_LATENTS_PER_FRAME, INDEX
from .spec import AudioFormat, ModelSpec

# Temporal RoPE counts audio latents, and most video latents hold four frames.
STEP = 4 * AUDIO_LATENTS_PER_FRAME


def _remove_image_tokens(cond: Cond) -> Cond:
    tags = cond.get("minimax_token_tags")
    if tags is None or not len(image_tokens := (tags == H3_IMAGE_TAG).nonzero()):
        return cond
    text = slice(int(image_tokens[-1]) + 1, None)
    return cond | {"cross_attn": cond["cross_attn"][:, text], "minimax_token_tags": tags[text]}


def _has_first_frame(keyframes: list[Cond]) -> bool:
    return any(keyframe[INDEX] <= 0 and "latent" in keyframe for keyframe in keyframes)


def _has_stale_image_tokens(cond: Cond, window: WindowConditioning) -> bool:
    """Whether the text encoder saw a first or last frame that `window` does not have."""
    if window.shot_image is not None:
        return window.is_continuation
    guides, end_frames = minimax_inputs.split_keyframes(cond, window)
    if end_frames and not (window.uses_start_frame and window.uses_end_frame):
        return True
    return _has_first_frame(guides) and not window.uses_start_frame


class MiniMaxSpec(ModelSpec):
    compression = TemporalCompression(
        stride=17, first_chunk_frames=5, latents_per_stride=5, first_chunk_latents=2
    )
    audio = AudioFormat(time_axis=3, latents_per_second=40, is_required=True)
    upscales_video_only = True

    @property
    def channel_count(self) -> int:
        return int(self.transformer.latents_dim)

    @property
    def supports_end_image(self) -> bool:
        return True

    @property
    def head_count(self) -> int:
        return int(self.transformer.blocks[0].attn.heads)

    @property
    def memory_defaults(self) -> MemorySettings:
        # The first half of the blocks copies position and background.
        return MemorySettings(first_block=0.5, last_block=1.0)

    def get_attention_layer(self, block_index: int) -> Any:
        return self.transformer.blocks[block_index].attn

    @cached_property
    def _rope(self) -> RotaryEmbedding:
        frequencies = self.transformer.rope.inv_freq.float().cpu()
        return RotaryEmbedding(
            torch.block_diag(frequencies, frequencies, frequencies)[:, None], is_split_half=True
        )

    def build_layout(self, shape: Sequence[int], inputs: Cond, options: Options) -> TokenLayout:
        """The video comes last, and its time starts where the text's and the references' ends."""
        rows, columns = get_token_grid(shape, self.patch_size)
        payload = inputs["minimax_payload"]
        text_count, audio_count = inputs["c_crossattn"].shape[1], inputs["latent_shapes"][1][-1]
        signature = (
            text_count,
            shape[2],
            self.patch_size * rows,
            self.patch_size * columns,
            audio_count,
        )
        packed = payload.get("layout")
        # Under context windows, the payload's layout is absent or describes the whole clip.
        if packed is None or packed.signature != signature:
            packed = PackedLayout(*signature, payload.get("keyframes"), payload.get("refs"))
        start = -shape[2] * rows * columns
        positions = packed.position_ids[start:]
        times, offsets = positions[:: rows * columns, 0].tolist(), positions[:columns, 2].tolist()
        head_dim = self.get_attention_layer(0).head_dim
        return TokenLayout(times, rows, offsets, self._rope, head_dim, STEP, start)

    def has_start_frame(self, cond: Cond, window: WindowConditioning) -> bool:
        return _has_first_frame(minimax_inputs.split_keyframes(cond, window)[0])

    def has_end_frame(self, cond: Cond, window: WindowConditioning) -> bool:
        return bool(minimax_inputs.split_keyframes(cond, window)[1])

    def list_timed_inputs(self, cond: Cond, window: WindowConditioning) -> list[TimedInput]:
        return minimax_inputs.list_timed_inputs(cond, window)

    def build_conditioning(self, cond: Cond, window: WindowConditioning) -> Cond:
        """With references, the fixed frames alone continue the video. Without, a keyframe too."""
        keyframes = minimax_inputs.select_keyframes(cond, window)
        references = minimax_inputs.select_references(cond, window)
        if not references:
            if _has_stale_image_tokens(cond, window):
                cond = _remove_image_tokens(cond)
            if window.first_frame_latent is not None and not _has_first_frame(keyframes):
                keyframes.insert(0, {INDEX: 0, "latent": window.first_frame_latent})
        return cond | {"minimax_keyframes": keyframes or None, "minimax_refs": references or None}
