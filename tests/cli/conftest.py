import diffusers
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torchvision.transforms.functional import to_pil_image

from temporal_id.cli.main import main
from temporal_id.demo.world.references import render_reference_image


@pytest.fixture
def reference_path(tmp_path, monkeypatch):
    """An image of character 1 in `tmp_path`, which becomes the working directory."""
    monkeypatch.chdir(tmp_path)
    to_pil_image(render_reference_image(1).permute(2, 0, 1)).save("hero.png")
    return tmp_path / "hero.png"


@pytest.fixture
def run_generate(reference_path):
    def run(model, *options):
        main(["generate", model, "--reference", "hero.png", "--prompt", "plays at night", *options])

    return run


@pytest.fixture
def save_checkpoint():
    return _save_checkpoint


def _save_checkpoint(directory, kind):
    """Save a tiny diffusers pipeline with random weights."""
    vocabulary = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "plays": 2}, "<unk>"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    text = transformers.UMT5Config(vocab_size=4, d_model=16, d_kv=4, d_ff=8, num_layers=1)
    components = {
        "tokenizer": transformers.PreTrainedTokenizerFast(
            tokenizer_object=vocabulary, pad_token="<pad>"
        ),
        "text_encoder": transformers.UMT5EncoderModel(text),
        "vae": diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    }
    config = {"num_attention_heads": 2, "attention_head_dim": 24, "num_layers": 2}
    config |= {"text_dim": 16, "ffn_dim": 16}
    pipeline = diffusers.WanPipeline
    if kind == "image-to-video":
        pipeline = diffusers.WanImageToVideoPipeline
        config |= {"in_channels": 36, "image_dim": 8, "added_kv_proj_dim": 48}
        vision = transformers.CLIPVisionConfig(
            hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1
        )
        components["image_encoder"] = transformers.CLIPVisionModel(vision)
        components["image_processor"] = transformers.CLIPImageProcessor()
    if kind == "two experts":
        components |= {
            "transformer_2": diffusers.WanTransformer3DModel(**config),
            "boundary_ratio": 0.9,
        }
    if kind == "token timesteps":
        components["expand_timesteps"] = True
    pipeline(transformer=diffusers.WanTransformer3DModel(**config), **components).save_pretrained(
        directory
    )
