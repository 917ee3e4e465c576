"""Nodes that create, update, edit, show, save and load a memory bank."""

import logging
import re

from comfy_api.latest import io, ui
from torch import Tensor

from ..core.identity.encoder import Identity, IdentityEncoder
from ..core.identity.preview import stack_detections
from ..core.identity.references import pair_with_masks
from ..core.memory.bank import DEFAULT_BUDGET, DEFAULT_THRESHOLD, MAX_BUDGET, MemoryBank, Subject
from ..core.memory.bank_file import load_bank, save_bank
from ..core.memory.write import drop_anchors, format_decisions, merge_banks, write_footage
from . import sockets
from .backend.bank_files import create_bank_path, list_bank_files
from .backend.display import build_decisions_ui, render_anchors, send_status_text
from .backend.encoders import resolve_option
from .backend.masks import apply_transparency, is_transparency_mask, split_masks


def _parse_anchor_ranges(text: str) -> list[range]:
    """Parse anchor numbers, which count from 1, and inclusive ranges: "2, 5-7"."""
    normalized = re.sub(r"\s*(?:[-\u2013\u2014]|\.{2,}|\bto\b)\s*", "-", text.lower())
    ranges = []
    for item in re.findall(r"[^\s,;]+", re.sub(r"\band\b", ",", normalized)):
        match = re.fullmatch(r"#?(\d+)(?:-#?(\d+))?", item)
        if match is None:
            raise ValueError(f"drop has {item!r}, which is not a number or a range such as 5-7.")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"drop has {item!r}, a descending range. Use {last}-{first}.")
        if first == 0:
            raise ValueError(f"drop has {item!r}, but anchors are numbered from 1.")
        ranges.append(range(first, last + 1))
    return ranges


def _build_anchors_ui(bank: MemoryBank, node: type[io.ComfyNode]) -> dict[str, object]:
    previews, captions = render_anchors(bank)
    return {**ui.PreviewImage(previews, cls=node).as_dict(), "text": captions}


class NewBank(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDMemoryBank",
            display_name="Memory Bank",
            category=sockets.CATEGORY,
            description="Creates a memory bank from a character's reference images. Samplers read "
            "it, and add new views to it.",
            inputs=[
                sockets.Identity.Input("identity", tooltip="From Encode Identity."),
                io.Float.Input(
                    "threshold",
                    default=DEFAULT_THRESHOLD,
                    min=0.0,
                    max=2.0,
                    step=0.01,
                    tooltip="A generated frame is added only if its distance from the bank is "
                    "above this. At 2 the bank is frozen: nothing is added.",
                ),
                io.Int.Input(
                    "budget",
                    default=DEFAULT_BUDGET,
                    min=1,
                    max=MAX_BUDGET,
                    tooltip="The maximum number of anchors (stored images). Above it, the most "
                    "redundant written anchor is evicted. References are never evicted.",
                ),
            ],
            outputs=[sockets.Bank.Output(display_name="bank")],
        )

    @classmethod
    def execute(cls, identity: Identity, threshold: float, budget: int) -> io.NodeOutput:
        return io.NodeOutput(Subject.from_identity(identity, threshold, budget))


class WriteMemory(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDWriteMemory",
            display_name="Write Memory",
            category=sockets.CATEGORY,
            description="Adds a clip's sharp, new views of a character to its bank, and lists why "
            "other frames were refused.",
            inputs=[
                sockets.Bank.Input("bank", tooltip="The bank to write to. It is not modified."),
                io.Image.Input("images", tooltip="A clip's frames, in order."),
                io.Mask.Input(
                    "masks",
                    optional=True,
                    tooltip="White on the character. Whatever they mark is used without an "
                    "identity check. Without masks, the character is identified and tracked.",
                ),
            ],
            hidden=[io.Hidden.dynprompt, io.Hidden.unique_id],
            outputs=[sockets.Bank.Output(display_name="bank")],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, bank: Subject, images: Tensor, masks: Tensor | None = None) -> io.NodeOutput:
        image_list = list(images)
        mask_list = [] if masks is None else split_masks([masks])
        if is_transparency_mask(cls.hidden, "masks"):
            image_list, mask_list = apply_transparency(image_list, mask_list), []
        update = write_footage(bank, pair_with_masks(image_list, mask_list))
        text = format_decisions(update.decisions)
        logging.info("Temporal-ID, Write Memory:\n%s", text)
        send_status_text(text)
        ui_output = build_decisions_ui(update.decisions)
        return io.NodeOutput(bank._replace(bank=update.bank), ui=ui_output)


class EditBank(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDEditBank",
            display_name="Edit Bank",
            category=sockets.CATEGORY,
            description="Removes anchors (stored images) from a bank, and merges another bank "
            "into it.",
            inputs=[
                sockets.Bank.Input("bank", tooltip="The bank to edit. It is not modified."),
                io.String.Input(
                    "drop",
                    default="",
                    placeholder="2, 5-7",
                    tooltip="The anchors of bank to drop, numbered from 1 as in Bank Images: "
                    "2, 5-7. At least one reference must remain.",
                ),
                sockets.Bank.Input(
                    "other_bank",
                    optional=True,
                    tooltip="A bank of the same character and encoder, merged after the drop. "
                    "The result has the threshold and budget of bank.",
                ),
            ],
            outputs=[sockets.Bank.Output(display_name="bank")],
            has_intermediate_output=True,
        )

    @classmethod
    def validate_inputs(cls, drop: str | None = None) -> bool | str:
        """Parse `drop` when the job is queued. It is None then if it is linked."""
        try:
            _parse_anchor_ranges(drop or "")
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def execute(cls, bank: Subject, drop: str, other_bank: Subject | None = None) -> io.NodeOutput:
        anchor_count, indices = len(bank.bank.anchors), set[int]()
        for numbers in _parse_anchor_ranges(drop):
            if numbers[-1] > anchor_count:
                raise ValueError(
                    f"drop has anchor {numbers[-1]}, but the last anchor of bank is {anchor_count}."
                )
            indices.update(number - 1 for number in numbers)
        edited = drop_anchors(bank.bank, indices)
        if other_bank is not None:
            edited = merge_banks(edited, other_bank.bank)
        return io.NodeOutput(bank._replace(bank=edited), ui=_build_anchors_ui(edited, cls))


class BankImages(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDBankImages",
            display_name="Bank Images",
            category=sockets.CATEGORY,
            description="Shows a bank's anchors (stored images) with their numbers, references "
            "first.",
            inputs=[sockets.Bank.Input("bank", tooltip="From any node that outputs a bank.")],
            outputs=[io.Image.Output(display_name="images"), io.Mask.Output(display_name="masks")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, bank: Subject) -> io.NodeOutput:
        images, masks = stack_detections(bank.bank.detections)
        return io.NodeOutput(images, masks, ui=_build_anchors_ui(bank.bank, cls))


class SaveBank(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDSaveBank",
            display_name="Save Bank",
            category=sockets.CATEGORY,
            description="Saves a character as one file, to share or to use with another model.",
            inputs=[
                sockets.Bank.Input("bank", tooltip="From any node that outputs a bank."),
                io.String.Input(
                    "filename_prefix",
                    default="character",
                    tooltip="The start of the file's name in output/banks. A number is appended. "
                    "The file contains images of the character.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, bank: Subject, filename_prefix: str) -> io.NodeOutput:
        path, listing = create_bank_path(filename_prefix)
        save_bank(bank.bank, path)
        text = f"Saved output/{listing['subfolder']}/{listing['filename']}"
        return io.NodeOutput(ui={"banks": [listing], "text": [text]})


class LoadBank(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDLoadBank",
            display_name="Load Bank",
            category=sockets.CATEGORY,
            description="Loads a character that Save Bank saved.",
            inputs=[
                sockets.Encoder.Input(
                    "encoder",
                    tooltip="From Load Identity Encoder. It need not be the one that saved "
                    "the bank.",
                ),
                io.Combo.Input(
                    "bank_name",
                    options=list(list_bank_files()),
                    tooltip="A file in models/temporal_id/banks, output/banks or input/banks, "
                    "where uploads go.",
                ),
            ],
            outputs=[
                sockets.Bank.Output(display_name="bank"),
                sockets.Identity.Output(display_name="identity"),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, bank_name: str | None = None, **_: object) -> object:
        path = list_bank_files().get(bank_name or "")
        return path and (path.stat().st_mtime_ns, path.stat().st_size)

    @classmethod
    def execute(cls, encoder: IdentityEncoder, bank_name: str) -> io.NodeOutput:
        bank = load_bank(resolve_option("bank_name", bank_name, list_bank_files()), encoder)
        subject = Subject(bank, encoder)
        return io.NodeOutput(subject, subject.identity, ui=_build_anchors_ui(bank, cls))
