"""A face recognizer's ONNX graph as a trainable PyTorch module.

The face loss needs gradients through a recognizer, and the detail stream is initialized from one.
An adapter's file stores the layers, so inference needs no ONNX package.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The name of the graph's input. Adapter files store it.
INPUT_NAME = "pictures"
# These only compute a Reshape's target, which OnnxModule does not need.
SHAPE_OPERATIONS = {"Shape", "Gather", "Unsqueeze", "Concat", "Cast"}


def _apply_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    top, left, bottom, right = attributes.get("pads", [0] * 4)
    if (top, left) != (bottom, right):
        x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
    strides, dilations, groups = (attributes.get(x, 1) for x in ("strides", "dilations", "group"))
    return F.conv2d(x, weight, bias, strides, (top, left), dilations, groups)


def _apply_gemm(x: Tensor, weight: Tensor, bias: Tensor | float = 0.0, **attributes: Any) -> Tensor:
    product = x @ (weight.T if attributes.get("transB") else weight)
    return attributes.get("alpha", 1.0) * product + attributes.get("beta", 1.0) * bias


def _apply_max_pool(x: Tensor, kernel_shape: list[int], **attributes: Any) -> Tensor:
    strides, padding = attributes.get("strides", 1), attributes.get("pads", [0, 0])[:2]
    return F.max_pool2d(
        x, kernel_shape, strides, padding, ceil_mode=bool(attributes.get("ceil_mode"))
    )


def _apply_batch_norm(x: Tensor, *weights: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    """Use the stored statistics in training too, so that no sample depends on its batch."""
    scale, bias, mean, variance = weights
    return F.batch_norm(x, mean.detach(), variance.detach(), scale, bias, eps=epsilon)


# By ONNX operator name. A recognizer reshapes only to flatten, often with a fixed batch size of 1.
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "BatchNormalization": _apply_batch_norm,
    "Conv": _apply_conv,
    "Div": torch.div,
    "Dropout": lambda x, *_, **__: x,
    "Flatten": lambda x, **_: x.flatten(1),
    "Gemm": _apply_gemm,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "Identity": lambda x: x,
    "MatMul": torch.matmul,
    "MaxPool": _apply_max_pool,
    "Mul": torch.mul,
    "PRelu": lambda x, slope: F.prelu(x, slope.flatten().to(x.dtype)),
    "Relu": torch.relu,
    "Reshape": lambda x, *_, **__: x.flatten(1),
    "Sigmoid": torch.sigmoid,
    "Sub": torch.sub,
}


class Layer(NamedTuple):
    """Each of `inputs` names the graph's input, a weight, or an earlier layer's `output`."""

    operation: str
    inputs: Sequence[str]
    output: str
    attributes: Mapping[str, Any]


class OnnxModule(nn.Module):
    """Takes images [n, rgb, input_size, input_size] in 0..1, and scales them to `input_range`."""

    def __init__(
        self,
        layers: Sequence[Layer],
        weights: Mapping[str, Tensor],
        input_size: int,
        input_range: Sequence[float] = (-1.0, 1.0),
    ) -> None:
        super().__init__()
        self.layers, self.input_size, self.input_range = list(layers), input_size, input_range
        self._last_use = {name: i for i, layer in enumerate(layers) for name in layer.inputs}
        self.weights = nn.ParameterDict(
            {name: x.clone() for name, x in weights.items() if name in self._last_use}
        )
        for layer in layers:
            if layer.operation == "BatchNormalization":
                for statistic in layer.inputs[3:]:
                    self.weights[statistic].requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        low, high = self.input_range
        values = {INPUT_NAME: low + (high - low) * images, **self.weights}
        for i, (operation, inputs, output, attributes) in enumerate(self.layers):
            values[output] = OPERATIONS[operation](*(values[x] for x in inputs), **attributes)
            for name in {x for x in inputs if self._last_use[x] == i}:
                del values[name]
        return values[self.layers[-1].output]

    def compute_checksum(self) -> str:
        weights = torch.cat([x.detach().cpu().flatten() for x in self.weights.values()])
        return f"{zlib.crc32(weights.numpy().tobytes()):08x}"

    def resize_crops(self, crops: Tensor) -> Tensor:
        """Convert square `crops` [n, y, x, rgb] to this module's input."""
        images = crops.permute(0, 3, 1, 2).float()
        return F.interpolate(images, self.input_size, mode="bilinear", antialias=True)

    @torch.no_grad()
    def compute_output_shape(self) -> torch.Size:
        return self(torch.zeros(1, 3, self.input_size, self.input_size)).shape[1:]

    def extract_backbone(self) -> "OnnxModule":
        """Return a copy that ends at the last spatial feature map, [n, channel, y, x]."""
        weights = dict(self.weights)
        for end in range(len(self.layers), 0, -1):
            backbone = OnnxModule(self.layers[:end], weights, self.input_size, self.input_range)
            if backbone.compute_output_shape()[1:].numel() > 1:
                return backbone
        raise ValueError("The recognizer has no spatial feature map. Use a convolutional one.")


def build_backbone() -> OnnxModule:
    """Return an untrained network like ArcFace's IResNet. Each stage halves the resolution."""
    layers: list[Layer] = []
    weights: dict[str, Tensor] = {}

    def add_layer(operation: str, inputs: list[str], *parameters: Tensor, **attributes: Any) -> str:
        output = f"value{len(layers)}"
        named = {f"weight{len(weights) + i}": weight for i, weight in enumerate(parameters)}
        weights.update(named)
        layers.append(Layer(operation, [*inputs, *named], output, attributes))
        return output

    def add_conv(x: str, in_channels: int, channels: int, stride: int = 1) -> str:
        weight = torch.randn(channels, in_channels, 3, 3) / (9 * in_channels) ** 0.5
        bias = torch.zeros(channels)
        return add_layer("Conv", [x], weight, bias, strides=[stride] * 2, pads=[1] * 4)

    x = INPUT_NAME
    for in_channels, channels in pairwise((3, 32, 64, 128, 256)):
        x = add_conv(x, in_channels, channels, stride=2)
        hidden = add_conv(x, channels, channels)
        hidden = add_layer("PRelu", [hidden], torch.full((channels, 1, 1), 0.25))
        x = add_layer("Add", [x, add_conv(hidden, channels, channels)])
    return OnnxModule(layers, weights, input_size=112)


def load_recognizer(path: Path) -> OnnxModule:
    """Load an insightface recognizer, which maps aligned faces to embeddings [n, channel]."""
    # Only training needs these, and the nodes do not require them.
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(path, format="protobuf").graph
    except DecodeError as error:
        raise ValueError(f"{path} is damaged, or is not an ONNX file. Copy it again.") from error
    constants = {constant.name: constant for constant in graph.initializer}
    inputs = [x for x in graph.input if x.name not in constants]
    shape = [axis.dim_value for x in inputs for axis in x.type.tensor_type.shape.dim]
    if len(shape) != 4 or len(graph.output) != 1 or not shape[2] == shape[3] > 0:
        raise ValueError(
            f"{path} is not a recognizer, which maps a square image to one embedding. "
            "Use the face model's recognition file, such as w600k_r50.onnx or glintr100.onnx."
        )

    # ONNX names may contain dots, and PyTorch's parameter names may not.
    names = {inputs[0].name: INPUT_NAME}

    def map_name(name: str) -> str:
        return names.setdefault(name, f"value{len(names)}")

    layers = []
    for node in graph.node:
        attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        if node.op_type == "Constant":
            constants[node.output[0]] = attributes["value"]
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type not in SHAPE_OPERATIONS:
            padding = attributes.pop("auto_pad", b"NOTSET")
            if node.op_type not in OPERATIONS or padding not in (b"NOTSET", b"VALID"):
                raise ValueError(
                    f"{path} has an unsupported {node.op_type} layer. "
                    "Use an IResNet or MobileFaceNet recognizer, as insightface's packs have."
                )
            operands = node.input[:1] if node.op_type in ("Reshape", "Dropout") else node.input
            input_names = [map_name(name) for name in operands if name]
            layers.append(Layer(node.op_type, input_names, map_name(node.output[0]), attributes))

    weights = {
        map_name(name): torch.tensor(onnx.numpy_helper.to_array(constant)).float()
        for name, constant in constants.items()
    }
    # Models converted from MXNet normalize the pixels in their first layers.
    normalizes_input = {"Sub", "Mul"} <= {layer.operation for layer in layers[:8]}
    return OnnxModule(layers, weights, shape[2], (0.0, 255.0) if normalizes_input else (-1.0, 1.0))
