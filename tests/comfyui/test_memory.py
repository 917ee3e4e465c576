import pytest
import torch

from temporal_id.cli.diffusers_backend.attention import apply_memory
from temporal_id.cli.diffusers_backend.models import load_demo
from temporal_id.core.memory.cast import CharacterAnchors
from temporal_id.core.memory.kv_cache import AnchorKVCache, WindowMemory
from temporal_id.core.memory.selection import AnchorSelector, rank_anchors
from temporal_id.core.memory.settings import MemorySettings
from temporal_id.demo.world.references import render_reference_image


@pytest.fixture
def add_memory(run_node, demo, subject):
    inputs, vae = demo
    defaults = {"model": inputs["model"], "vae": vae, "bank": subject}
    return lambda **changes: run_node("ApplyMemory", **defaults | changes)[0]


@pytest.fixture
def sample_latents(run_node, demo):
    return lambda **changes: run_node("KSampler", **demo[0] | changes)[0]["samples"]


def test_only_the_patched_clone_reads_the_memory(
    demo, add_memory, sample_latents, compute_color_error
):
    baseline, with_memory = sample_latents(), sample_latents(model=add_memory())
    errors = [compute_color_error(demo[1].decode(x)[0], 0) for x in (with_memory, baseline)]
    assert errors[0] < errors[1] - 0.3
    assert torch.equal(sample_latents(model=add_memory(strength=0.0)), baseline)
    assert torch.equal(sample_latents(), baseline)


def test_apply_memory_equals_the_long_video_samplers_memory(
    add_memory, sample_latents, run_long_video, subject
):
    actual = run_long_video(bank=subject, cfg=2.0)[1]["samples"][:, :, :6]
    assert torch.equal(sample_latents(model=add_memory(), cfg=2.0), actual)


def test_each_video_of_a_batch_reads_the_memory(add_memory, sample_latents):
    batch = sample_latents(
        model=add_memory(), latent_image={"samples": torch.zeros(2, 16, 6, 10, 16)}
    )
    torch.testing.assert_close(batch[:1], sample_latents(model=add_memory()), atol=2e-3, rtol=0)


def test_latent_size_that_is_not_a_multiple_of_the_patch_size_reads(add_memory, sample_latents):
    odd_latent = {"samples": torch.zeros(1, 16, 3, 9, 15)}
    baseline = sample_latents(latent_image=odd_latent)
    assert torch.equal(sample_latents(latent_image=odd_latent), baseline)
    assert (
        sample_latents(model=add_memory(), latent_image=odd_latent) - baseline
    ).abs().max() > 0.1


def test_second_bank_is_an_error(add_memory, run_long_video, subject):
    with pytest.raises(ValueError, match="already been through Apply Memory"):
        run_long_video(model=add_memory(), bank=subject)
    with pytest.raises(ValueError, match="already been through Apply Memory"):
        add_memory(model=add_memory())


def test_settings_limit_the_blocks_that_read(run_node, add_memory, sample_latents):
    def record_block_outputs(model):
        """Give each block a fixed input, independent of the previous block's output."""
        outputs = []
        for block in range(5):

            def record_output(inputs, extras):
                outputs.append(extras["original_block"](inputs)["img"])
                return {"img": torch.ones_like(outputs[-1]).cumsum(1).sin()}

            model.set_model_patch_replace(record_output, "dit", "double_block", block)
        sample_latents(model=model, steps=1)
        return outputs

    settings = run_node("MemorySettings", first_block=0.4, last_block=0.8, highest_sigma=1.0)[0]
    with_memory, baseline = (
        record_block_outputs(add_memory(settings=settings, strength=s)) for s in (1.0, 0.0)
    )
    assert list(map(torch.equal, with_memory, baseline)) == [True, True, False, False, True]


@pytest.mark.parametrize(("lowest", "highest"), [(0.0, 0.1), (0.95, 1.0)])
def test_steps_outside_the_sigma_range_do_not_read(
    run_node, add_memory, sample_latents, lowest, highest
):
    settings = run_node("MemorySettings", lowest_sigma=lowest, highest_sigma=highest)[0]
    assert torch.equal(
        sample_latents(model=add_memory(settings=settings), denoise=0.5),
        sample_latents(denoise=0.5),
    )


def test_complete_schedule_without_a_read_step_is_an_error(run_node, add_memory, sample_latents):
    (settings,) = run_node("MemorySettings", highest_sigma=0.2)
    with pytest.raises(ValueError, match="would never be read"):
        sample_latents(model=add_memory(settings=settings))


def test_block_patch_that_bypasses_the_memory_is_an_error(add_memory, sample_latents):
    model = add_memory()
    for block in range(5):
        model.set_model_patch_replace(lambda inputs, _: inputs, "dit", "double_block", block)
    with pytest.raises(RuntimeError, match="another patch replaces the model's blocks"):
        sample_latents(model=model)


@pytest.mark.parametrize("capture", ["faint", "clean", "noised"])
@pytest.mark.parametrize("sigma", [0.95, 0.6])
def test_both_backends_give_the_same_velocity(
    run_node, demo, add_memory, build_subject, capture, sigma
):
    subject = build_subject(render_reference_image(0), render_reference_image(1))
    settings, recorded = MemorySettings(capture=capture), {}

    def record_call(apply_model, call):
        denoised = apply_model(call["input"], call["timestep"], **call["c"])
        recorded.update(x=call["input"], velocity=(call["input"] - denoised) / sigma)
        return denoised

    model = add_memory(bank=subject, settings=settings)
    model.set_model_unet_function_wrapper(record_call)
    run_node(
        "SamplerCustomAdvanced",
        noise=run_node("RandomNoise")[0],
        guider=run_node("BasicGuider", model=model, conditioning=demo[0]["positive"])[0],
        sampler=run_node("KSamplerSelect", sampler_name="euler")[0],
        sigmas=torch.tensor([sigma, 0]),
        latent_image=demo[0]["latent_image"],
    )

    diffusers_model = load_demo("cpu")
    transformer, text = diffusers_model.pipeline.transformer, demo[0]["positive"][0][0]
    call = {"hidden_states": recorded["x"], "timestep": torch.tensor([1000 * sigma])}
    selected = AnchorSelector(diffusers_model.vae.encode, 8).select_tokens(
        [CharacterAnchors("", rank_anchors(subject.bank))],
        recorded["x"].shape,
        settings.token_share,
    )
    memory = WindowMemory(AnchorKVCache(settings, 1.0, len(transformer.blocks)), selected, "cpu")
    with apply_memory(transformer, memory, [sigma, 0], text):
        velocity = transformer(**call, encoder_hidden_states=text).sample
    torch.testing.assert_close(velocity, recorded["velocity"], atol=2e-4, rtol=0)
    assert (transformer(**call, encoder_hidden_states=text).sample - velocity).abs().max() > 0.05


def test_write_memory_returns_a_new_bank_that_bank_images_shows(run_node, subject):
    image = render_reference_image(1)[None]
    mask = subject.bank.detections[0].mask[None].float()
    assert (
        run_node("WriteMemory", bank=subject, images=image)[0].bank.anchors == subject.bank.anchors
    )
    images, masks = run_node(
        "BankImages", bank=run_node("WriteMemory", bank=subject, images=image, masks=mask)[0]
    )
    torch.testing.assert_close(images[1:][mask > 0], image[mask > 0], atol=0.01, rtol=0)
    assert torch.equal(masks[1:], mask)
    assert len(subject.bank.anchors) == 1


@pytest.mark.parametrize("name", ["portrait", "group"])
def test_photograph_is_segmented_and_conditions_the_sampler(
    run_node, sample_latents, run_long_video, photographs, head_masks, name
):
    model_name = "facebook/dinov2-small (download)"
    encoder = run_node("LoadEncoder", face_model="none", semantic_model=model_name)[0]
    image, mask = photographs[name], head_masks[:1] if name == "group" else torch.zeros(1, 64, 64)
    identity, preview = run_node("Encode", encoder=[encoder], images=[image[None]], mask=[mask])

    is_highlighted = (preview[0] - identity.references[0].image).abs().amax(-1) < 1e-4
    if name == "group":
        assert preview[0][is_highlighted].sub(image[mask[0] > 0]).abs().max() < 0.01
    else:
        assert is_highlighted[90:233, 334:438].float().mean() > 0.95
    video, latent, *_ = run_long_video(bank=run_node("MemoryBank", identity=identity)[0])
    assert len(video.get_components().images) == 32
    baseline = sample_latents()
    assert torch.equal(sample_latents(), baseline)
    assert (latent["samples"][:, :, :6] - baseline).abs().max() > 0.1


def test_images_of_different_sizes_form_one_identity(run_node, encoder):
    image = render_reference_image(0)[None]
    other = image[:, :, 25:105].flip(2)
    identity, preview = run_node("Encode", encoder=[encoder], images=[image, other])
    assert len(identity.references) == 2
    assert preview.shape == (2, 80, 128, 3)
