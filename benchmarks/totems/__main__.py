"""Run the identity benchmark on a second small Wan, which is trained first if it is missing."""

import logging
from functools import partial
from pathlib import Path

from safetensors.torch import save_file

from ..identity.runner import build_parser, run_benchmark
from .model import train_totem_model
from .trials import TRIALS, run_trial


def main() -> None:
    parser = build_parser(__doc__, TRIALS)
    parser.add_argument(
        "--work", type=Path, default=Path("checkpoints"), help="checkpoint directory"
    )
    parser.add_argument("--training-steps", type=int, default=5_000)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    weights_path = args.work / "totems.safetensors"
    if not weights_path.exists():
        args.work.mkdir(parents=True, exist_ok=True)
        weights = train_totem_model(args.training_steps, weights_path.with_suffix(".pt"))
        save_file(weights, weights_path)
    run_benchmark(args, partial(run_trial, weights_path))


if __name__ == "__main__":
    main()
