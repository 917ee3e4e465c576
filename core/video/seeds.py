"""Derives a seed for each attempt at each window."""

import hashlib


def hash_seed(source: object) -> int:
    """Derived seeds are hashed, because samplers use `seed + 1` themselves."""
    return int.from_bytes(hashlib.blake2b(str(source).encode(), digest_size=7).digest(), "big")


def _derive_seed(seed: int, index: int, purpose: str = "") -> int:
    return hash_seed(f"{seed} {index}{purpose}") if index else seed


def derive_window_seed(
    seed: int, window_index: int, attempt_index: int = 0, variation: int = 0
) -> int:
    """`window_index` counts from the start of the shot, so no other shot changes the result."""
    window_seed = _derive_seed(_derive_seed(seed, window_index), variation, "redo")
    return _derive_seed(window_seed, attempt_index, "retake")
