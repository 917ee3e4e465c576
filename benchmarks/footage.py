"""Measure masks, writes and identity separation on real footage, with no face model.

Nodes run by id at their default settings, so `--pack` may be a checkout of any version.
"""

import argparse
import asyncio
import importlib.util
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import torch
from torch import Tensor
from torchvision.utils import save_image

from temporal_id.cli.files import read_image
from temporal_id.core.image_ops import center_crop_and_resize, letterbox_image
from temporal_id.tests.harness import start_comfyui

from .graphs import ENCODER_INPUTS
from .measurement import Row, print_table

PEOPLE, ANIMALS = ("a", "b", "c"), ("cat", "dog", "dog2", "dog5", "dog6")
# Who is visible in which frames of one_by_one.mp4. Model-labelled, to within about 10 frames.
ONE_BY_ONE_SUBJECTS = {
    "woman in a cardigan": range(55, 205),
    "man": range(225, 450),
    "woman in black": range(495, 710),
    "man in a cap": range(740, 880),
    "woman in gray": range(915, 1210),
    "man in gray": range(1235, 1380),
}
EMPTY = "empty"
# Write Memory samples every 8th frame of a sequence of more than 112 frames.
WRITE_STRIDE = 8
# The given mask of man_from_behind.png omits the head, which is above this row.
GIVEN_MASK_TOP = 75
# Photographs are reduced to this size for Write Memory and Report, to save time.
PHOTOGRAPH_SIZE = 320
TILE_SIZE = 240, 320


class Frame(NamedTuple):
    """`pixels` [y, x, rgb] are bytes. `subject` is who the frame shows, or `EMPTY`."""

    name: str
    subject: str
    pixels: Tensor

    @property
    def image(self) -> Tensor:
        return self.pixels / 255


class Footage:
    """Reads labelled frames from the footage directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def read_clip(self, name: str, subject: str, indices: Sequence[int]) -> list[Frame]:
        frames = []
        with av.open(str(self.directory / name)) as file:
            for index, frame in zip(range(max(indices) + 1), file.decode(video=0), strict=False):
                if index in indices:
                    pixels = torch.from_numpy(frame.to_ndarray(format="rgb24"))
                    frames.append(Frame(f"{name}:{index}", subject, pixels))
        return frames

    def sample_clip(self, name: str, subject: str, count: int) -> list[Frame]:
        """Return `count` evenly spaced frames, starting with the first."""
        with av.open(str(self.directory / name)) as file:
            length = sum(1 for packet in file.demux(video=0) if packet.size)
        return self.read_clip(name, subject, [i * length // count for i in range(count)])

    def read_one_by_one(self, indices: Sequence[int]) -> list[Frame]:
        subjects = {i: name for name, span in ONE_BY_ONE_SUBJECTS.items() for i in span}
        frames = zip(indices, self.read_clip("one_by_one.mp4", EMPTY, indices), strict=True)
        return [frame._replace(subject=subjects.get(index, EMPTY)) for index, frame in frames]

    def sample_person(self, person: str, count: int) -> list[Frame]:
        """Return `count` frames of each of the person's clips."""
        paths = sorted(self.directory.glob(f"people/{person}_*"))
        return [x for path in paths for x in self.sample_clip(f"people/{path.name}", person, count)]

    def read_photograph(self, name: str, subject: str, size: int | None = None) -> Frame:
        image = read_image(self.directory / name)[..., :3]
        if size:
            image = center_crop_and_resize(image, size, size)
        return Frame(name, subject, (255 * image.clamp(0, 1)).round().byte())

    def read_animal(self, animal: str, size: int | None = None) -> list[Frame]:
        paths = sorted(self.directory.glob(f"animals/{animal}/*.jpg"))
        return [self.read_photograph(f"animals/{animal}/{x.name}", animal, size) for x in paths]

    def read_man(self) -> tuple[Frame, Tensor]:
        """Return man_from_behind.png and its given mask."""
        mask = read_image(self.directory / "man_from_behind_mask.png")[..., 0]
        return self.read_photograph("man_from_behind.png", "man"), mask


class Pack:
    """The nodes of the pack in `directory`, imported under another package name."""

    def __init__(self, directory: Path) -> None:
        spec = importlib.util.spec_from_file_location("measured_pack", directory / "__init__.py")
        assert spec
        assert spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        classes = asyncio.run(module.comfy_entrypoint().get_node_list())
        self._classes = {cls.GET_SCHEMA().node_id: cls for cls in classes}
        self._encoder = self.run_node("LoadEncoder", ENCODER_INPUTS)[0]

    def run_node(self, name: str, inputs: dict[str, Any]) -> Any:
        cls = self._classes[f"TemporalID{name}"]
        schema_inputs = cls.GET_SCHEMA().inputs
        defaults = {x.id: x.default for x in schema_inputs if getattr(x, "default", None)}
        return cls.PREPARE_CLASS_CLONE({"hidden_inputs": {}}).execute(**defaults | inputs).result

    def encode_identity(self, frame: Frame, mask: Tensor | None = None) -> Any:
        inputs = {"encoder": [self._encoder], "images": [frame.image[None]]}
        return self.run_node("Encode", inputs | {"mask": None if mask is None else [mask]})[0]

    def get_anchors(self, identity: Any, frames: Sequence[Frame] = ()) -> tuple[Tensor, Tensor]:
        """Return the images and masks of a new bank after writing `frames`, the reference first."""
        bank = self.run_node("MemoryBank", {"identity": identity})[0]
        if frames:
            images = torch.stack([frame.pixels for frame in frames]) / 255
            bank = self.run_node("WriteMemory", {"bank": bank, "images": images})[0]
        images, masks = self.run_node("BankImages", {"bank": bank})
        return images, masks

    def create_report(self, identity: Any, frames: Sequence[Frame]) -> Any:
        """Return the parsed JSON. At 1 fps, every frame is sampled."""
        images = torch.stack([frame.image for frame in frames])
        inputs = {"identity": identity, "images": images, "fps": 1.0}
        return json.loads(self.run_node("Report", inputs)[1])


class WriteCase(NamedTuple):
    label: str
    reference: Frame
    frames: list[Frame]
    mask: Tensor | None = None


def generate_write_cases(footage: Footage) -> Iterator[WriteCase]:
    """In joined clips the subject comes first, so that a track could continue onto an impostor."""
    man, man_mask = footage.read_man()
    yield WriteCase("one_by_one", man, footage.read_one_by_one(range(0, 1394, 3)))
    frames = footage.read_one_by_one(range(225, 880, 5))
    yield WriteCase("one_by_one, the three in black", footage.read_one_by_one([795])[0], frames)
    frames = footage.sample_clip("empty_room.mp4", EMPTY, 3)
    yield WriteCase("empty_room", man, frames)
    yield WriteCase("empty_room, given mask", man, frames, man_mask)

    people = {person: footage.sample_person(person, 3 * WRITE_STRIDE) for person in PEOPLE}
    for person, own in people.items():
        others = [frame for other in PEOPLE if other != person for frame in people[other]]
        yield WriteCase("all nine people clips", own[0], own + others)

    juggler = footage.sample_clip("juggler.mp4", "juggler", 5)
    woman = footage.sample_clip("woman_and_dog.mp4", "woman", 5)
    yield WriteCase("juggler, woman_and_dog", juggler[0], juggler + woman)
    yield WriteCase("woman_and_dog, juggler", woman[0], woman + juggler)
    yield WriteCase("juggler", people["b"][0], juggler)
    dog, dog6 = (footage.read_animal(name, PHOTOGRAPH_SIZE) for name in ("dog", "dog6"))
    yield WriteCase("woman_and_dog", dog6[0], woman)
    yield WriteCase("both corgis", dog[0], dog + dog6)
    yield WriteCase("both corgis", dog6[0], dog6 + dog)

    # The man is replaced by the man in a cap, with no empty frame between them.
    yield WriteCase("hard cut", man, footage.read_one_by_one([300, 301, 302, 795, 796, 797]))
    yield WriteCase("still images", man, footage.read_one_by_one([240, 300, 435, 765, 795, 855]))
    first, last = footage.read_one_by_one([300, 795])
    blends = [(255 * first.image.lerp(last.image, x)).round().byte() for x in (1 / 3, 2 / 3)]
    frames = [first, *(last._replace(pixels=pixels) for pixels in blends), last, last]
    yield WriteCase("dissolve", man, frames)


def measure_writes(pack: Pack, footage: Footage, output_directory: Path) -> Iterator[Row]:
    """An anchor is classified by its source frame. The contact sheets show what its mask covers."""
    for index, (label, reference, frames, mask) in enumerate(generate_write_cases(footage)):
        stride = min(-(-len(frames) // 16), WRITE_STRIDE)
        # Versions that sample from the first frame and from the last then get the same frames.
        frames = frames[: len(frames) - (len(frames) - 1) % stride]
        samples = frames[::stride]
        images, masks = pack.get_anchors(pack.encode_identity(reference, mask), frames)
        sources = [find_source(*x, samples) for x in zip(images[1:], masks[1:], strict=True)]
        tiles = list(map(render_tile, [reference, *sources], masks))
        save_image(tiles, output_directory / f"writes_{index:02}.png", nrow=6)

        sampled, written = (count_kinds(x, reference.subject) for x in (samples, sources))
        cells = {kind: f"{written[kind]} of {sampled[kind]}" for kind in sampled}
        yield label, {"Reference": reference.name} | cells


def find_source(image: Tensor, mask: Tensor, frames: Sequence[Frame]) -> Frame:
    """Return the frame whose pixels under `mask` are nearest to those of the anchor `image`."""

    def compute_error(frame: Frame) -> float:
        return float((letterbox_image(frame.image, *mask.shape) - image)[mask > 0.5].abs().mean())

    return min(frames, key=compute_error)


def count_kinds(frames: Sequence[Frame], subject: str) -> dict[str, int]:
    counts = Counter(frame.subject for frame in frames)
    impostor_count = len(frames) - counts[subject] - counts[EMPTY]
    return {"True views": counts[subject], "Impostors": impostor_count, "Empty": counts[EMPTY]}


def render_tile(frame: Frame, mask: Tensor) -> Tensor:
    """Return [rgb, y, x], tinted magenta outside `mask`."""
    image = letterbox_image(letterbox_image(frame.image, *mask.shape), *TILE_SIZE)
    background = 0.35 * image + torch.tensor([0.4, 0.0, 0.4])
    weight = letterbox_image(mask, *TILE_SIZE)[..., None]
    return torch.lerp(background, image, weight).permute(2, 0, 1)


def measure_masks(pack: Pack, footage: Footage, output_directory: Path) -> Iterator[Row]:
    """Only one image has a given mask. Judge the others from the contact sheet."""
    man, given_mask = footage.read_man()
    frames = [man, *(footage.sample_person(person, 1)[0] for person in PEOPLE)]
    frames += footage.read_one_by_one([120, 600, 795, 1050, 1305])
    frames += footage.sample_clip("juggler.mp4", "juggler", 2)
    frames += footage.sample_clip("woman_and_dog.mp4", "woman", 2)
    frames += [frame for animal in ANIMALS for frame in footage.read_animal(animal)]
    masks = [pack.get_anchors(pack.encode_identity(frame))[1][0] for frame in frames]
    save_image(list(map(render_tile, frames, masks)), output_directory / "masks.png", nrow=7)

    mask, expected = (x[GIVEN_MASK_TOP:] > 0.5 for x in (masks[0], given_mask))
    overlap = (mask & expected).sum()
    precision, recall = overlap / mask.sum(), overlap / expected.sum()
    yield man.name, {"Precision": f"{precision:.2f}", "Recall": f"{recall:.2f}"}


def measure_separation(pack: Pack, footage: Footage, _: Path) -> Iterator[Row]:
    """Each subject's first image is its reference. Every other image is reported on separately."""
    people = {person: footage.sample_person(person, 2) for person in PEOPLE}
    # The first frame of the first clip, and the middle frame of every clip.
    people = {person: [frames[0], *frames[1::2]] for person, frames in people.items()}
    animals = {animal: footage.read_animal(animal, PHOTOGRAPH_SIZE) for animal in ANIMALS}
    for group in (people, animals):
        probes = [frame for frames in group.values() for frame in frames[1:]]
        for subject, frames in group.items():
            identity = pack.encode_identity(frames[0])
            own, impostors, present_count = list[float](), list[float](), 0
            for frame in probes:
                report = pack.create_report(identity, [frame])
                # A frame in which no subject is found has no likeness, and ranks last.
                (own if frame.subject == subject else impostors).append(report["likeness"] or 0)
                present_count += frame.subject != subject and report["verdict"] == "present"
            cells = {
                "Above every impostor": f"{sum(x > max(impostors) for x in own)} of {len(own)}",
                "Same subject": f"{min(own):.2f} to {max(own):.2f}",
                "Best impostor": f"{max(impostors):.2f}",
                "Impostors reported present": f"{present_count} of {len(impostors)}",
            }
            yield subject, cells


MEASUREMENTS = {"writes": measure_writes, "masks": measure_masks, "separation": measure_separation}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage_directory", type=Path)
    parser.add_argument("output_directory", type=Path, help="for contact sheets of the masks")
    parser.add_argument("--pack", type=Path, default=Path(__file__).parent.parent)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    args = parser.parse_args()
    if not (args.footage_directory / "one_by_one.mp4").is_file():
        parser.error(f"{args.footage_directory} has no one_by_one.mp4. See docs/benchmarks.md.")
    args.output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        start_comfyui(Path(directory))
        pack, footage = Pack(args.pack), Footage(args.footage_directory)
        for name in args.only:
            print_table(name.capitalize(), MEASUREMENTS[name](pack, footage, args.output_directory))


if __name__ == "__main__":
    main()
