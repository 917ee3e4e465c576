"""Face detection with five landmarks, alignment and ArcFace embedding, through insightface."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..image_ops import Box, downscale_image, quantize_image, resize
from .alignment import crop_aligned_faces

# The side of the square that insightface's detectors were trained on.
INPUT_SIZE = 640
# In pixels. A face is embedded from the first height, and can reject a match from the second.
MIN_FACE_HEIGHT, MIN_CLEAR_HEIGHT = 24, 48
MIN_CLEAR_SCORE = 0.65
# In a crowd, only this many of the largest faces are embedded.
MAX_FACES = 6
# ArcFace cosines. The first is insightface's own default for two photographs of one person.
SAME_FACE_COSINE, OTHER_FACE_COSINE = 0.4, 0.2
INSTALL_HINT = (
    "With the Python that runs this program, run: python -m pip install insightface. "
    "If you use onnxruntime-gpu, see docs/identity.md first."
)


class Face(NamedTuple):
    """`corners` [2, (x, y)] and `landmarks` [5, (x, y)] are in pixels.

    `embedding` is ArcFace's unit vector, and is empty until the face has been recognized.
    """

    corners: Tensor
    landmarks: Tensor
    score: float
    embedding: Tensor = torch.empty(0)

    @property
    def box(self) -> Box:
        (left, top), (right, bottom) = self.corners.round().int().tolist()
        return Box(top, left, max(1, bottom - top), max(1, right - left))

    @property
    def center(self) -> Tensor:
        return self.corners.mean(0)

    @property
    def is_clear(self) -> bool:
        """Whether it is large, confidently detected and not in profile."""
        eye_distance = float((self.landmarks[1] - self.landmarks[0]).norm())
        height = self.box.height
        is_frontal = eye_distance > 0.2 * height
        return self.score >= MIN_CLEAR_SCORE and height >= MIN_CLEAR_HEIGHT and is_frontal

    def is_under(self, mask: Tensor) -> bool:
        return bool(self.box.crop(mask, repeat_edge=False).float().mean() > 0.4)

    def relative_to(self, box: Box, scale: float = 1.0) -> Self:
        """Return the face in the coordinates of the crop `box`, scaled by `scale`."""
        origin = torch.tensor([box.left, box.top])
        return self.transform(-origin * scale, scale)

    def transform(self, shift: Tensor | float, scale: float = 1.0) -> Self:
        return self._replace(
            corners=self.corners * scale + shift, landmarks=self.landmarks * scale + shift
        )


def is_same_face(face: Face, other: Face) -> bool:
    return bool(face.embedding @ other.embedding >= SAME_FACE_COSINE)


class FaceModel:
    """The detector and the recognizer of an insightface pack.

    They run on the CPU, since ONNX Runtime would never release its VRAM to the video model.
    """

    def __init__(self, directory: Path) -> None:
        models = _load_pack(directory)
        self._detector, self._recognizer = models["detection"], models["recognition"]
        self.recognizer_path = Path(self._recognizer.model_file)
        self.embedding_size: int = self._recognizer.output_shape[-1]
        checksum = zlib.crc32(self.recognizer_path.read_bytes())
        self.name = f"{self.recognizer_path.stem}-{checksum:08x}"

    def detect_faces(self, image: Tensor) -> list[Face]:
        """Return the faces in `image` [y, x, rgb], largest first."""
        scale = INPUT_SIZE / max(image.shape[:2])
        height, width = (max(1, round(side * scale)) for side in image.shape[:2])
        canvas = torch.zeros(INPUT_SIZE, INPUT_SIZE, 3)
        canvas[:height, :width] = resize(image, height, width)
        bgr = quantize_image(canvas).flip(-1).numpy()
        boxes, landmarks = map(torch.tensor, self._detector.detect(bgr, (INPUT_SIZE, INPUT_SIZE)))
        faces = [
            Face(box[:4].view(2, 2).float(), points.float(), float(box[4])).transform(0, 1 / scale)
            for box, points in zip(boxes, landmarks, strict=True)
        ]
        return sorted(faces, key=lambda face: -float(face.corners.diff(dim=0).prod()))

    def embed_face(self, image: Tensor, face: Face) -> Face:
        """Return `face` with its ArcFace embedding."""
        crop = crop_face(image, face, self._recognizer.input_size[0])
        pixels = (255 * crop).permute(0, 3, 1, 2).contiguous()
        embedding = torch.from_numpy(self._recognizer.forward(pixels.numpy()))[0]
        return face._replace(embedding=F.normalize(embedding.float(), dim=0))


def crop_face(image: Tensor, face: Face, size: int) -> Tensor:
    """Return the aligned crop. A large face is downscaled first, as the warp would alias it."""
    region = face.box.expand(0.5)
    downscaled = downscale_image(region.crop(image, repeat_edge=False), 3 * size)
    landmarks = face.relative_to(region, len(downscaled) / region.height).landmarks
    return crop_aligned_faces(downscaled[None], landmarks[None], size)


def _load_pack(directory: Path) -> dict[str, Any]:
    if not any(directory.glob("*.onnx")):
        raise ValueError(f"{directory} holds no .onnx files. Name an insightface pack's directory.")
    if "[" in str(directory.resolve()):
        raise ValueError(
            f"insightface cannot read {directory}, as its path holds a [. Move the pack."
        )
    try:
        import onnxruntime
        from insightface.app import FaceAnalysis
    # A broken install fails in many ways: a missing DLL, or a build for another NumPy.
    except Exception as error:
        raise ValueError(
            f"A face model needs insightface, which failed ({error}). {INSTALL_HINT}"
        ) from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would otherwise spin, and take the cores from PyTorch.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        models = FaceAnalysis(
            str(directory.resolve()),
            allowed_modules=["detection", "recognition"],
            providers=["CPUExecutionProvider"],
            sess_options=options,
        ).models
    except AssertionError:
        models = {}
    # ONNX Runtime's errors share no other base.
    except Exception as error:
        raise ValueError(
            f"The face model {directory.name} is damaged ({error}). Download it again."
        ) from error
    if len(models) < 2 or not models["detection"].use_kps:
        raise ValueError(
            f"The face model {directory.name} needs a detector with landmarks and a recognizer, "
            "such as det_10g.onnx and w600k_r50.onnx. Put the whole pack there."
        )
    return models


def find_face_packs(root: Path) -> dict[str, Path]:
    """Return each directory of .onnx files up to three levels below `root`, by name."""
    directories = {
        file.parent for depth in (1, 2, 3) for file in root.glob("*/" * depth + "*.onnx")
    }
    shallowest_last = sorted(directories, key=lambda directory: (-len(directory.parts), directory))
    return {directory.name: directory for directory in shallowest_last}


def download_auraface() -> Path:
    """Download AuraFace's detector and recognizer to the Hugging Face cache."""
    from huggingface_hub import snapshot_download

    files = ["scrfd_10g_bnkps.onnx", "glintr100.onnx"]
    return Path(snapshot_download("fal/AuraFace-v1", allow_patterns=files))
