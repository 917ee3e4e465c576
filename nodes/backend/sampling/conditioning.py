"""The conditioning of one window at one stage's size, cut from the whole video's timeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import comfy.utils
import torch
from torch import Tensor

from ....core.video.compression import TemporalCompression
from ..compat import decode_seeded

# A causal decoder that starts in mid-video is inaccurate for about this many frames.
DECODER_CONTEXT_FRAMES = 16


def get_pixel_size(vae: Any, latent_shape: Sequence[int]) -> tuple[int, int]:
    stride = vae.spacial_compression_encode()
    return stride * latent_shape[3], stride * latent_shape[4]


def get_latent_offset(compression: TemporalCompression, start_frame: int) -> int:
    """Return the index of the clip's latent frame nearest to a window's `start_frame`."""
    return round(start_frame / compression.stride) * compression.latents_per_stride


class MaskedLatent(NamedTuple):
    """Latents [1, channel, time, y, x], and a mask that is below 1 where they are fixed."""

    values: Tensor
    mask: Tensor

    @classmethod
    def from_prefix(cls, values: Tensor, fixed_count: int) -> Self:
        """Mark the first `fixed_count` latent frames of `values` as fixed."""
        mask = torch.ones_like(values[:, :1])
        mask[:, :, :fixed_count] = 0
        return cls(values, mask)

    def select_frames(self, index: slice | list[int] | Tensor) -> "MaskedLatent":
        return MaskedLatent(self.values[:, :, index], self.mask[:, :, index])

    def concatenate(self, other: "MaskedLatent") -> "MaskedLatent":
        channels = max(self.mask.shape[1], other.mask.shape[1])
        masks = [part.mask.cpu().expand(-1, channels, -1, -1, -1) for part in (self, other)]
        values = torch.cat([self.values.cpu(), other.values.cpu()], 2)
        return MaskedLatent(values, torch.cat(masks, 2))

    def resize(self, height: int, width: int) -> "MaskedLatent":
        """Resize as ComfyUI's models resize a concatenated latent of another size."""
        if self.values.shape[3:] == (height, width):
            return self
        parts = (comfy.utils.common_upscale(x, width, height, "bilinear", "center") for x in self)
        return MaskedLatent(*parts)

    @property
    def has_fixed_pixels(self) -> Tensor:
        """One boolean for each latent frame."""
        return (self.mask[0] < 1).movedim(1, 0).flatten(1).any(1).cpu()

    @property
    def end_frame_count(self) -> int:
        """The number of wholly fixed latent frames at the end, after some that are not."""
        is_fixed = (self.mask[0] < 1).flatten(2).all(2).any(0)
        return 0 if is_fixed.all() else int(is_fixed.flip(0).int().argmin())


def find_timed_latents(clip: MaskedLatent, has_content: Tensor | None = None) -> Tensor:
    """Return one boolean for each latent frame before `clip`'s end frame: whether windows read it.

    They read those with fixed pixels, and those that `has_content` marks in a control video.
    """
    is_timed = clip.has_fixed_pixels
    if has_content is not None:
        is_timed = is_timed | has_content
    return is_timed[: min(clip.values.shape[2], len(is_timed) - clip.end_frame_count)]


class TimedInput(NamedTuple):
    """An input that occupies `frames` of the whole video.

    A source is a video that the output follows frame by frame, so it must cover the whole output.
    """

    name: str
    frames: range
    is_source: bool = False


class EndImage(NamedTuple):
    """A shot's end image [y, x, rgb], and the index of the shot's last frame in the window."""

    image: Tensor
    frame_index: int


@dataclass(frozen=True, eq=False)
class WindowConditioning:
    """Images are [y, x, rgb] and frames [frame, y, x, rgb], at the stage's size.

    The graph describes a clip of `clip_frame_count` frames that begins where the video begins. This
    window holds `frame_count` frames from `start_frame` on, and contributes `new_frames`.
    `uses_start_frame` and `uses_end_frame` select the graph's start image and end image. Without
    the former, the window begins with `prefix_frames`, if any: the overlap, a shot's image, or a
    second pass's first frame.
    """

    vae: Any
    compression: TemporalCompression
    shape: torch.Size
    clip_frame_count: int
    start_frame: int
    new_frames: range
    uses_start_frame: bool
    uses_end_frame: bool
    prefix_frames: Tensor | None = None
    is_continuation: bool = False
    # The characters' best anchors on white. Only a model with a reference input calls this.
    get_anchor_images: Callable[[], Sequence[Tensor]] = tuple
    # The shot's own images, which its text encoder may have seen.
    shot_image: Tensor | None = None
    shot_references: Sequence[Tensor] = ()
    control: tuple[Tensor | None, Tensor | None] | None = None
    # The latent frames that the graph appended to latent_image.
    guides: MaskedLatent | None = None
    end_image: EndImage | None = None
    # Whether denoising starts from a source video's latents, and not from pure noise.
    has_source: bool = False
    _cache: dict[object, Any] = field(default_factory=dict)

    @property
    def size(self) -> tuple[int, int]:
        return get_pixel_size(self.vae, self.shape)

    @property
    def frame_count(self) -> int:
        return self.compression.count_frames(self.shape[2])

    def get_or_compute[T](self, key: object, compute: Callable[[], T]) -> T:
        """Share VAE work between the positive, the negative and both experts."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def encode_frames(self, frames: Tensor) -> Tensor:
        return self.vae.encode(frames).float().cpu()

    def decode_latents(self, latents: Tensor) -> Tensor:
        return decode_seeded(self.vae, latents)

    @cached_property
    def anchor_latents(self) -> list[Tensor]:
        return [self.encode_frames(image[None]) for image in self.get_anchor_images()]

    @cached_property
    def first_frame_latent(self) -> Tensor | None:
        return None if self.prefix_frames is None else self.encode_frames(self.prefix_frames[:1])

    def replace_prefix(self, video: MaskedLatent, frames: Tensor | None) -> MaskedLatent:
        """Return `video` with `frames` encoded and fixed at its start."""
        if frames is None:
            return video
        latents = self.encode_frames(frames)
        count = latents.shape[2]
        rest = video.select_frames(slice(count, None))
        return MaskedLatent.from_prefix(latents, count).concatenate(rest)

    def uses_guide(self, frames: range) -> bool:
        """Whether a guide on `frames` of the whole video acts on the frames that are new here."""
        return frames.stop > self.new_frames.start and frames.start < self.new_frames.stop

    def overlaps(self, frames: range) -> bool:
        end_frame = self.start_frame + self.frame_count
        return frames.stop > self.start_frame and frames.start < end_frame

    def slice_video(self, latents: Tensor) -> Tensor:
        """Return this window's part of an encoded video. It is shorter where the video ends."""
        compression = self.compression
        start_frame = min(
            self.start_frame,
            max(0, compression.count_frames(latents.shape[2]) - compression.first_chunk_frames),
        )
        stride_count, remainder = divmod(start_frame, compression.stride)
        if not remainder:
            return latents[:, :, stride_count * compression.latents_per_stride :][
                :, :, : self.shape[2]
            ]

        # After a cut, the window starts inside a latent, so the frames are grouped again.
        def reencode_frames() -> Tensor:
            first_stride = max(0, start_frame - DECODER_CONTEXT_FRAMES) // compression.stride
            skipped_count = start_frame - first_stride * compression.stride
            covering = latents[:, :, first_stride * compression.latents_per_stride :]
            covering = covering[:, :, : compression.count_latents(skipped_count + self.frame_count)]
            frames = self.decode_latents(covering)[skipped_count:][: self.frame_count]
            return self.encode_frames(frames[: compression.round_down(len(frames))])

        return self.get_or_compute(latents.data_ptr(), reencode_frames)

    def slice_masked(
        self,
        clip: MaskedLatent,
        build_default: Callable[[], MaskedLatent],
        has_content: Tensor | None = None,
    ) -> MaskedLatent:
        """Return this window's part of `clip`, with its end frame in the last window only.

        `build_default` supplies the prefix, and the latent frames that `find_timed_latents` omits.
        """
        count = self.shape[2]
        if self.uses_start_frame and not clip.end_frame_count and clip.mask.shape[2] <= count:
            return clip
        clip = clip.resize(*self.shape[3:])
        is_timed = find_timed_latents(clip, has_content)
        offset = get_latent_offset(self.compression, self.start_frame)
        indices = offset + torch.arange(count)
        clamped = indices.clamp(max=len(is_timed) - 1)
        window = clip.select_frames(clamped)
        if not self.uses_start_frame:
            prefix_count = 0 if self.prefix_frames is None else len(self.prefix_frames)
            is_new = indices >= offset + self.compression.count_latents(prefix_count)
            is_used = is_new & (indices < len(is_timed)) & is_timed[clamped]
            parts = zip(window, build_default(), strict=True)
            window = MaskedLatent(*(x.cpu().where(is_used.view(-1, 1, 1), y) for x, y in parts))
        return self.add_end_frame(window, clip)

    def add_end_frame(self, video: MaskedLatent, clip: MaskedLatent) -> MaskedLatent:
        """Return `video`, which in the last window ends on the end frame of `clip`."""
        if not self.uses_end_frame or not (count := clip.end_frame_count):
            return video
        end_frames = clip.select_frames(slice(-count, None))
        return video.select_frames(slice(-count)).concatenate(end_frames)

    def add_end_image(
        self, video: MaskedLatent, build_default: Callable[[], MaskedLatent]
    ) -> MaskedLatent:
        """Return `video` up to the latent frame of `end_image`, and `build_default` from there."""
        if self.end_image is None:
            return video
        index = self.compression.count_latents(self.end_image.frame_index + 1) - 1
        end_frames = build_default().select_frames(slice(index, None))
        return video.select_frames(slice(index)).concatenate(end_frames)

    def list_masked_source(self, name: str, clip: MaskedLatent) -> list[TimedInput]:
        """A latent with fixed pixels in every frame is a video to edit, not a start image."""
        if clip.mask.shape[2] == 1 or not clip.has_fixed_pixels.all():
            return []
        return [
            TimedInput(
                name, range(self.compression.count_frames(clip.mask.shape[2])), is_source=True
            )
        ]
