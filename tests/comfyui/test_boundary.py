import importlib

import torch


def test_boundary_correction_reduces_the_discontinuity_after_conditioning_frames(comfy, run_node):
    boundary = importlib.import_module("temporal_id.nodes.backend.patches.boundary")
    model, clip, vae, image, _ = run_node("DemoModel")
    (prompt,) = run_node("CLIPTextEncode", clip=clip, text="plays in the meadow")
    video = torch.zeros(1, 16, 6, 10, 16)
    mask = torch.ones_like(video[:, :1])
    video[:, :, :2], mask[:, :, :2] = vae.encode(image), 0

    def measure_discontinuity(is_corrected):
        (guider,) = run_node("BasicGuider", model=model, conditioning=prompt)
        guider.model_options = comfy.model_patcher.create_model_options_clone(guider.model_options)
        if is_corrected:
            boundary.add_boundary_correction(guider, video, mask)
        sampler, total = comfy.samplers.sampler_object("euler"), 0
        for noise in torch.randn(4, *video.shape, generator=torch.Generator().manual_seed(0)):
            result = guider.sample(noise, video, sampler, torch.tensor([1, 0.96, 0.89, 0]), mask)
            torch.testing.assert_close(result[:, :, :2], video[:, :, :2], atol=1e-4, rtol=0)
            total += vae.decode(result[:, :, 1:3])[0].diff(dim=0).abs().mean()
        return total

    assert measure_discontinuity(is_corrected=True) < 0.7 * measure_discontinuity(
        is_corrected=False
    )
