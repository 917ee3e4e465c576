"""ComfyUI's own classes, with small dimensions and random weights. Use after the `comfy` fixture.

`write_model_file` makes a file that the stock loaders take. `load_vae` also covers the VAEs whose
size ComfyUI fixes, which no file can shrink.
"""

import json
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from unittest import mock

import torch
from safetensors.torch import save_file


def import_ldm(name):
    return import_module(f"comfy.ldm.{name}")


def get_operations():
    return import_module("comfy.ops").manual_cast


def randomize_weights(module):
    generator = torch.Generator().manual_seed(0)
    weights = module.state_dict()
    for name, weight in weights.items():
        if weight.is_floating_point() and "filter" not in name:
            is_gain = weight.squeeze().ndim <= 1 and not name.endswith("bias")
            is_gain = is_gain and any(x in name for x in ("norm", "gamma", "std"))
            weight.normal_(float(is_gain), 0.05, generator=generator)
    return {name: weight.contiguous().clone() for name, weight in weights.items()}


def build_wan(kind="WanModel", **config):
    size = {"dim": 128, "ffn_dim": 32, "num_heads": 1, "num_layers": 2}
    model_class = getattr(import_ldm("wan.model"), kind)
    return model_class(**size | config, operations=get_operations()), None


def build_ltx(audio=False, **changes):
    config = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32}
    config |= {"cross_attention_dim": 64, "caption_channels": 4096}
    kind = import_ldm("lightricks.model").LTXVModel
    if audio:
        kind = import_ldm("lightricks.av_model").LTXAVModel
        config |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 16}
        config |= {"audio_cross_attention_dim": 32, "caption_channels": 2048}
        config |= {"connector_attention_head_dim": 8, "connector_num_attention_heads": 2}
        config |= {"rope_type": "split", "frequencies_precision": "float64"}
        config |= {"causal_temporal_positioning": True, "use_middle_indices_grid": True}
    config |= changes
    return kind(**config, dtype=torch.float32, operations=get_operations()), {"transformer": config}


def build_hunyuan(**changes):
    config = {"in_channels": 16, "out_channels": 16, "patch_size": [1, 2, 2], "vec_in_dim": 768}
    config |= {"context_in_dim": 4096, "hidden_size": 128, "mlp_ratio": 4.0, "num_heads": 1}
    config |= {"depth": 2, "depth_single_blocks": 1, "axes_dim": [16, 56, 56], "theta": 256}
    config |= {"qkv_bias": True, "guidance_embed": True, "byt5": False, "meanflow": False}
    config |= {"use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False}
    model_class = import_ldm("hunyuan_video.model").HunyuanVideo
    return model_class(**config | changes, operations=get_operations()), None


def build_minimax(**changes):
    config = {"hidden_size": 64, "num_layers": 2, "token_refiner_num_layers": 1, "text_dim": 4096}
    config |= {"num_attention_heads": 2, "ffn_hidden_size": 32}
    config |= {"time_embed_hidden_size": 16, "time_embed_dim": 16}
    model_class = import_ldm("minimax.model").MiniMaxH3Model
    return model_class(**config | changes, operations=get_operations()), None


def build_h3_upscaler():
    upscaler = import_ldm("minimax.latent_upscaler").MiniMaxH3LatentUpscaler
    return upscaler(channels=32, in_blocks=1, out_blocks=1, operations=get_operations()), None


def build_wan_vae():
    vae = import_ldm("wan.vae").WanVAE(dim=4, z_dim=16, temperal_downsample=[False, True, True])
    return vae, None


def build_ltx_vae():
    config = {"dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm"}
    config |= {"latent_log_var": "uniform", "encoder_base_channels": 8, "decoder_base_channels": 8}
    config |= {
        "blocks": [*[["compress_all", 1]] * 3, ["res_x", 1]],
        "spatial_padding_mode": "zeros",
    }
    vae = import_ldm("lightricks.vae.causal_video_autoencoder").VideoVAE(config=config)
    return vae, {"vae": config}


def build_ltx_diffusion_vae():
    encoder = {"base_channels": 8, "blocks": [*[["compress_all", {}]] * 3, ["res_x", 1]]}
    decoder = {"head_dim": 16, "stage_channels": [128, 64, 32, 32, 16], "stage_depths": [1] * 5}
    decoder |= {"stage_kernels": [[1, 1, 1]] * 5, "stage5_kernel": [1, 3, 3], "t_emb_dim": 16}
    config = {"encoder": encoder, "decoder": decoder}
    vae = import_ldm("lightricks.vae.na_diffusion_decoder").CausalDiffusionVAE(config)
    return vae, {"vae": config}


def build_ltx_audio_vae():
    module = import_ldm("lightricks.vae.causal_audio_autoencoder")
    config = module.CausalAudioAutoencoder.get_default_config(None)
    config["model"]["params"]["ddconfig"] |= {"ch": 8, "num_res_blocks": 1}
    vocoder = {"upsample_initial_channel": 32, "upsample_rates": [6, 5, 2, 2, 2]}
    vocoder |= {"upsample_kernel_sizes": [16, 15, 8, 4, 4], "resblock_kernel_sizes": [3]}
    parts = {
        "audio_vae": module.CausalAudioAutoencoder(config),
        "vocoder": import_ldm("lightricks.vocoders.vocoder").Vocoder(vocoder),
    }
    return torch.nn.ModuleDict(parts), {"audio_vae": config, "vocoder": vocoder}


def build_ltx_upscaler():
    config = {"in_channels": 128, "mid_channels": 32, "num_blocks_per_stage": 1, "dims": 3}
    model_class = import_ldm("lightricks.latent_upsampler").LatentUpsampler
    return model_class.from_config(config, get_operations()), config


# What the later LTX checkpoints enable. Their text has the width of both streams together: 96.
LTX_2_3 = {
    "apply_gated_attention": True,
    "cross_attention_adaln": True,
    "caption_proj_before_connector": True,
    "caption_projection_first_linear": False,
    "connector_attention_head_dim": 32,
    "audio_connector_attention_head_dim": 16,
}
LTX_2_5 = LTX_2_3 | {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}

MODEL_BUILDERS = {
    "wan": build_wan,
    "wan i2v": partial(build_wan, model_type="i2v", in_dim=36),
    "wan 2.2 i2v": partial(build_wan, in_dim=36),
    "wan 5b": partial(build_wan, in_dim=48, out_dim=48),
    "vace": partial(build_wan, "VaceWanModel", vace_layers=1, vace_in_dim=96),
    "id-v2v": partial(
        build_wan, "VaceWanModel", vace_layers=1, vace_in_dim=96, vace_image_input=True, in_dim=36
    ),
    "ltx": build_ltx,
    "ltx-2.3": partial(build_ltx, audio=True, **LTX_2_3),
    "ltx-2.5": partial(build_ltx, audio=True, **LTX_2_5),
    "ltx-2": partial(build_ltx, audio=True),
    "hunyuan": build_hunyuan,
    "hunyuan i2v": partial(build_hunyuan, in_channels=33),
    "hunyuan 1.5": partial(
        build_hunyuan,
        in_channels=65,
        out_channels=32,
        patch_size=[1, 1, 1],
        vec_in_dim=None,
        depth_single_blocks=0,
        use_cond_type_embedding=True,
        vision_in_dim=1152,
    ),
    "h3": build_minimax,
    "h3 pruned": partial(build_minimax, adaln_curve_grid=8),
    "h3 upscaler": build_h3_upscaler,
    "ltx diffusion vae": build_ltx_diffusion_vae,
    "wan vae": build_wan_vae,
    "ltx vae": build_ltx_vae,
    "ltx audio vae": build_ltx_audio_vae,
    "ltx upscaler": build_ltx_upscaler,
}


def write_model_file(kind, path, **config):
    """Every model but LTX-2.3 and 2.5 takes text of width 4096, as the demo's CLIP gives."""
    module, config = MODEL_BUILDERS[kind](**config)
    save_file(randomize_weights(module), path, config and {"config": json.dumps(config)})
    return path


def _patch_constructor(target, build_small):
    """Patch the class `target` so that ComfyUI constructs it through `build_small`."""
    owner, name = target.rsplit(".", 1)
    return mock.patch(target, partial(build_small, getattr(import_module(owner), name)))


def _build_hunyuan_15_vae(engine, encoder_config, decoder_config, **options):
    encoder_config["params"] |= {"block_out_channels": [32, 32, 64, 64, 64], "num_res_blocks": 1}
    return engine(encoder_config=encoder_config, decoder_config=decoder_config, **options)


# For each VAE: the weights by which ComfyUI detects it, and the constructors that shrink it.
FIXED_SIZE_VAES = {
    "wan 5b vae": (
        {
            "decoder.middle.0.residual.0.gamma": 1,
            "decoder.upsamples.0.upsamples.0.residual.2.weight": 1,
        },
        {"comfy.ldm.wan.vae2_2.WanVAE": lambda c, **k: c(**k | {"dim": 12, "dec_dim": 8})},
    ),
    "hunyuan vae": (
        {"decoder.conv_in.conv.weight": 16, "post_quant_conv.weight": 16},
        {
            "comfy.sd.AutoencoderKL": lambda c, ddconfig, **k: c(
                ddconfig=ddconfig | {"ch": 32, "ch_mult": [1] * 4, "num_res_blocks": 1}, **k
            )
        },
    ),
    "hunyuan 1.5 vae": (
        {"decoder.conv_in.conv.weight": 32},
        {"comfy.sd.AutoencodingEngine": _build_hunyuan_15_vae},
    ),
    "h3 vae": (
        {"decoder.transformer_blocks.0.scale1": 1, "encoder.down.5.block.0.conv1.weight": 1},
        {
            "comfy.ldm.minimax.vae.MiniMaxH3VideoVAE": lambda c, operations, **_: c(
                ch=32, ch_mult=[1] * 6, num_res_blocks=1, num_layers=1, operations=operations
            ),
            "comfy.ldm.minimax.vae.ViT3DDecoder": lambda c, **k: c(heads=1, **k),
        },
    ),
    "h3 audio vae": (
        {"pre_block.attn.zero_k_bias": 1},
        {
            "comfy.ldm.minimax.audio_vae.MiniMaxH3AudioVAE": lambda c: c(
                encoder_dim=2, latent_dim=256, decoder_dim=128
            )
        },
    ),
}


def load_vae(kind):
    keys, classes = FIXED_SIZE_VAES[kind]
    with ExitStack() as patches:
        patches.enter_context(mock.patch("torch.nn.Module.load_state_dict", return_value=([], [])))
        for target, build_small in classes.items():
            patches.enter_context(_patch_constructor(target, build_small))
        weights = {key: torch.zeros(1, channels) for key, channels in keys.items()}
        vae = import_module("comfy.sd").VAE(weights, dtype=torch.float32)
    randomize_weights(vae.first_stage_model)
    return vae
