"""The command line. PyTorch is imported only after parsing, so that `--help` is instant."""

import importlib
import io
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

DETECTOR_HELP = "a DETR's directory or Hub name (default: facebook/detr-resnet-50, 167 MB)"
SEGMENTER_HELP = "a SAM 2's directory or Hub name (default: facebook/sam2.1-hiera-tiny, 156 MB)"
ENCODER_HELP = "a DINOv2 directory or Hub name (default: facebook/dinov2-small, 88 MB)"
MASK_HELP = "one for each reference image, white on the character"


def _build_number_type(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    # argparse quotes this function's name: "invalid number value".
    def number(text: str) -> Any:
        if not (math.isfinite(value := kind(text)) and low <= value <= high):
            limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ArgumentTypeError(f"it is {text}, but must be {limits}")
        return value

    return number


def _add_output_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, help="the MP4 to write (default: an unused name)")
    add("--overwrite", action="store_true", help="replace the output if it exists")


def _add_encoder_arguments(add: Callable[..., object]) -> None:
    """`add` is the `add_argument` of a parser or of a group."""
    add("--encoder", help=ENCODER_HELP)
    add("--detector", help=DETECTOR_HELP)
    add("--segmenter", help=SEGMENTER_HELP)


def _add_video_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=float, default=60.0, help="the total duration (default: 60)")
    add("--seed", type=int, default=0, help="default: 0")
    add("--strength", type=float, default=1.0, help="the memory's weight; 0 is off (default: 1)")
    _add_encoder_arguments(add)


def _add_character_arguments(parser: ArgumentParser, *, allow_cast: bool = False) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--reference", type=Path, nargs="+", default=[], help="images of the character")
    add("--bank", type=Path, help="a file from the Save Bank node")
    if allow_cast:
        add(
            "--character",
            dest="characters",
            action="append",
            nargs="+",
            default=[],
            metavar=("NAME", "FILE"),
            help="a name, then one bank or any number of images; repeat it for each character",
        )


def _add_generation_arguments(parser: ArgumentParser) -> None:
    _add_video_arguments(parser)
    _add_character_arguments(parser)
    add = parser.add_argument
    add("model", help="a diffusers Wan directory or Hub name, or 'demo'")
    add("--prompt", required=True, help="the prompt for every window")
    add("--mask", type=Path, nargs="+", default=[], help=MASK_HELP)
    add("--face-model", type=Path, help="an insightface pack's directory; use one for people")
    add("--start-image", type=Path, help="the first frame (image-to-video default: the reference)")
    add("--negative", default="", help="the negative prompt")
    add("--width", type=int, help="default: 832")
    add("--height", type=int, help="default: 480")
    add("--window", type=int, help="frames in a window (default: 81)")
    add("--overlap", type=int, default=0, help="frames shared by windows (default: 1/16 of one)")
    add("--steps", type=int, help="for each window (default: 30)")
    add("--cfg", type=float, help="guidance scale (default: 5)")
    add("--fps", type=float, help="default: the model's")
    captures = "faint", "clean", "noised"
    add("--capture", choices=captures, default="faint", help="how anchor K/V is captured")
    add(
        "--adapter",
        action="append",
        default=[],
        help="a file from `temporal-id train`, or 'demo'; repeat it for a second expert",
    )
    add("--clip", help="the open_clip model that the adapter was trained with, if any")
    add("--adapter-strength", type=float, default=1.0, help="default: 1")
    add(
        "--retakes",
        dest="max_retries",
        type=int,
        default=0,
        help="retries of a window whose identity does not match (default: 0)",
    )
    add(
        "--hold-colour",
        dest="color_correction",
        type=float,
        default=1.0,
        help="strength of the color drift correction, from 0 to 1 (default: 1)",
    )
    add("--freeinit", type=int, default=1, metavar="PASSES", help="default: 1, which is off")


def _add_report_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("video", type=Path, help="from any tool, of any length")
    _add_character_arguments(parser, allow_cast=True)
    add("--plan", type=Path, help="the sampler's plan as JSON, to judge each shot's own characters")
    add("--mask", type=Path, nargs="+", default=[], help=MASK_HELP)
    add("--face-model", type=Path, help="an insightface pack's directory, for Face-Sim")
    add("--clip", help="for CLIP-I and VCD: an open_clip directory; 'openai' downloads ViT-L/14")
    _add_encoder_arguments(add)
    add(
        "--looks-per-second",
        dest="sample_rate",
        type=float,
        default=2.0,
        help="frames scored per second of video (default: 2)",
    )
    add("--json", action="store_true", help="print every verdict and metric as JSON")
    add("--plot", type=Path, help="the PNG to write (default: an unused name)")
    add("--overwrite", action="store_true", help="replace the plot if it exists")


def _add_train_arguments(parser: ArgumentParser) -> None:
    number = _build_number_type
    count, weight = number(int, 1), number(float, 0)

    add = parser.add_argument
    add("model", help="a diffusers text-to-video Wan directory or Hub name, or 'demo'")
    add("videos", type=Path, help="a directory of videos; NAME.txt is the caption of NAME.mp4")
    add("-o", "--output", type=Path, required=True, help="the .safetensors file to write")
    add("--overwrite", action="store_true", help="restart, and replace any existing output")
    add("--cache", type=Path, help="for encoded clips; runs may share it (default: OUTPUT.cache)")
    add("--expert", choices=["low", "high"], default="low", help="Wan 2.2's expert (default: low)")

    add = parser.add_argument_group("encoders").add_argument
    _add_encoder_arguments(add)
    add("--clip", help="an open_clip model for the semantic stream (default: the DINOv2)")
    add("--face-model", type=Path, help="an insightface pack's directory; use one for people")
    add(
        "--recogniser",
        dest="recognizer",
        type=Path,
        help="an ONNX file for the face loss (default: the face model's)",
    )

    add = parser.add_argument_group("clips").add_argument
    add("--window", type=number(int, 5), default=49, help="frames in a clip (default: 49)")
    add("--size", type=number(int, 32), default=632, help="at most SIZE² pixels (default: 632)")

    add = parser.add_argument_group("adapter").add_argument
    add("--width", dest="hidden_size", type=count, default=512, help="default: 512")
    add("--single-stream", action="store_true", help="omit the detail stream")

    add = parser.add_argument_group("objective").add_argument
    add("--face-weight", type=weight, default=0.1, help="λ_id (default: 0.1)")
    add("--face-frames", type=count, default=2, help="latents decoded for that loss (default: 2)")
    add("--consistency-weight", type=weight, default=0.5, help="λ_vcd (default: 0.5)")
    add(
        "--memory-share",
        dest="memory_fraction",
        type=number(float, 0, 1),
        default=0.5,
        help="the fraction of clips that read the memory (default: 0.5)",
    )

    add = parser.add_argument_group("optimization").add_argument
    add("--steps", type=count, default=50_000, help="default: 50000")
    add(
        "--priming",
        dest="pretraining_steps",
        type=number(int, 0),
        default=2000,
        help="steps that pretrain the encoder alone (default: 2000)",
    )
    add("--shift", type=number(float, 0.1), help="the timestep shift (default: the model's)")
    add("--batch", dest="batch_size", type=count, default=8, help="over all processes (default: 8)")
    add(
        "--at-once",
        dest="micro_batch_size",
        type=count,
        default=1,
        help="clips in one forward pass (default: 1)",
    )
    add("--rate", dest="learning_rate", type=weight, default=3e-4, help="peak (default: 0.0003)")
    add(
        "--precision",
        choices=["bf16", "fp16", "no"],
        help="mixed precision (default: bf16, or no on a CPU without bf16 instructions)",
    )
    add("--keep-activations", action="store_true", help="disable gradient checkpointing")
    add("--save-every", type=count, default=200, help="in steps (default: 200)")
    add("--seed", type=int, default=0, help="default: 0")


def _add_queue_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("workflow", type=Path, help="JSON from ComfyUI's Save, Export or Export (API)")
    add(
        "jobs",
        type=Path,
        nargs="?",
        help="a CSV: image, prompt, seed, length, name, or any input (default: one run as saved)",
    )
    add(
        "--encoding",
        default="utf-8",
        help="the table's text encoding, such as cp1252 or utf-16 (default: utf-8)",
    )
    add(
        "--server",
        action="append",
        metavar="URL",
        help="repeat it to share the rows among servers (default: 127.0.0.1:8188)",
    )
    add(
        "--parts",
        dest="part_count",
        type=_build_number_type(int, 1, 256),
        default=1,
        metavar="COUNT",
        help="split each film at its cuts into this many parts, which servers generate at once; "
        "banks must be frozen (default: 1)",
    )
    add("-o", "--output", type=Path, help="the output directory (default: JOBS-results)")
    add("--check", action="store_true", help="check every row and list the jobs, but run nothing")
    add(
        "--patience",
        dest="timeout",
        type=float,
        default=120.0,
        metavar="SECONDS",
        help="the timeout for a server that does not respond (default: 120)",
    )


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="temporal-id", description="Keep a character consistent in long generated video."
    )
    add_command = parser.add_subparsers(dest="command", required=True).add_parser

    demo = add_command("demo", help="compare memory off and on with the demo model, on any CPU")
    _add_output_arguments(demo)
    _add_video_arguments(demo)
    demo.add_argument("--character", type=int, default=0, help="the character's seed (default: 0)")
    demo.add_argument("--prompt", default="plays in the meadow", help="an action and a scene")

    generate = add_command("generate", help="generate a long video with a Wan checkpoint")
    _add_output_arguments(generate)
    _add_generation_arguments(generate)
    generate.add_argument(
        "--quality",
        choices=["standard", "10-bit", "lossless"],
        default="standard",
        help="8-bit H.264, 10-bit 4:2:2 H.264, or 16-bit RGB FFV1 (default: standard)",
    )

    benchmark = add_command("benchmark", help="compare with plain chaining on a Wan checkpoint")
    _add_generation_arguments(benchmark)
    benchmark.add_argument("--videos", type=int, default=4, help="seeds per method (default: 4)")

    _add_report_arguments(add_command("report", help="measure identity and motion in any video"))
    _add_train_arguments(add_command("train", help="train an adapter on a directory of videos"))
    _add_queue_arguments(
        add_command("queue", help="run a workflow once for each row of a table, on ComfyUI servers")
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    # On Windows, a redirected stdout may have an encoding that cannot represent a file name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _build_parser().parse_args(argv)
    try:
        print(importlib.import_module(f".commands.{args.command}", __package__).run(args))
    except ModuleNotFoundError as error:
        sys.exit(f'temporal-id: {error}. In the project\'s directory, run: pip install ".[cli]"')
    except (ValueError, OSError) as error:
        sys.exit(f"temporal-id: {error}")
    except KeyboardInterrupt:
        sys.exit("temporal-id: interrupted. Completed output is kept.")
