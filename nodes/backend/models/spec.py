"""The base class that describes a model family to the samplers and the memory."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ....core.attention.layout import TokenLayout
from ....core.memory.settings import MemorySettings
from ....core.video.compression import TemporalCompression
from ..compat import BlockSlot, Cond, Options
from ..sampling.conditioning import MaskedLatent, TimedInput, WindowConditioning, find_timed_latents


class AudioFormat(NamedTuple):
    time_axis: int
    latents_per_second: float
    is_required: bool = False


class ModelSpec:
    """`model` is ComfyUI's BaseModel. The defaults suit a model that takes only fixed frames."""

    fps: ClassVar[float] = 24
    compression: ClassVar[TemporalCompression] = TemporalCompression()
    patch_size: ClassVar[int] = 2
    audio: ClassVar[AudioFormat | None] = None
    supports_control: ClassVar[bool] = False
    # Whether an upscaling stage leaves the previous stage's audio as the result.
    upscales_video_only: ClassVar[bool] = False
    # Conditioning keys that describe one clip and cannot be sliced, by the name that users see.
    single_window_keys: ClassVar[dict[str, str]] = {}

    def __init__(self, model: Any) -> None:
        self.model, self.transformer = model, model.diffusion_model

    @property
    def channel_count(self) -> int:
        return int(self.model.latent_format.latent_channels)

    @property
    def is_supported(self) -> bool:
        return True

    @property
    def supports_end_image(self) -> bool:
        """Whether `build_conditioning` applies a window's `end_image`."""
        return False

    @property
    def block_slots(self) -> list[BlockSlot]:
        """The transformer's blocks, in the order in which they run."""
        return [("double_block", i) for i in range(len(self.transformer.blocks))]

    @property
    def head_count(self) -> int:
        return int(self.transformer.num_heads)

    @property
    def memory_defaults(self) -> MemorySettings:
        """The values of the settings that are AUTO."""
        return MemorySettings()

    def get_attention_layer(self, block_index: int) -> Any:
        """Return the module that holds the checkpoint's kernel for a block's self-attention."""
        raise NotImplementedError

    def get_fps(self, cond: Cond) -> float:
        return self.fps

    def build_layout(self, shape: Sequence[int], inputs: Cond, options: Options) -> TokenLayout:
        """Locate the tokens of a video latent of `shape`, given the model's encoded `inputs`."""
        raise NotImplementedError

    def has_self_attention(self, options: Options) -> bool:
        """Whether a block's first attention call is the video's self-attention."""
        return True

    def build_anchor_conditioning(self, latent: Tensor) -> Cond:
        """Return what the capture pass needs, beside text, for the anchor `latent`."""
        return {}

    def count_extra_frames(self, cond: Cond, shape: Sequence[int]) -> tuple[int, int]:
        """Return the number of latent frames before the video and after it: references, guides."""
        return 0, 0

    def has_start_frame(self, cond: Cond, window: WindowConditioning) -> bool:
        """Whether `cond` gives the model a start image, or the model always needs one."""
        concat = get_concat_latent(cond)
        return concat is not None and bool(concat.has_fixed_pixels[0])

    def has_end_frame(self, cond: Cond, window: WindowConditioning) -> bool:
        concat = get_concat_latent(cond)
        return concat is not None and concat.end_frame_count > 0

    def list_timed_inputs(self, cond: Cond, window: WindowConditioning) -> list[TimedInput]:
        """List the guides and source videos in `cond`, except for an end frame."""
        concat = get_concat_latent(cond)
        return [] if concat is None else window.list_masked_source("start_image video", concat)

    def list_timed_latents(self, cond: Cond) -> list[Tensor]:
        """Return `find_timed_latents` of each latent that `build_conditioning` slices by mask."""
        concat = get_concat_latent(cond)
        return [] if concat is None else [find_timed_latents(concat)]

    def build_conditioning(self, cond: Cond, window: WindowConditioning) -> Cond:
        """Return the part of the graph's `cond` that applies to `window`."""
        return cond

    def add_extra_frames(
        self, video: MaskedLatent, cond: Cond, window: WindowConditioning
    ) -> MaskedLatent:
        """Return `video` with the references and guides that `build_conditioning` refers to."""
        return video


def get_concat_latent(cond: Cond) -> MaskedLatent | None:
    """Return what an image-to-video graph concatenates to the model's input."""
    if cond.get("concat_latent_image") is None or cond.get("concat_mask") is None:
        return None
    return MaskedLatent(cond["concat_latent_image"], cond["concat_mask"])


def build_concat_keys(concat: MaskedLatent) -> Cond:
    return {"concat_latent_image": concat.values, "concat_mask": concat.mask}
