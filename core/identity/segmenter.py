"""Segmentation and mask propagation with SAM 2.1."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..image_ops import resize
from .runtime import HostedModel, ModelRuntime

DEFAULT_SEGMENTER = "facebook/sam2.1-hiera-tiny"
# The sides of the model's square input. It was trained on the last, which is too slow for a CPU.
INPUT_SIZES = 128, 256, 512, 1024
MAX_CPU_INPUT_SIZE = 512
# A reference image is segmented once, so even a small one gets this size.
REFERENCE_INPUT_SIZE = 512
# SAM's object score. In rendered frames, background reached 3.3 and the subject was above 6.
MIN_SEARCH_LOGIT = 4.0
# A smaller part of a mask, relative to its largest part, is noise.
MIN_COMPONENT_RATIO = 0.2
# SAM's labels for the points of a prompt.
BACKGROUND_POINT, FOREGROUND_POINT, BOX_CORNERS = 0, 1, (2, 3)

# One object's memory of earlier frames: a `Sam2VideoInferenceSession`.
type ObjectMemory = Any


class Segmenter:
    """The input size is part of the model's config, so each size in use has its own instance."""

    def __init__(self, source: str, runtime: ModelRuntime) -> None:
        self._source, self.runtime = source, runtime
        self._models: dict[int, HostedModel] = {}
        # A download or a damaged file is reported by the loader, and not during sampling.
        self.get_model(REFERENCE_INPUT_SIZE)

    def select_input_size(self, height: int, width: int) -> int:
        """Return the size whose area is nearest to the frame's."""
        size = min(INPUT_SIZES, key=lambda side: abs(math.log(side**2 / (height * width))))
        return min(size, MAX_CPU_INPUT_SIZE) if self.runtime.device.type == "cpu" else size

    def get_model(self, size: int) -> HostedModel:
        if size not in self._models:
            # transformers takes seconds to import, which would delay ComfyUI's start.
            from transformers import Sam2VideoConfig, Sam2VideoModel

            config: Any = Sam2VideoConfig.from_pretrained(self._source)
            config.image_size = config.prompt_encoder_config.image_size = size
            config.vision_config.backbone_config.image_size = [size, size]
            config.vision_config.backbone_feature_sizes = [[size // n] * 2 for n in (4, 8, 16)]
            config.memory_attention_rope_feat_sizes = [size // 16] * 2
            model = Sam2VideoModel.from_pretrained(
                self._source, config=config, dtype=self.runtime.dtype
            )
            self._models[size] = self.runtime.host_model(model)
        return self._models[size]


class SegmentationStream:
    """Segments consecutive frames. All objects share the current frame's image features."""

    def __init__(self, segmenter: Segmenter, frame: Tensor, min_input_size: int = 0) -> None:
        self._runtime = segmenter.runtime
        self._size = max(min_input_size, segmenter.select_input_size(*frame.shape[:2]))
        self._model = segmenter.get_model(self._size)
        self._feature_cache = self._create_memory().cache
        # Index 0 is reserved for the image of a query.
        self._frame_index = 0
        self.set_frame(frame)

    def set_frame(self, frame: Tensor) -> None:
        """Make `frame` [y, x, rgb] the current frame."""
        self._frame_index += 1
        self._height, self._width = frame.shape[:2]
        self._pixels = self._runtime.normalize_image(frame, self._size, self._size)

    def segment_box(
        self, corners: Tensor, foreground: Sequence[Tensor] = (), background: Sequence[Tensor] = ()
    ) -> Tensor | None:
        """Return the mask of the object in a box [2, (x, y)], given optional points (x, y)."""
        points = torch.stack([*corners, *foreground, *background])
        points = points * self._size / torch.tensor([self._width, self._height])
        labels = [*BOX_CORNERS]
        labels += [FOREGROUND_POINT] * len(foreground) + [BACKGROUND_POINT] * len(background)
        memory = self._create_memory()
        inputs = {"point_coords": points[None, None], "point_labels": torch.tensor([[labels]])}
        memory.add_point_inputs(0, self._frame_index, inputs)
        return self._extract_mask(self._run_model(memory, update_memory=False))

    def start_object(self, mask: Tensor) -> ObjectMemory:
        """Return the memory of the object under `mask` [y, x] in the current frame."""
        memory = self._create_memory(mask, self._frame_index)
        self._run_model(memory, update_memory=True)
        return memory

    def propagate_object(self, memory: ObjectMemory) -> Tensor | None:
        """Return the object's mask in the current frame, or None if it is not visible."""
        return self._extract_mask(self._run_model(memory, update_memory=True))

    def encode_query(self, image: Tensor, mask: Tensor) -> ObjectMemory:
        """Return the memory of an object in an image that is not part of the stream."""
        memory = self._create_memory(mask)
        self._model(memory, 0, self._runtime.normalize_image(image, self._size, self._size))
        memory.cache.clear_all()
        return memory

    def search_object(self, query: ObjectMemory) -> Tensor | None:
        """Return the mask of what resembles `query` in the current frame, if anything does."""
        output = self._run_model(copy.deepcopy(query), update_memory=False)
        is_found = float(output.object_score_logits) > MIN_SEARCH_LOGIT
        return self._extract_mask(output) if is_found else None

    def _create_memory(self, mask: Tensor | None = None, frame_index: int = 0) -> ObjectMemory:
        from transformers import Sam2VideoInferenceSession

        device = self._runtime.device
        memory = Sam2VideoInferenceSession(
            inference_device=device,
            inference_state_device=device,
            video_storage_device=device,
            dtype=self._runtime.dtype,
        )
        memory.obj_id_to_idx(0)
        memory.obj_with_new_inputs = [0]
        if mask is not None:
            prompt = resize(mask, self._size, self._size) > 0.5
            memory.add_mask_inputs(0, frame_index, prompt[None, None])
        return memory

    def _run_model(self, memory: ObjectMemory, *, update_memory: bool) -> Any:
        memory.cache = self._feature_cache
        return self._model(memory, self._frame_index, self._pixels, run_mem_encoder=update_memory)

    def _extract_mask(self, output: Any) -> Tensor | None:
        logits = output.pred_masks[0, 0].cpu()
        return keep_main_components(resize(logits, self._height, self._width) > 0)


def keep_main_components(mask: Tensor, min_ratio: float = MIN_COMPONENT_RATIO) -> Tensor | None:
    """Drop the components below `min_ratio` of the largest one's area. None if `mask` is empty."""
    labels, count = ndimage.label(mask.numpy())
    if not count:
        return None
    areas = np.bincount(labels.ravel())
    areas[0] = 0
    return torch.from_numpy((areas >= min_ratio * areas.max())[labels])
