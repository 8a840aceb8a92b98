"""Classify operators and count their FLOPs and bytes, by the same rules for every runtime.

As in PyTorch's FLOP counter, a multiply-add counts as 2 and a bias is not counted. That counter
knows no other operator and needs PyTorch, and onnx-tool reads only ONNX graphs and counts x86
instructions (32 for an exponential), so neither can cost the nodes that a runtime really ran.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import prod

from harness.results.profiles.records import Family
from harness.results.recording import Node, Operand

# Names are in lower case, without a namespace or underscores.
_KINDS: dict[Family, dict[str, str]] = {
    "convolution": {
        "conv": """conv conv1d conv2d conv3d convolution groupconvolution fusedconv nhwcconv
            nhwcfusedconv dmlfusedconv convinteger convolutionpointwise""",
        "quantised conv": "qlinearconv",
        "transposed conv": """convtranspose convtranspose1d convtranspose2d convtranspose3d
            deconvolution convolutionbackpropdata groupconvolutionbackpropdata""",
    },
    "matrix product": {
        "matmul": "matmul fusedmatmul dmlfusedmatmul mm bmm matmulinteger matmulintegertofloat",
        "quantised matmul": "qlinearmatmul",
        "linear": """linear gemm fusedgemm qgemm fullyconnected matmulnbits lineardynamic
            dmlfusedgemm dynamicquantizematmul mkllinear linearpointwise""",
        "biased linear": "addmm baddbmm addmmactivation",
        "attention": """attention multiheadattention scaleddotproductattention
            scaleddotproductflashattentionforcpu""",
        "product": "einsum qattention groupqueryattention llmmlp qkvprojection",
    },
    "normalisation": {
        "batch norm": "batchnorm batchnormalization nativebatchnorm nativebatchnormlegitnotraining",
        "layer norm": """layernorm layernormalization nativelayernorm skiplayernormalization mvn
            groupnorm groupnormalization instancenorm instancenormalization""",
        "rms norm": """rms rmsnorm rmsnormalization simplifiedlayernormalization
            skipsimplifiedlayernormalization""",
        "norm": "lrn lpnormalization normalizel2 embedlayernormalization",
    },
    "activation": {
        "activation": """relu relu6 leakyrelu prelu elu selu celu gelu fastgelu biasgelu quickgelu
            silu swish swishcpu hardswish hswish sigmoid hardsigmoid hsigmoid tanh hardtanh mish
            softplus softsign clip clamp clampmin erf qlinearsigmoid qlinearleakyrelu""",
        "softmax": "softmax logsoftmax maskedsoftmax safesoftmax biassoftmax qlinearsoftmax",
    },
    "elementwise": {
        "elementwise": """add sub subtract rsub mul multiply div divide pow power powerstatic sqrt
            rsqrt exp log neg negative abs reciprocal sin cos floor ceil round sign mod min max
            minimum maximum where maskedfill equal eq ne less lt le lessorequal greater gt ge
            greaterorequal and or not xor logicaland logicalor logicalnot isnan eltwise
            qlinearadd qlinearmul quantizelinear dequantizelinear dynamicquantizelinear
            fakequantize dmlfusedadd""",
    },
    "pooling": {
        "pool": """maxpool maxpool1d maxpool2d maxpool3d maxpool2dwithindices averagepool avgpool
            avgpool1d avgpool2d avgpool3d pooling nhwcmaxpool qlinearaveragepool lppool""",
        # Runtimes turn global pooling into a reduction, and back.
        "reduce": """globalaveragepool globalmaxpool qlinearglobalaveragepool adaptiveavgpool1d
            adaptiveavgpool2d adaptiveavgpool3d adaptivemaxpool2d adaptivepooling reduce
            reducemean reducesum reducemax reducemin mean sum amax amin""",
    },
    "layout change": {
        "copy": """transpose permute t reorder reorderinput reorderoutput contiguous clone copy
            concat concatenation cat stack split variadicsplit splitwithsizes chunk unbind pad
            constantpadnd tile repeat expand expandas broadcast cast convert to tocopy roll
            depthtospace spacetodepth pixelshuffle channelshuffle shufflechannels memcpytohost
            memcpyfromhost""",
        "reshape": """reshape view viewas unsafeview flatten unflatten squeeze unsqueeze identity
            asstrided alias detach""",
        "slice": "slice stridedslice narrow",
    },
    "other": {"lookup": "gather gathernd gatherelements embedding indexselect index"},
}
_KIND = {
    name: kind
    for kinds in _KINDS.values()
    for kind, names in kinds.items()
    for name in names.split()
}
_FAMILY = {kind: family for family, kinds in _KINDS.items() for kind in kinds}
# One word, two meanings: PyTorch's select is a view and its max a reduction; ONNX's Sum adds.
_EXACT = {
    "aten::select": "slice", "Select": "elementwise", "Sum": "elementwise", "Mean": "elementwise",
    "aten::max": "reduce", "aten::min": "reduce",
}  # fmt: skip
_WEIGHTS = {"conv": 1, "quantised conv": 3}


def kind_of(type_name: str) -> str | None:
    bare = type_name.rpartition("::")[2].replace("_", "").lower()
    return _EXACT.get(type_name) or _KIND.get(bare)


def family_of(node: Node) -> Family:
    """Return a node's family. A fused node of unknown type takes that of its heaviest part."""
    kind = kind_of(node.type)
    if kind in _WEIGHTS and _is_depthwise(node):
        return "depthwise convolution"
    if kind:
        return _FAMILY[kind]
    if "dropout" in node.type and node.is_view:
        return "layout change"
    parts = {_FAMILY.get(kind_of(part) or "") for part in node.fused}
    return next((family for family in _KINDS if family in parts), "other")


def weights_shape(convolution: Node) -> list[int]:
    """Return the output channels, the input channels per group, and the kernel size."""
    return convolution.input_shape(_WEIGHTS[kind_of(convolution.type) or ""])


def _is_depthwise(node: Node) -> bool:
    with suppress(LookupError):
        groups = node.attributes.get("group") or node.attributes.get("groups") or 1
        return bool(groups > 1 and weights_shape(node)[1] == 1)
    return False


@dataclass(frozen=True)
class Cost:
    flops: int | None = None
    bytes_read: int | None = None
    bytes_written: int | None = None
    param_bytes: int | None = None


def cost_of(node: Node) -> Cost:
    if node.is_view:
        return Cost(0, 0, 0, 0)
    inputs = [operand for operand in node.inputs if operand]
    if not inputs or not node.outputs:
        return Cost()
    read, written = _bytes(inputs), _bytes(node.outputs)
    match kind_of(node.type):
        case "slice" | "lookup":  # only what is taken is read
            read = _bytes([*node.outputs, *inputs[1:]])
        case "reshape" if not node.type.startswith("aten::"):  # it may or may not have copied
            read = written = None
    parameters = None
    if all(operand.constant is not None for operand in inputs):
        parameters = _bytes(operand for operand in inputs if operand.constant)
    return Cost(_flops(node), read, written, parameters)


def _bytes(operands: Iterable[Operand]) -> int | None:
    sizes = [operand.bytes for operand in operands]
    return None if None in sizes else sum(filter(None, sizes))


def _flops(node: Node) -> int | None:
    rule = _subgraph if node.type == "Subgraph" else _RULES.get(kind_of(node.type) or "")
    with suppress(LookupError, ZeroDivisionError):
        return rule(node) if rule else None
    return None


def _convolution(node: Node) -> int | None:
    if node.attributes.get("transposed"):
        return _transposed_convolution(node)
    if "conv" in map(kind_of, node.fused):  # the intermediate shape is unknown
        return None
    return 2 * prod(node.output_shape) * prod(weights_shape(node)[1:])


def _transposed_convolution(node: Node) -> int:
    image = node.input_shape(0)
    return 2 * prod(image) * prod(node.input_shape(1)) // image[1]


def _linear(node: Node, rows: int = 0) -> int:
    """Count a multiply-add for each element of input `rows` and each output column."""
    return 2 * prod(node.input_shape(rows)) * node.output_shape[-1]


def _matmul(node: Node, second: int = 1) -> int:
    left, result = node.input_shape(0), node.output_shape
    if node.attributes.get("transBatchA"):
        return _linear(node)
    if len(left) == 1 or len(node.input_shape(second)) == 1:
        return 2 * prod(result) * left[-1]
    inner = left[-1] * left[-2] // result[-2]  # whether or not the operand is transposed
    return 2 * prod(result) * inner


def _attention(node: Node) -> int | None:
    """Count the scores and their weighted sum. A mask does not reduce the count."""
    query, key, result = node.input_shape(0), node.input_shape(1), node.output_shape
    if len(key) == 2 and "num_heads" in node.attributes:  # com.microsoft's, which projects too
        return 2 * prod(query) * key[1] + 4 * query[1] * prod(result)
    if len(node.outputs) > 1 and not node.type.startswith("aten::"):
        key = node.outputs[1].shape or key  # with the keys of earlier steps
    return 2 * key[-2] * (prod(query) + prod(result)) if len(key) == len(query) else None


def _subgraph(node: Node) -> int | None:
    """Count a generated kernel, which is a chain of elementwise steps or attention."""
    kinds = [kind_of(part) for part in node.fused]
    if kinds and set(kinds) <= {"elementwise", "activation"}:
        return len(kinds) * prod(node.output_shape)
    if kinds.count("matmul") != 2 or "copy" in kinds:
        return None
    query, key, result = node.input_shape(0), node.input_shape(1), node.output_shape
    if query[:-1] != result[:-1] or query[:-2] != key[:-2] or query[-1] not in key[-2:]:
        return None
    return 2 * (key[-1] * key[-2] // query[-1]) * (prod(query) + prod(result))


def _pool(node: Node) -> int:
    window = node.attributes.get("kernel_shape") or node.attributes["kernel_size"]
    sides = 3 if "3d" in node.type else 2 if "2d" in node.type else 1
    return prod(node.output_shape) * int(window[0] ** sides if len(window) == 1 else prod(window))


def _per_element(flops: int) -> Callable[[Node], int]:
    return lambda node: flops * prod(node.output_shape)


_RULES: dict[str, Callable[[Node], int | None]] = {
    "conv": _convolution,
    "quantised conv": _convolution,
    "transposed conv": _transposed_convolution,
    "matmul": _matmul,
    "quantised matmul": lambda node: _matmul(node, second=3),
    "linear": _linear,
    "biased linear": lambda node: _linear(node, rows=1),
    "attention": _attention,
    "batch norm": _per_element(2),  # scale, shift
    "layer norm": _per_element(7),  # sum, centre, square, sum, divide, scale, shift
    "rms norm": _per_element(4),  # square, sum, divide, scale
    "softmax": _per_element(5),  # maximum, subtract, exponential, sum, divide
    "activation": _per_element(1),
    "elementwise": _per_element(1),
    "pool": _pool,
    "reduce": lambda node: prod(node.input_shape(0)),
    **dict.fromkeys(("copy", "reshape", "slice", "lookup"), lambda node: 0),
}
