import subprocess
import sys

import pytest
import torch
from PIL import Image

from temporal_id.cli.files import read_image
from temporal_id.cli.main import main
from temporal_id.core.memory import kv_cache
from temporal_id.core.memory.bank_file import save_bank
from temporal_id.core.video.writer import QUALITIES

SMALL_VIDEO = "--width 48 --height 32 --window 13 --steps 3 --fps 16".split()


@pytest.mark.parametrize("command", ["demo", "generate", "benchmark", "report", "train", "queue"])
def test_help_does_not_import_torch(command):
    program = (
        "import sys; sys.modules['torch'] = None; from temporal_id.cli.main import main; main()"
    )
    output = subprocess.check_output([sys.executable, "-Xutf8", "-c", program, command, "--help"])
    assert output.startswith(f"usage: temporal-id {command}".encode())


@pytest.mark.parametrize(
    "kind", ["text-to-video", "image-to-video", "two experts", "token timesteps"]
)
def test_generate_reads_the_memory_in_every_kind_of_checkpoint(
    run_generate, save_checkpoint, read_video, monkeypatch, kind
):
    save_checkpoint("wan", kind)
    reads, compute = [], kv_cache.compute_memory_attention
    monkeypatch.setattr(
        kv_cache, "compute_memory_attention", lambda *args: reads.append(1) or compute(*args)
    )
    run_generate("wan", *SMALL_VIDEO, "--seconds", "1.5", "-o", "on.mp4")
    run_generate("wan", *SMALL_VIDEO, "--seconds", "1.5", "-o", "off.mp4", "--strength", "0")
    on, off = read_video("on.mp4")[0], read_video("off.mp4")[0]
    assert on.shape == off.shape == (24, 32, 48, 3)
    # Three windows, each of three steps that read, with CFG. Strength 0 adds none.
    assert len(reads) == 3 * 3 * 2
    assert (on - off).abs().mean() > 1e-3


def test_image_encoder_receives_the_start_image(run_generate, save_checkpoint):
    save_checkpoint("wan", "image-to-video")
    pixel_values = []

    def record_input(module, inputs):
        if type(module).__name__ == "CLIPVisionEmbeddings":
            pixel_values.append(inputs[0])

    with torch.nn.modules.module.register_module_forward_pre_hook(record_input):
        run_generate("wan", *SMALL_VIDEO, "--seconds", "1")
    assert pixel_values[0][0, 0].std() > 0.2


def test_generate_keeps_identity_and_is_deterministic(
    run_generate, read_video, compute_color_error
):
    for _ in range(2):
        run_generate("demo", "--seconds", "4")
    frames = read_video("video.mp4")[0]
    assert len(frames) == 64
    assert compute_color_error(frames, 1) < 0.2
    assert torch.equal(frames, read_video("video-2.mp4")[0])


def test_generate_offers_every_quality(run_generate, read_video, capsys):
    run_generate("demo", "--seconds", "0.25", "--steps", "1", "--quality", "lossless")
    assert read_video("video.mp4")[1] == "ffv1"
    # The parser cannot import `QUALITIES`, whose module loads PyTorch.
    with pytest.raises(SystemExit):
        main(["generate", "--help"])
    assert f"--quality {{{','.join(QUALITIES)}}}" in capsys.readouterr().out


def test_demo_writes_three_panels(reference_path, read_video):
    main(["demo", "--seconds", "2"])
    assert read_video("demo.mp4")[0].shape == (32, 272, 1152, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--reference", "absent.png"], "absent.png"),
        (["--width", "100"], "100x80.*multiples of 16"),
        (["--seconds", "0"], "seconds is 0"),
        (["--steps", "0"], "steps is 0"),
        (["--strength", "-1"], "strength is -1"),
        (["--adapter", "absent.safetensors"], "absent.safetensors"),
        (["--retakes", "-1"], "retakes is -1"),
        (["--hold-colour", "2"], "hold_colour is 2"),
        (["-o", "video.gif"], r"\.mp4"),
        (["-o", "existing.mp4"], "--overwrite"),
    ],
)
def test_invalid_option_is_reported_and_no_file_changes(
    run_generate, reference_path, options, message
):
    existing = reference_path.with_name("existing.mp4")
    existing.write_text("content")
    with pytest.raises(SystemExit, match=message):
        run_generate("demo", *options)
    assert sorted(reference_path.parent.iterdir()) == [existing, reference_path]
    assert existing.read_text() == "content"


def test_unsupported_pipeline_is_rejected(run_generate, reference_path):
    (reference_path.parent / "ltx").mkdir()
    (reference_path.parent / "ltx" / "model_index.json").write_text(
        '{"_class_name": "LTXPipeline"}'
    )
    with pytest.raises(SystemExit, match="ltx is a LTXPipeline"):
        run_generate("ltx")


def test_image_encodings_give_the_same_pixels(reference_path):
    expected, image = read_image(reference_path), Image.open(reference_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save("phone.png", exif=exif)
    image.convert("CMYK").save("print.tif")
    image.convert("L").save("grey.png")
    image.convert("L").convert("I").point(lambda x: x * 257).convert("I;16").save("deep.png")
    assert torch.equal(read_image("phone.png"), expected)
    assert torch.equal(read_image("print.tif"), expected)
    assert torch.equal(read_image("deep.png"), read_image("grey.png"))


def test_generate_accepts_a_saved_bank_and_freeinit(
    run_generate, reference_path, build_subject, read_video
):
    subject = build_subject(read_image(reference_path))
    save_bank(subject.bank, reference_path.with_name("hero.safetensors"))
    options = ["--seconds", "1.5", "--steps", "6"]
    run_generate("demo", *options, "-o", "plain.mp4")
    run_generate("demo", *options, "--freeinit", "2", "-o", "refined.mp4")
    main(["generate", "demo", "--bank", "hero.safetensors", "--prompt", "plays at night", *options])
    plain = read_video("plain.mp4")[0]
    assert torch.equal(read_video("video.mp4")[0], plain)
    assert (read_video("refined.mp4")[0] - plain).abs().mean() > 0.005


def test_freeinit_changes_the_video_but_not_its_contrast(run_generate, read_video):
    # Walking keeps the character in the frame, where it provides most of the contrast.
    for passes in (1, 3):
        options = f"--seconds 1 --steps 8 --freeinit {passes} --output {passes}.mp4"
        run_generate("demo", "--prompt", "walks on the beach", *options.split())
    plain, refined = (read_video(f"{passes}.mp4")[0] for passes in (1, 3))
    assert (refined - plain).abs().max() > 0.2
    assert 0.85 < refined.std() / plain.std() < 1.15


def test_benchmark_reports_identity_and_motion(reference_path, capsys):
    options = "--reference hero.png --prompt walks --seconds 4 --steps 8 --videos 1"
    main(["benchmark", "demo", *options.split()])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    scores = {name: (float(off), float(on)) for name, off, on in rows}
    assert scores["Likeness, last third"][1] > scores["Likeness, last third"][0]
    assert min(scores["Motion"]) > 0
