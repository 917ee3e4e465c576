"""The demo's text encoder. A prompt selects a scene and an action, and never the character."""

import re
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from .world.animation import ACTIONS
from .world.renderer import SCENES

# umT5's embedding size, as in every full-size Wan model.
TEXT_DIM = 4096

ANY_SCENE, ANY_ACTION = "<any scene>", "<any action>"
VOCABULARY = (*SCENES, *ACTIONS, ANY_SCENE, ANY_ACTION)


def _find_token(words: list[str], names: Collection[str], default: str) -> int:
    for word in words:
        for name in names:
            if word.startswith(name.rstrip("es")):
                return VOCABULARY.index(name)
    return VOCABULARY.index(default)


def tokenize(prompt: str) -> list[int]:
    """Return the ids of the first scene and first action, matched by stem (`walk`, `walking`)."""
    words = re.findall(r"[a-z]+", prompt.lower())
    return [_find_token(words, SCENES, ANY_SCENE), _find_token(words, ACTIONS, ANY_ACTION)]


def embed_tokens(token_ids: Tensor, text_dim: int = TEXT_DIM) -> Tensor:
    """Return scaled one-hot embeddings [batch, token, text_dim] for `token_ids` [batch, token]."""
    return 4 * F.one_hot(token_ids, text_dim).float()


def encode_prompt(prompt: str) -> Tensor:
    return embed_tokens(torch.tensor([tokenize(prompt)]))
