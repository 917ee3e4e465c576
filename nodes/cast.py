"""The node that names a bank, and chains into a cast."""

from comfy_api.latest import io
from torch import Tensor

from ..core.identity.references import is_marked
from ..core.memory.bank import Subject
from ..core.memory.cast import Cast, Character, add_character
from ..core.video.shots import normalize_name
from . import sockets
from .backend.masks import split_masks


class CharacterNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TemporalIDCharacter",
            display_name="Character",
            category=sockets.CATEGORY,
            description="Gives a memory bank a name that shots can use. Chain one for each "
            "character, and connect the last to the sampler's cast.",
            inputs=[
                sockets.Bank.Input("bank", tooltip="This character's own bank."),
                io.String.Input(
                    "name",
                    default="anna",
                    tooltip="Write @ and this name in a shot to put the character in it.",
                ),
                io.String.Input(
                    "description",
                    default="",
                    multiline=True,
                    placeholder="a woman with short red hair, in a yellow raincoat",
                    tooltip="Added to the prompt of each shot that names this character.",
                ),
                io.Mask.Input(
                    "mask",
                    optional=True,
                    tooltip="White where the character is in the video's first frame, which helps "
                    "to tell several characters apart. It must have the video's aspect ratio.",
                ),
                sockets.Cast.Input(
                    "cast", optional=True, tooltip="From the previous Character node, if any."
                ),
            ],
            outputs=[sockets.Cast.Output(display_name="cast")],
        )

    @classmethod
    def validate_inputs(cls, name: str | None = None) -> bool | str:
        """Check `name` when the job is queued. It is None there if it comes from another node."""
        try:
            if name is not None:
                normalize_name(name)
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def execute(
        cls,
        bank: Subject,
        name: str,
        description: str,
        mask: Tensor | None = None,
        cast: Cast | None = None,
    ) -> io.NodeOutput:
        # A batch of masks follows a clip, whose first frame is the video's.
        mask = None if mask is None else split_masks([mask])[0]
        # Load Image gives a blank mask for a file on which none was painted.
        mask = mask.float().cpu() if mask is not None and is_marked(mask) else None
        character = Character(normalize_name(name), bank, description.strip(), mask)
        return io.NodeOutput(add_character(cast or (), character))
