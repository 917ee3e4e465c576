"""DINOv2 as the semantic stream: features and a saliency for every patch of an image."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .naming import compute_model_name
from .runtime import ModelRuntime

DEFAULT_MODEL = "facebook/dinov2-small"


class PatchFeatures(NamedTuple):
    """Unit features [y, x, channel] from two depths, and the class token's attention [y, x].

    `tokens` [token, channel] are the model's output, with the class token first.
    """

    shallow: Tensor
    semantic: Tensor
    saliency: Tensor
    tokens: Tensor


class Dinov2:
    def __init__(self, source: str, runtime: ModelRuntime) -> None:
        # transformers takes seconds to import, which would delay ComfyUI's start.
        from transformers import Dinov2Model

        model = Dinov2Model.from_pretrained(
            source, attn_implementation="eager", dtype=runtime.dtype
        )
        self.name = compute_model_name(
            "dinov2", model.embeddings.patch_embeddings.projection.weight
        )
        self.config, self._layer_norm = model.config, model.layernorm
        self._model, self._runtime = runtime.host_model(model), runtime

    @torch.no_grad()
    def extract_features(self, image: Tensor, rows: int, columns: int) -> PatchFeatures:
        """Encode `image` [y, x, rgb], of any size, as `rows` by `columns` patches."""
        size = (side * self.config.patch_size for side in (rows, columns))
        pixels = self._runtime.normalize_image(image, *size)
        output = self._model(pixels, output_attentions=True, output_hidden_states=True)

        def get_features(depth: float) -> Tensor:
            hidden = output.hidden_states[round(depth * self.config.num_hidden_layers)]
            return F.normalize(self._layer_norm(hidden)[0, 1:].float(), dim=-1)

        attention = torch.cat([layer[0, :, 0, 1:] for layer in output.attentions[-4:]])
        # The last layers spread a subject's features over flat background.
        maps = get_features(1 / 3), get_features(5 / 6), attention.float().mean(0)
        shallow, semantic, saliency = (x.unflatten(0, (rows, columns)).cpu() for x in maps)
        return PatchFeatures(shallow, semantic, saliency, output.last_hidden_state[0].float().cpu())
