"""Train the demo's VAE, transformer and attribute classifier. Run it again to resume."""

import argparse
import logging
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from temporal_id.demo.config import DEVICE
from temporal_id.demo.vae import DemoVae
from temporal_id.demo.weights import TRANSFORMER_FILE, VAE_FILE, load_vae

from .classifier import CLASSIFIER_FILE, AttributeClassifier
from .classifier_training import train_classifier
from .transformer import build_transformer, export_wan_weights, train_transformer
from .vae_training import finetune_vae, train_decoder, train_encoder, train_interpolator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path("checkpoints"), help="checkpoint directory"
    )
    parser.add_argument(
        "--output", type=Path, help="output directory (default: overwrite the shipped weights)"
    )
    parser.add_argument("--steps", type=int, default=20_000, help="transformer training steps")
    parser.add_argument("--transformer-only", action="store_true", help="use the shipped VAE")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    args.work.mkdir(parents=True, exist_ok=True)
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)

    def save_weights(weights: dict[str, Tensor], shipped_path: Path) -> None:
        path = args.output / shipped_path.name if args.output else shipped_path
        save_file({name: weight.half().contiguous() for name, weight in weights.items()}, path)

    # Each checkpoint's file name seeds its stage, so renaming one changes the weights.
    torch.manual_seed(0)
    transformer = build_transformer()
    if args.transformer_only:
        vae = load_vae()
    else:
        vae, classifier = DemoVae(), AttributeClassifier()
        train_encoder(vae, 5000, args.work / "encoder.pt")
        train_decoder(vae, 8000, args.work / "decoder.pt")
        train_interpolator(vae, 6000, args.work / "inbetweens.pt")
        train_classifier(classifier, vae, 5000, args.work / "reader.pt")
        save_weights(classifier.state_dict(), CLASSIFIER_FILE)
    train_transformer(transformer, vae, args.steps, args.work / "transformer.pt", DEVICE)
    save_weights(export_wan_weights(transformer), TRANSFORMER_FILE)
    if not args.transformer_only:
        finetune_vae(vae, transformer, 6000, args.work / "mending.pt", args.work / "rereading.pt")
        save_weights(vae.state_dict(), VAE_FILE)


if __name__ == "__main__":
    main()
