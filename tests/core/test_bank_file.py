from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from temporal_id.core.identity.encoder import Identity
from temporal_id.core.image_ops import resize
from temporal_id.core.memory.bank import Anchor, MemoryBank, Subject
from temporal_id.core.memory.bank_file import FORMAT, load_bank, pack_bank, save_bank
from temporal_id.core.serialization import FileFormat

pytest_plugins = ["temporal_id.tests.stubs"]

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def bank(face_encoder, photographs):
    first, second = (
        face_encoder.detect_subject(resize(photographs["portrait"], n, 2 * n)).remove_background()
        for n in (90, 99)
    )
    anchors = Anchor(first), Anchor(second, 0.25)
    return MemoryBank(anchors, face_encoder.name, face_encoder.distance_scale, 0.2, budget=5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("banks") / "hero.safetensors"


@pytest.fixture(scope="module")
def file_bytes(bank, path):
    save_bank(bank, path)
    return memoryview(path.read_bytes())


def try_load_bank(path, encoder):
    """Return a usable bank, or None after an error that names the file."""
    bank, message = None, ""
    try:
        bank = load_bank(path, encoder)
    except ValueError as error:
        message = str(error)
    if bank is None:
        assert path.name in message
        return None
    assert bank.references
    for detection in bank.detections:
        assert bank.compute_entropy(detection) < 9
        assert detection.box.height
        assert detection.image.isfinite().all()
    return bank


def test_round_trip_is_bit_exact(bank, face_encoder, path):
    save_bank(bank, path)
    before, fields = pack_bank(bank)
    after, loaded_fields = pack_bank(load_bank(path, face_encoder))
    assert fields == loaded_fields
    assert "1.face.embedding" in before
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_other_encoder_keeps_images_and_recomputes_embeddings(bank, encoder, face_encoder, path):
    save_bank(bank, path)
    faceless = load_bank(path, encoder)
    assert [detection.face for detection in faceless.detections] == [None, None]
    save_bank(faceless, path)
    for (detection, entropy), old in zip(
        load_bank(path, face_encoder).anchors, bank.anchors, strict=True
    ):
        assert torch.equal(detection.pixels, old.detection.pixels)
        assert torch.equal(detection.mask, old.detection.mask)
        assert detection.face.embedding @ old.detection.face.embedding > 0.95
        assert entropy == old.entropy


def test_truncated_foreign_and_newer_files_have_distinct_errors(bank, face_encoder, path):
    save_bank(bank, path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"hero\.safetensors is truncated"):
        load_bank(path, face_encoder)
    for other, message in (
        (FileFormat("adapter", 1), "not a Temporal-ID bank file: it is a Temporal-ID adapter"),
        (replace(FORMAT, version=FORMAT.version + 1), "from a newer Temporal-ID"),
    ):
        other.save(path, *pack_bank(bank))
        with pytest.raises(ValueError, match=message):
            load_bank(path, face_encoder)


@settings(max_examples=150)
@given(data=st.data())
def test_fuzzed_bytes_load_or_name_the_file(face_encoder, path, file_bytes, data):
    raw = bytearray(file_bytes)
    header_end = 8 + int.from_bytes(raw[:8], "little")
    offsets = st.integers(0, header_end) | st.integers(header_end, len(raw) - 1)
    for offset, byte in data.draw(
        st.dictionaries(offsets, st.integers(0, 255), max_size=3)
    ).items():
        raw[offset] = byte
    path.write_bytes(raw)
    bank = try_load_bank(path, face_encoder)
    assert bank or raw != file_bytes


@settings(max_examples=60)
@given(name=st.sampled_from(["threshold", "budget", "entropies"]), value=JSON)
def test_fuzzed_fields_load_or_name_the_file(bank, face_encoder, path, name, value):
    tensors, fields = pack_bank(bank)
    FORMAT.save(path, tensors, fields | {name: value})
    loaded = try_load_bank(path, face_encoder)
    if name == "budget" and type(value) is int:
        assert (loaded and loaded.budget) == (value if 2 <= value <= 256 else None)


@settings(max_examples=15)
@given(threshold=st.floats(0.01, 2), budget=st.integers(2, 256), entropy=st.floats(0, 2))
def test_valid_fields_are_loaded(bank, face_encoder, path, threshold, budget, entropy):
    tensors, fields = pack_bank(bank)
    fields |= {"threshold": threshold, "budget": budget, "entropies": [None, entropy]}
    FORMAT.save(path, tensors, fields)
    assert pack_bank(load_bank(path, face_encoder))[1] == fields


@pytest.mark.parametrize(
    "change",
    [
        None,
        torch.flatten,
        lambda x: x[None],
        lambda x: x[..., 1:],
        lambda x: x.int(),
        lambda x: x / 0,
    ],
    ids=["missing", "flat", "deeper", "narrower", "retyped", "infinite"],
)
def test_invalid_tensor_is_reported_as_corruption(bank, face_encoder, path, change):
    tensors, fields = pack_bank(bank)
    for name in (name for name, x in tensors.items() if name.startswith("1.") and x.ndim > 1):
        others = {key: x for key, x in tensors.items() if key != name}
        FORMAT.save(path, others | ({name: change(tensors[name])} if change else {}), fields)
        with pytest.raises(ValueError, match=r"hero\.safetensors is damaged"):
            load_bank(path, face_encoder)


def test_limits_are_checked_before_encoding(subject):
    encoder_without_model = replace(subject.encoder, semantic=None)
    small, huge = torch.zeros(64, 64, 3), torch.zeros(1).expand(20_000, 20_000, 3)
    with pytest.raises(ValueError, match=r"Image 2 of 2.*20000x20000.*150 megapixels"):
        Identity.from_images(encoder_without_model, [small, huge])
    with pytest.raises(ValueError, match="257 images, over the limit of 256"):
        Identity.from_images(encoder_without_model, [small] * 257)
    with pytest.raises(ValueError, match="budget is 257, but must be from 1 to 256"):
        Subject.from_identity(subject.identity, budget=257)


def test_released_bank_loads(project, encoder):
    path = project.parent / "shared" / "released" / "bank_v1.safetensors"
    if not path.exists():
        pytest.skip(f"The released bank is not at {path}.")
    bank = load_bank(path, encoder)
    assert [anchor.is_reference for anchor in bank.anchors] == [True, False, False]
    assert (bank.threshold, bank.budget) == (0.12, 20)
    stored, _ = FORMAT.load(path)
    for index, detection in enumerate(bank.detections):
        assert torch.equal(detection.pixels, stored[f"{index}.pixels"])
        assert torch.equal(detection.mask, stored[f"{index}.mask"])
        # A saved threshold keeps its meaning only if today's embeddings are the released ones.
        assert bank.compute_distance(detection.embedding, stored[f"{index}.embedding"]) < 0.01
