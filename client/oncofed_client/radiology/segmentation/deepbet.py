"""deepbet's whole-head brain extraction network (Fisch et al. 2024), run by ONNX Runtime.

The package ships it as a TorchScript archive, a format that torch has deprecated. The archive is a
zip file with one raw float32 tensor per member, so this module reads the tensors and rebuilds the
graph, a 3D LinkNet. Nothing is unpickled, and a worker imports neither deepbet nor torch.

deepbet's second network refines the surface at 256 voxels a side. It is not used: it costs ten
times as much, and at a lower resolution it leaks through the skull and drops tumors.
"""

import io
import os
import zipfile
from functools import cache
from importlib import metadata
from itertools import count
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from oncofed_common.arrays import Floats
from oncofed_common.errors import InputError
from oncofed_common.hashing import content_hash

_ARCHIVE = "data/models/bbox_model.pt"
_ARCHIVE_HASH = "39a7b2b5f799faa1391ea97bfcdc0b9299f20d84f2316a4ff8918dc4685e40aa"
_INSTALL_ADVICE = "Run: pip install --force-reinstall --no-deps deepbet==1.0.2"
_STAGE_WIDTHS = (16, 32, 64, 128)
_OPSET = 21
# The intensity normalization that the network was trained with.
_CLIP_QUANTILES = (0.005, 0.995)
_INPUT_MEAN = 0.449
_INPUT_STD = 0.226


def predict_brain_probability(voxels: Floats) -> Floats:
    """Return each voxel's probability of being brain.

    `voxels` is [z, y, x] in RAS order, and each of its sides is a multiple of 32.
    """
    clipped = voxels.clip(*np.quantile(voxels[::2, ::2, ::2], _CLIP_QUANTILES))
    if clipped.min() == clipped.max():
        return np.zeros_like(voxels)
    normalized = (clipped - clipped.mean()) / clipped.std() * _INPUT_STD + _INPUT_MEAN
    batch = np.ascontiguousarray(normalized.T[None, None], np.float32)
    (classes,) = load_network().run(None, {"image": batch})
    probability: Floats = classes[0, 1].T
    return probability


@cache
def load_network() -> Any:
    """Return an ONNX Runtime session that maps `image` [1, 1, x, y, z] to two class maps."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # sums in a fixed order; cases already run in parallel
    options.enable_cpu_mem_arena = False  # an idle worker would keep its peak memory
    graph = _LinkNetBuilder(_read_tensors()).build_graph()
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _read_tensors() -> list[Floats]:
    """Return the archive's flat tensors, in the order in which the network defines them."""
    try:
        path = metadata.distribution("deepbet").locate_file(_ARCHIVE)
        content = path.read_bytes()
    except metadata.PackageNotFoundError, OSError:
        raise InputError(f"deepbet's {_ARCHIVE} cannot be read. {_INSTALL_ADVICE}") from None
    if content_hash(content) != _ARCHIVE_HASH:
        raise InputError(f"{path} is not the file of deepbet 1.0.2. {_INSTALL_ADVICE}")
    archive = zipfile.ZipFile(io.BytesIO(content))
    members = [member for member in archive.namelist() if "/data/" in member]
    members.sort(key=lambda member: int(member.rpartition("/")[2]))
    return [np.frombuffer(archive.read(member), "<f4") for member in members]


class _LinkNetBuilder:
    """Each `_add` method appends nodes, consumes their tensors and returns the output's name."""

    def __init__(self, tensors: list[Floats]) -> None:
        self._tensors = iter(tensors)
        self._nodes: list[Any] = []
        self._names = map(str, count())

    def build_graph(self) -> bytes:
        stem = self._add_layer("image", 1, _STAGE_WIDTHS[0], kernel=7, stride=2)
        features = self._add_node(
            "MaxPool", stem, kernel_shape=[3] * 3, strides=[2] * 3, pads=[1] * 6
        )
        stages = list(zip((_STAGE_WIDTHS[0], *_STAGE_WIDTHS), _STAGE_WIDTHS, strict=False))
        skips = []
        for in_width, out_width in stages:
            skips.append(features)
            features = self._add_residual_block(features, in_width, out_width)
            features = self._add_residual_block(features, out_width, out_width)
        for out_width, in_width in reversed(stages):
            inner_width = in_width // 4
            stride = in_width // out_width
            features = self._add_layer(features, in_width, inner_width, kernel=1)
            features = self._add_layer(
                features, inner_width, inner_width, stride=stride, transposed=True
            )
            features = self._add_layer(features, inner_width, out_width, kernel=1)
            features = self._add_node("Add", features, skips.pop())
        features = self._add_layer(features, 16, 8, stride=2, transposed=True, has_bias=True)
        features = self._add_layer(features, 8, 8, has_bias=True)
        logits = self._add_convolution(
            features, 8, 2, kernel=2, stride=2, transposed=True, has_bias=True
        )
        classes = self._add_node("Softmax", logits, axis=1)
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 1, "x", "y", "z"))
        output = helper.make_tensor_value_info(classes, TensorProto.FLOAT, (1, 2, "x", "y", "z"))
        graph = helper.make_graph(self._nodes, "deepbet", [image], [output])
        model = helper.make_model_gen_version(
            graph, opset_imports=[helper.make_opsetid("", _OPSET)]
        )
        serialized: bytes = model.SerializeToString()
        return serialized

    def _add_residual_block(self, source: str, in_width: int, out_width: int) -> str:
        stride = out_width // in_width
        features = self._add_layer(source, in_width, out_width, stride=stride)
        features = self._add_norm(self._add_convolution(features, out_width, out_width), out_width)
        if stride > 1:
            shortcut = self._add_convolution(source, in_width, out_width, kernel=1, stride=stride)
            source = self._add_norm(shortcut, out_width)
        return self._add_node("Relu", self._add_node("Add", features, source))

    def _add_layer(self, source: str, in_width: int, out_width: int, **options: Any) -> str:
        features = self._add_convolution(source, in_width, out_width, **options)
        return self._add_node("Relu", self._add_norm(features, out_width))

    def _add_convolution(
        self,
        source: str,
        in_width: int,
        out_width: int,
        *,
        kernel: int = 3,
        stride: int = 1,
        transposed: bool = False,
        has_bias: bool = False,
    ) -> str:
        widths = (in_width, out_width) if transposed else (out_width, in_width)
        inputs = [source, self._add_constant(next(self._tensors).reshape(*widths, *[kernel] * 3))]
        if has_bias:
            inputs.append(self._add_constant(next(self._tensors)))
        padding = (kernel - 1) // 2
        attributes = {"strides": [stride] * 3, "pads": [padding] * 6}
        if not transposed:
            return self._add_node("Conv", *inputs, **attributes)
        output_padding = [stride + 2 * padding - kernel] * 3  # multiplies each side by `stride`
        return self._add_node("ConvTranspose", *inputs, output_padding=output_padding, **attributes)

    def _add_norm(self, source: str, width: int) -> str:
        scale = self._add_constant(np.ones(width, np.float32))
        offset = self._add_constant(np.zeros(width, np.float32))
        return self._add_node("InstanceNormalization", source, scale, offset)

    def _add_constant(self, values: Floats) -> str:
        return self._add_node("Constant", value=numpy_helper.from_array(values))

    def _add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = next(self._names)
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output
