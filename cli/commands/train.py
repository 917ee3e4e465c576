"""`temporal-id train`: trains an identity adapter on a directory of videos."""

import sys
from argparse import Namespace
from collections import deque
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import Tensor
from tqdm import tqdm

from ...core.adapter.adapter import Adapter, AdapterConfig, check_hidden_size
from ...core.adapter.file import save_adapter
from ...core.adapter.onnx_module import OnnxModule, build_backbone, load_recognizer
from ...core.cpu import HAS_BF16
from ...core.identity.encoder import IdentityEncoder
from ...core.video.compression import TemporalCompression
from ..diffusers_backend.adapter import compute_transformer_signature
from ..diffusers_backend.models import get_default_sampling_config
from ..encoders import load_encoder
from ..training.cache import CacheEntry, TrainingCache, summarize_entries
from ..training.dataset import Dataset
from ..training.objective import LOSS_NAMES, BaseModel, Objective
from ..training.trainer import (
    Trainer,
    check_checkpoint_settings,
    pretrain_encoder,
    set_learning_rate,
)
from ..training.videos import find_videos

# Processes wait for each other while they encode the videos.
PROCESS_GROUP_TIMEOUT = timedelta(days=1)


def run(args: Namespace) -> Path:
    # 1. Validate the arguments.
    on_cpu = not torch.accelerator.is_available()
    precision = args.precision or ("no" if on_cpu and not HAS_BF16 else "bf16")
    accelerator = Accelerator(
        mixed_precision=precision,
        cpu=on_cpu,
        kwargs_handlers=[InitProcessGroupKwargs(timeout=PROCESS_GROUP_TIMEOUT)],
    )
    if args.batch_size % accelerator.num_processes:
        raise ValueError(
            f"--batch is {args.batch_size}, but must be a multiple of the "
            f"{accelerator.num_processes} processes."
        )
    check_hidden_size(args.hidden_size)
    if args.output.suffix != ".safetensors":
        raise ValueError(f"--output is {args.output}, but must end with .safetensors.")
    checkpoint_path, settings = args.output.with_suffix(".checkpoint"), _get_resume_settings(args)
    if is_resuming := checkpoint_path.exists() and not args.overwrite:
        check_checkpoint_settings(checkpoint_path, settings)
    elif args.output.exists() and not args.overwrite:
        raise ValueError(f"{args.output} exists. Choose another --output, or add --overwrite.")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    videos, fps = find_videos(args.videos), get_default_sampling_config(args.model).fps

    # 2. Load the frozen models.
    device = accelerator.device
    encoder = load_encoder(args.encoder, args.face_model, args.clip)
    encoder_name = encoder.name + (f"+{encoder.clip.name}" if encoder.clip else "")
    recognizer = None
    if recognizer_path := args.recognizer or (encoder.faces and encoder.faces.recogniser_path):
        recognizer = load_recognizer(recognizer_path).requires_grad_(False)
    elif args.face_weight and accelerator.is_main_process:
        print("With no --face-model or --recogniser, there is no face loss.", file=sys.stderr)
    base = BaseModel.load(args.model, args.expert, device)

    # 3. Encode the videos.
    entries_by_video = TrainingCache(
        args.cache or args.output.with_suffix(".cache"),
        base.model,
        encoder,
        f"{Path(args.model).resolve().name} {base.model.vae_name} {encoder_name}",
        TemporalCompression().round_up(args.window),
        fps,
        args.size,
    ).encode_videos(videos, accelerator)
    entries = [entry for video_entries in entries_by_video.values() for entry in video_entries]
    if not entries:
        raise ValueError(f"None of the {len(videos)} videos in {args.videos} can be used.")
    with torch.no_grad():
        empty_text = base.model.encode_prompt("").cpu()
    sigmas = base.sigmas._replace(shift=args.shift or base.sigmas.shift)
    dataset = Dataset(entries, empty_text, sigmas, args.batch_size, args.memory_fraction, args.seed)
    settings |= {
        "the model": base.name,
        "the encoder": encoder_name,
        "the recogniser": recognizer and recognizer.compute_checksum(),
        "the clips": summarize_entries(entries_by_video),
    }
    if is_resuming:
        check_checkpoint_settings(checkpoint_path, settings)

    # 4. Build the adapter, and pretrain its encoder.
    adapter = _build_adapter(args, base, encoder, recognizer, entries[0])
    del encoder
    base.prepare_training(device, precision, checkpointing=not args.keep_activations)
    if recognizer and args.pretraining_steps and not is_resuming:
        pretrain_encoder(
            adapter, recognizer.to(device), entries, args.pretraining_steps, accelerator
        )

    # 5. Train.
    face_loss_model = recognizer.to(device) if recognizer and args.face_weight else None
    loss_weights = torch.tensor([1.0, args.face_weight, args.consistency_weight], device=device)
    objective = Objective(base, loss_weights, face_loss_model, args.face_frames)
    trainer = Trainer(accelerator, adapter, objective, args.micro_batch_size)
    first_step = trainer.load_checkpoint(checkpoint_path) if is_resuming else 0
    _run_training_loop(args, trainer, dataset, first_step, checkpoint_path, settings)
    accelerator.wait_for_everyone()
    accelerator.end_training()
    return args.output


def _get_resume_settings(args: Namespace) -> dict[str, Any]:
    """Return the options that must not change on resuming, under their keys in the checkpoint."""
    return {
        "--expert": args.expert,
        "--window": args.window,
        "--size": args.size,
        "--width": args.hidden_size,
        "--single-stream": args.single_stream,
        "--face-weight": args.face_weight,
        "--face-frames": args.face_frames,
        "--consistency-weight": args.consistency_weight,
        "--memory-share": args.memory_fraction,
        "--priming": args.pretraining_steps,
        "--shift": args.shift,
        "--batch": args.batch_size,
        "--rate": args.learning_rate,
        "--seed": args.seed,
    }


def _build_adapter(
    args: Namespace,
    base: BaseModel,
    encoder: IdentityEncoder,
    recognizer: OnnxModule | None,
    entry: CacheEntry,
) -> Adapter:
    torch.manual_seed(args.seed)
    signature = compute_transformer_signature(base.transformer)
    config = AdapterConfig(
        base_model=base.name,
        base_block_count=signature.shape[0],
        base_hidden_size=signature.shape[1],
        semantic_model=encoder.semantic_name,
        semantic_hidden_size=entry.load_reference(entry.window_index).semantic_tokens.shape[-1],
        face_model=encoder.face_name,
        hidden_size=args.hidden_size,
    )
    backbone = None
    if not args.single_stream:
        backbone = recognizer.extract_backbone() if recognizer else build_backbone()
    return Adapter(config, signature, backbone)


def _run_training_loop(
    args: Namespace,
    trainer: Trainer,
    dataset: Dataset,
    first_step: int,
    checkpoint_path: Path,
    settings: dict[str, Any],
) -> None:
    accelerator, steps = trainer.accelerator, range(first_step, args.steps)
    is_main = accelerator.is_main_process
    recent_losses: deque[Tensor] = deque(maxlen=100)
    progress = tqdm(steps, "training", args.steps, initial=first_step, disable=not is_main)
    for step in progress:
        set_learning_rate(trainer.optimizers, args.learning_rate, step, args.steps)
        indices = range(step * args.batch_size, (step + 1) * args.batch_size)
        shard = indices[accelerator.process_index :: accelerator.num_processes]
        losses = trainer.run_step([dataset.load_sample(index) for index in shard])
        if not losses.isfinite().all():
            raise ValueError(
                f"The loss is NaN or infinite at step {step + 1}. The last save is intact. "
                "Try another --precision, or a lower --rate."
            )
        recent_losses.append(losses)
        means = torch.stack(list(recent_losses)).mean(0).tolist()
        progress.set_postfix(dict(zip(LOSS_NAMES, means, strict=True)), refresh=False)
        if is_main and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            # The adapter is first, so that a final checkpoint implies a final adapter.
            save_adapter(trainer.adapter, args.output, step + 1)
            trainer.save_checkpoint(checkpoint_path, settings, step + 1)
    # A finished run whose adapter was deleted has no steps left.
    if is_main and not args.output.exists():
        save_adapter(trainer.adapter, args.output, first_step)
