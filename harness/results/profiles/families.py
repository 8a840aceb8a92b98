"""The runtimes' names for an operator, mapped to one kind, and each kind to a family."""

from contextlib import suppress

from harness.results.profiles.records import Family
from harness.results.recording import Node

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
