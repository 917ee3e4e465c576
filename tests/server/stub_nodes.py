"""A node pack for the test servers: loaders of small models, and nodes that inject faults."""

import gc
import itertools
import zlib

import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import torch

import small_models

# ComfyUI collects garbage between jobs, which otherwise scans all of its modules each time.
gc.freeze()


class Clip:
    """Each text has its own random states, after two for each image that H3 is given."""

    def tokenize(self, prompt, images=(), minimax_ref_items=()):
        return prompt, 2 * (len(images) + len(minimax_ref_items))

    def encode_from_tokens_scheduled(self, tokens):
        prompt, image_tokens = tokens
        generator = torch.Generator().manual_seed(zlib.crc32(prompt.encode()))
        extras = {"pooled_output": torch.randn(1, 1280, generator=generator)}
        if image_tokens:
            extras["minimax_token_tags"] = torch.tensor([0] * image_tokens + [1] * 5)
        return [[torch.randn(1, image_tokens + 5, 4096, generator=generator), extras]]


class LtxClip(Clip):
    """The states of LTX-2.3 and 2.5 have the width of the video and audio streams together."""

    def encode_from_tokens_scheduled(self, tokens):
        ((states, _),) = super().encode_from_tokens_scheduled(tokens)
        return [[states[..., :96], {"unprocessed_ltxav_embeds": True}]]


def build_sdxl():
    unet = {"model_channels": 32, "channel_mult": [1], "num_res_blocks": [1], "image_size": 32}
    unet |= {"in_channels": 4, "out_channels": 4, "adm_in_channels": 2816, "context_dim": 4096}
    unet |= {"transformer_depth": [1], "transformer_depth_output": [1, 1], "legacy": False}
    unet |= {"transformer_depth_middle": 1, "use_spatial_transformer": True}
    config = comfy.supported_models.SDXL(unet | {"num_classes": "sequential"})
    config.unet_config["num_head_channels"] = 32
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({})
    small_models.randomize_weights(model.diffusion_model)

    autoencoder = {
        "double_z": True,
        "z_channels": 4,
        "resolution": 64,
        "in_channels": 3,
        "out_ch": 3,
    }
    autoencoder |= {"ch": 32, "ch_mult": [1] * 4, "num_res_blocks": 1, "attn_resolutions": []}
    weights = small_models.randomize_weights(
        comfy.sd.AutoencoderKL(ddconfig=autoencoder, embed_dim=4)
    )
    vae = comfy.sd.VAE(weights, config={"params": {"ddconfig": autoencoder, "embed_dim": 4}})
    cpu = torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu), Clip(), vae


def fail_once(model, error, call_index):
    errors = {
        "cancel": comfy.model_management.InterruptProcessingException,
        "out of memory": torch.OutOfMemoryError,
    }
    model, call_indices = model.clone(), itertools.count()

    def check_call(arguments):
        if next(call_indices) == call_index:
            raise errors[error]
        return arguments["denoised"]

    model.set_model_sampler_post_cfg_function(check_call)
    return (model,)


def set_dynamic_vram_state(model):
    """Leave the attributes that dynamic VRAM, which needs CUDA, leaves after a run."""
    model.backup_buffers["unused"] = torch.nn.Identity(), "unused", torch.zeros(1)
    for module in model.model.modules():
        module._v_relayout = object()
    return ()


def list_models(model):
    patched = model.clone()
    patched.add_patches({"diffusion_model.head.head.bias": ("diff", (torch.full((64,), 0.3),))})
    return ([model, patched],)


def define_node(inputs, outputs, function, **attributes):
    required = {name: (socket_type,) for name, socket_type in inputs.items()}
    attributes |= {"RETURN_TYPES": outputs, "FUNCTION": "execute"}
    attributes |= {"execute": staticmethod(function), "INPUT_TYPES": lambda: {"required": required}}
    return type("Stub", (), attributes)


KIND, MODEL = {"kind": "STRING"}, {"model": "MODEL"}
NODE_CLASS_MAPPINGS = {
    "StubClip": define_node(
        KIND, ("CLIP",), lambda kind: (LtxClip() if kind == "ltx" else Clip(),)
    ),
    "StubVae": define_node(KIND, ("VAE",), lambda kind: (small_models.load_vae(kind),)),
    "StubSdxl": define_node(KIND, ("MODEL", "CLIP", "VAE"), lambda kind: build_sdxl()),
    "StubFailOnce": define_node(
        MODEL | {"error": "STRING", "call_index": "INT"}, ("MODEL",), fail_once
    ),
    "StubDynamicVramState": define_node(MODEL, (), set_dynamic_vram_state, OUTPUT_NODE=True),
    "StubModelList": define_node(MODEL, ("MODEL",), list_models, OUTPUT_IS_LIST=(True,)),
    "StubVolatile": define_node(
        MODEL, ("MODEL",), lambda model: (model,), IS_CHANGED=lambda **_: float("nan")
    ),
}
