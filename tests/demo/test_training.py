import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from torch.utils._python_dispatch import TorchDispatchMode

from temporal_id.benchmarks.demo_model import precision, trainer
from temporal_id.benchmarks.demo_model.transformer import build_transformer, export_wan_weights


def test_resumed_training_equals_uninterrupted_training(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL", 4)

    def run_training(directory_name, batch_count):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv1d(3, 4, 2), torch.nn.Conv1d(4, 1, 1))
        batches = iter(range(batch_count))

        def compute_loss(rng):
            next(batches)
            return (model(torch.randn(8, 3, 2)) - rng.random()).square().mean()

        checkpoint = tmp_path / directory_name / "model.pt"
        checkpoint.parent.mkdir(exist_ok=True)
        with torch.enable_grad():
            trainer.train_model(model, compute_loss, 10, 1.0, checkpoint, muon_layers=model[:1])
        return torch.nn.utils.parameters_to_vector(model.parameters())

    with pytest.raises(StopIteration):
        run_training("resumed", batch_count=6)
    resumed = run_training("resumed", batch_count=6)
    assert torch.equal(resumed, run_training("uninterrupted", batch_count=10))


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_matmuls_use_bf16_only_if_cpu_supports_it(tmp_path, monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(precision, "HAS_BF16", has_bf16)
    model, dtypes = torch.nn.Linear(4, 4), set()

    class RecordMatmulDtypes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                dtypes.add(args[-1].dtype)
            return func(*args, **kwargs or {})

    def compute_loss(_):
        return model(torch.ones(2, 4)).sum()

    with torch.enable_grad(), RecordMatmulDtypes():
        trainer.train_model(model, compute_loss, 1, 1.0, tmp_path / "model.pt", [model])
    assert dtypes == {dtype}


def test_exported_weights_round_trip_through_diffusers_converter():
    model = build_transformer()
    restored = convert_wan_transformer_to_diffusers(export_wan_weights(model))
    for name, weight in model.state_dict().items():
        assert torch.equal(restored[name][..., : weight.shape[-1]], weight), name
