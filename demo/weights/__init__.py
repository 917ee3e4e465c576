"""The demo's trained weights, stored in float16."""

from pathlib import Path

from safetensors.torch import load_file

from ..vae import DemoVae

WEIGHTS_DIRECTORY = Path(__file__).parent
TRANSFORMER_FILE = WEIGHTS_DIRECTORY / "wan.safetensors"
VAE_FILE = WEIGHTS_DIRECTORY / "vae.safetensors"
ADAPTER_FILE = WEIGHTS_DIRECTORY / "adapter.safetensors"


def load_vae() -> DemoVae:
    vae = DemoVae()
    vae.load_state_dict(load_file(VAE_FILE))
    return vae.eval().requires_grad_(False)
