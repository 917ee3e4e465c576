"""A typical graph for one short clip of each model family, from stock nodes and small models."""

import functools
from importlib import import_module
from types import SimpleNamespace

import torch

from temporal_id.demo.world.references import render_reference_image

START_IMAGE, END_IMAGE = render_reference_image(0)[None], render_reference_image(1)[None]
FAMILIES = [
    *(
        "wan",
        "wan i2v",
        "wan 2.2 i2v",
        "wan 5b",
        "wan 5b inpaint",
        "vace",
        "id-v2v",
        "phantom",
        "bernini",
    ),
    *("ltx", "ltx guides", "ltx-2"),
    *("hunyuan", "hunyuan i2v", "hunyuan replace", "hunyuan 1.5"),
    *("h3", "h3 references"),
]


def get_video_latents(latent):
    samples = latent["samples"]
    return samples.unbind()[0] if samples.is_nested else samples


def build_text_conditioning(seed, **extras):
    generator = torch.Generator().manual_seed(seed)
    pooled = {"pooled_output": torch.randn(1, 768, generator=generator)}
    return [[torch.randn(1, 5, 4096, generator=generator), pooled | extras]]


class StubH3Clip:
    """A stub of H3's 32B text encoder, with its real tokenizer.

    An image or a pair of video frames becomes two tokens. A state is seeded by its token's id.
    """

    def __init__(self):
        self.tokenizer = load_h3_tokenizer()

    def tokenize(self, prompt, **inputs):
        tokens = self.tokenizer.tokenize_with_weights(prompt, **inputs)["qwen3vl_32b"][0]
        return [token for token, _ in tokens if not isinstance(token, dict)]

    def encode_from_tokens_scheduled(self, tokens):
        minimax = import_module("comfy.text_encoders.minimax")
        tags = [int(token not in (minimax.VISION_START, minimax.VISION_END)) for token in tokens]
        states = [torch.randn(4096, generator=torch.Generator().manual_seed(x)) for x in tokens]
        return [[torch.stack(states)[None], {"minimax_token_tags": torch.tensor(tags)}]]


@functools.cache
def load_h3_tokenizer():
    return import_module("comfy.text_encoders.minimax").MiniMaxH3Tokenizer()


class ShortGraph:
    """With `has_end_image`, the clip also has an end frame."""

    def __init__(self, name, run_node, load_small_model, has_end_image=False):
        self.run_node = run_node
        self.load_small_model = load_small_model
        self.end_image = END_IMAGE if has_end_image else None
        self.positive, self.audio_vae, self.reference_count = build_text_conditioning(0), None, 0
        self.size, self.window_length, self.fps = (32, 64), 13, 24
        getattr(self, "_build_" + name.replace(" ", "_").replace("-", "").replace(".", ""))()

    @property
    def _latent_inputs(self):
        height, width = self.size
        return {"width": width, "height": height, "length": self.window_length, "batch_size": 1}

    def run_conditioning_node(self, name, **inputs):
        defaults = {
            "positive": self.positive,
            "negative": build_text_conditioning(1),
            "vae": self.vae,
        }
        return self.run_node(name, **defaults | self._latent_inputs | inputs)

    def _build_wan(self, kind="wan"):
        self.model = self.load_small_model(kind)
        self.vae = self.load_small_model("wan vae")
        self.fps = 16
        self.latent = self.run_node("EmptyHunyuanLatentVideo", **self._latent_inputs)[0]

    def _build_wan_i2v(self):
        self._build_wan("wan i2v")
        vision = SimpleNamespace(penultimate_hidden_states=torch.ones(1, 257, 1280))
        self.positive, _, self.latent = self.run_conditioning_node(
            "WanImageToVideo", start_image=START_IMAGE, clip_vision_output=vision
        )

    def _build_wan_22_i2v(self):
        self._build_wan("wan 2.2 i2v")
        self.positive, _, self.latent = self.run_conditioning_node(
            "WanFirstLastFrameToVideo", start_image=START_IMAGE, end_image=self.end_image
        )

    def _build_wan_5b(self):
        self.model, self.vae = self.load_small_model("wan 5b"), self.load_small_model("wan 5b vae")
        self.latent = self.run_node(
            "Wan22ImageToVideoLatent", vae=self.vae, start_image=START_IMAGE, **self._latent_inputs
        )[0]

    def _build_wan_5b_inpaint(self):
        self.model = self.load_small_model("wan 5b", in_dim=100)
        self.vae = self.load_small_model("wan 5b vae")
        self.positive, _, self.latent = self.run_conditioning_node(
            "WanFunInpaintToVideo", start_image=START_IMAGE, end_image=self.end_image
        )

    def _build_vace(self):
        self._build_wan("vace")
        self.positive, _, self.latent, self.reference_count = self.run_conditioning_node(
            "WanVaceToVideo", reference_image=START_IMAGE
        )

    def _build_idv2v(self):
        self._build_wan("id-v2v")
        vision = SimpleNamespace(penultimate_hidden_states=torch.ones(1, 257, 1280))
        self.positive, *_ = self.run_conditioning_node(
            "WanImageToVideo",
            start_image=START_IMAGE,
            ref_pad_image=START_IMAGE,
            clip_vision_output=vision,
        )
        self.positive, _, self.latent, _ = self.run_conditioning_node("WanVaceToVideo")

    def _build_bernini(self):
        self._build_wan()
        references = {"reference_image_0": START_IMAGE}
        self.positive, _, self.latent = self.run_conditioning_node(
            "BerniniConditioning", reference_images=references
        )

    def _build_phantom(self):
        self._build_wan()
        self.positive, *_, self.latent = self.run_conditioning_node(
            "WanPhantomSubjectToVideo", images=START_IMAGE
        )

    def _build_ltx(self, kind="ltx"):
        self.model, self.vae = self.load_small_model(kind), self.load_small_model("ltx vae")
        self.size, self.window_length = (64, 96), 25
        self.positive = build_text_conditioning(
            0, attention_mask=torch.ones(1, 5, dtype=torch.long), frame_rate=24.0
        )
        self.positive, _, self.latent = self.run_conditioning_node(
            "LTXVImgToVideo", image=START_IMAGE, strength=1.0
        )

    def _build_ltx_guides(self):
        self._build_ltx()
        for image, frame in [(START_IMAGE, 8), *[(END_IMAGE, -1)] * (self.end_image is not None)]:
            self.positive, _, self.latent = self.run_node(
                "LTXVAddGuide",
                **{"positive": self.positive, "negative": self.positive, "vae": self.vae},
                **{"latent": self.latent, "image": image, "frame_idx": frame, "strength": 0.7},
            )

    def _build_ltx2(self):
        self._build_ltx("ltx-2")
        self.audio_vae = self.load_small_model("ltx audio vae")
        length = {"frames_number": self.window_length, "frame_rate": self.fps}
        audio = self.run_node("LTXVEmptyLatentAudio", audio_vae=self.audio_vae, **length)[0]
        self.latent = self.run_node(
            "LTXVConcatAVLatent", video_latent=self.latent, audio_latent=audio
        )[0]

    def _build_hunyuan(self, kind="hunyuan", guidance_type=None):
        self.model, self.vae = self.load_small_model(kind), self.load_small_model("hunyuan vae")
        self.positive, self.latent = self.run_node(
            "HunyuanImageToVideo",
            positive=build_text_conditioning(0, attention_mask=torch.tensor([[1, 1, 1, 1, 0]])),
            vae=self.vae,
            guidance_type=guidance_type,
            start_image=START_IMAGE if guidance_type else None,
            **self._latent_inputs,
        )

    def _build_hunyuan_i2v(self):
        self._build_hunyuan("hunyuan i2v", "v1 (concat)")

    def _build_hunyuan_replace(self):
        self._build_hunyuan(guidance_type="v2 (replace)")

    def _build_hunyuan_15(self):
        self.model = self.load_small_model("hunyuan 1.5")
        self.vae = self.load_small_model("hunyuan 1.5 vae")
        self.positive, _, self.latent = self.run_conditioning_node(
            "HunyuanVideo15ImageToVideo", start_image=START_IMAGE
        )

    def _build_h3(self, name="MiniMaxH3ImageToVideo", inputs=None):
        self.model = self.load_small_model("h3")
        self.vae = self.load_small_model("h3 vae")
        self.window_length = 22
        self.audio_vae = self.load_small_model("h3 audio vae")
        size = {name: value for name, value in self._latent_inputs.items() if name != "batch_size"}
        inputs = inputs() if inputs else {"first_frame": START_IMAGE, "last_frame": self.end_image}
        self.positive, self.latent = self.run_node(
            name, clip=StubH3Clip(), vae=self.vae, prompt="walks", **size, **inputs
        )

    def _build_h3_references(self):
        self._build_h3(
            "MiniMaxH3ReferenceToVideo",
            lambda: {"ref_images": {"ref_image_0": START_IMAGE}, "audio_vae": self.audio_vae},
        )

    def build_sampler_inputs(self, model=None, steps=3):
        return {
            "noise": self.run_node("RandomNoise", noise_seed=7)[0],
            "guider": self.run_node(
                "BasicGuider", model=model or self.model, conditioning=self.positive
            )[0],
            "sampler": self.run_node("KSamplerSelect", sampler_name="euler")[0],
            "sigmas": torch.linspace(1, 0, steps + 1),
            "latent_image": self.latent,
        }

    def run_stock_sampler(self, **options):
        return self.run_node("SamplerCustomAdvanced", **self.build_sampler_inputs(**options))[0]

    def run_long_sampler(self, frame_count, model=None, **changes):
        inputs = {
            "vae": self.vae,
            "audio_vae": self.audio_vae,
            "seconds": frame_count / self.fps,
            "resume": False,
        }
        return self.run_node("SamplerCustom", **self.build_sampler_inputs(model) | inputs | changes)

    def build_recording_model(self, calls):
        """Return a model that appends each call's input and encoded conditioning to `calls`."""

        def record_call(apply_model, call):
            calls.append(call["c"] | {"x": call["input"], "sigma": float(call["timestep"][0])})
            return apply_model(call["input"], call["timestep"], **call["c"])

        model = self.model.clone()
        model.set_model_unet_function_wrapper(record_call)
        return model


def build_video(frame_count, height=32, width=64):
    return torch.rand(frame_count, height, width, 3, generator=torch.Generator().manual_seed(0))


def build_audio(seconds):
    generator = torch.Generator().manual_seed(0)
    waveform = 0.3 * torch.randn(1, 2, round(32000 * seconds), generator=generator)
    return {"waveform": waveform, "sample_rate": 32000}


def build_shots(*starts_and_cuts, conditioning=None):
    shot = import_module("temporal_id.nodes.backend.sampling.prompts").EncodedShot
    return tuple(
        shot(start, cut, "", conditioning or build_text_conditioning(0))
        for start, cut in starts_and_cuts
    )
