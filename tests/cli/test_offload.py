from temporal_id.cli.diffusers_backend.models import fits_in_memory, load_demo


def test_model_fits_only_with_room_for_its_activations():
    pipeline = load_demo("cpu").pipeline
    weight_bytes = 4 * pipeline.transformer.num_parameters()
    assert fits_in_memory(pipeline, 0, weight_bytes)
    assert not fits_in_memory(pipeline, 0, weight_bytes - 1)
    assert fits_in_memory(pipeline, 832 * 480, 24 * 10**9)
    assert not fits_in_memory(pipeline, 1280 * 720, 24 * 10**9)
