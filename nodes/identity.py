"""Nodes that encode images as an identity."""

import logging
from typing import Any

from comfy_api.latest import io, ui
from torch import Tensor

from ..core.identity.encoder import Identity, IdentityEncoder
from ..core.identity.preview import format_diagnostics, format_subject_warning, render_detections
from . import sockets
from .backend import encoders
from .backend.display import caption_images, send_status_text
from .backend.masks import apply_transparency, is_transparency_mask, split_masks


class LoadEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDLoadEncoder",
            display_name="Load Identity Encoder",
            category=sockets.CATEGORY,
            description="Loads the models that detect, segment, track and identify a subject.",
            inputs=[
                io.Combo.Input(
                    "face_model",
                    options=list(encoders.list_face_models()),
                    tooltip="For real people: an insightface pack in models/insightface, or "
                    "AuraFace. Most packs are for non-commercial use; see this node's help. For "
                    "other subjects, choose none.",
                ),
                io.Combo.Input(
                    "semantic_model",
                    options=list(encoders.list_semantic_models()),
                    tooltip="Embeds the subject. A DINOv2: a directory in models/dinov2, or an "
                    "88 MB download.",
                ),
                io.Combo.Input(
                    "clip_model",
                    options=list(encoders.list_clip_models()),
                    optional=True,
                    advanced=True,
                    tooltip="An open_clip model, for Identity Report's CLIP-I and VCD and for an "
                    "adapter that was trained on CLIP. The memory does not need it.",
                ),
                io.ClipVision.Input(
                    "clip_vision",
                    optional=True,
                    tooltip="From Load CLIP Vision, instead of clip_model.",
                ),
                io.Combo.Input(
                    "detector_model",
                    options=list(encoders.list_detectors()),
                    optional=True,
                    tooltip="Detects people and animals. A DETR: a directory in models/detr, or "
                    "a 167 MB download.",
                ),
                io.Combo.Input(
                    "segmenter_model",
                    options=list(encoders.list_segmenters()),
                    optional=True,
                    tooltip="Segments and tracks. A SAM 2 in the transformers format: a "
                    "directory in models/sam2, or a 156 MB download.",
                ),
            ],
            outputs=[sockets.Encoder.Output(display_name="encoder")],
        )

    @classmethod
    def execute(
        cls,
        face_model: str,
        semantic_model: str,
        clip_model: str = encoders.NONE,
        clip_vision: Any | None = None,
        detector_model: str | None = None,
        segmenter_model: str | None = None,
    ) -> io.NodeOutput:
        encoder = encoders.load_encoder(
            semantic_model,
            face_model,
            clip_model,
            clip_vision,
            detector_model or next(iter(encoders.list_detectors())),
            segmenter_model or next(iter(encoders.list_segmenters())),
        )
        return io.NodeOutput(encoder)


class Encode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDEncode",
            display_name="Encode Identity",
            category=sockets.CATEGORY,
            description="Detects one character in one or more images, and previews its masks.",
            inputs=[
                sockets.Encoder.Input("encoder", tooltip="From Load Identity Encoder."),
                io.Image.Input("images", tooltip="Images of one character, of any sizes."),
                io.Mask.Input(
                    "mask",
                    optional=True,
                    tooltip="White on the character. Without it, the node selects the person with "
                    "the largest face, or else the largest person or animal, or else the most "
                    "salient object.",
                ),
            ],
            outputs=[
                sockets.Identity.Output(display_name="identity"),
                io.Image.Output(display_name="found"),
            ],
            # A list, unlike a batch, may hold images of different sizes.
            is_input_list=True,
            # The editor can run an output node alone, and shows its preview when it is cached.
            is_output_node=True,
            hidden=[io.Hidden.dynprompt, io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls, encoder: list[IdentityEncoder], images: list[Tensor], mask: list[Tensor] | None = None
    ) -> io.NodeOutput:
        image_list = [image for batch in images for image in batch]
        masks = split_masks(mask or ())
        if is_transparency_mask(cls.hidden, "mask"):
            image_list, masks = apply_transparency(image_list, masks), []
        identity = Identity.from_images(encoder[0], image_list, masks)
        rendered, captions = render_detections(identity.references), format_diagnostics(identity)
        for number, caption in zip(identity.image_numbers, captions, strict=True):
            logging.info("Temporal-ID, image %d: %s", number, caption)
        preview = ui.PreviewImage(caption_images(rendered, captions), cls=cls)
        ui_output = preview.as_dict() | {"text": captions}
        if warning := format_subject_warning(identity):
            logging.warning("Temporal-ID, Encode Identity: %s", warning)
            send_status_text(warning)
            ui_output["warnings"] = [warning]
        return io.NodeOutput(identity, rendered, ui=ui_output)
