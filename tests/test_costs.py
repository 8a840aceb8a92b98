"""Costs and families, against values worked out by hand."""

import pytest

from harness.results.profiles.costs import Cost, cost_of, family_of
from harness.results.profiles.operators import operator_figures
from harness.results.profiles.summary import outcome
from harness.results.recording import Node, Operand, Recording


def node(kind, inputs, output, weights=(), **fields):
    operands = [Operand(shape=shape, bits=32) for shape in inputs]
    operands += [Operand(shape=shape, bits=32, constant=True) for shape in weights]
    return Node(type=kind, inputs=operands, outputs=[Operand(shape=output, bits=32)], **fields)


def test_a_convolution_counts_products_and_every_byte():
    conv = node("Conv", [[1, 3, 8, 8]], [1, 4, 6, 6], weights=[[4, 3, 3, 3], [4]])
    # 144 outputs of 27 multiply-adds each; 192 inputs; 108 weights and 4 biases.
    assert cost_of(conv) == Cost(7776, 4 * (192 + 112), 4 * 144, 4 * 112)


@pytest.mark.parametrize(
    ("kind", "inputs", "output", "fields", "flops"),
    [
        ("aten::conv2d", [[1, 8, 5, 5], [8, 1, 3, 3]], [1, 8, 3, 3], {}, 2 * 72 * 9),
        ("ConvTranspose", [[1, 2, 3, 3], [2, 5, 2, 2]], [1, 5, 6, 6], {}, 2 * 18 * 20),
        ("MatMul", [[7, 2, 3], [3, 5]], [7, 2, 5], {}, 2 * 70 * 3),
        ("MatMul", [[2, 3], [7, 3, 5]], [7, 2, 5], {}, 2 * 70 * 3),
        ("MatMul", [[3], [3]], [], {}, 6),
        ("FusedMatMul", [[7, 3, 2], [7, 3, 5]], [7, 2, 5], {}, 2 * 70 * 3),
        ("Gemm", [[3, 2], [5, 3], [5]], [2, 5], {}, 2 * 10 * 3),
        ("aten::addmm", [[5], [2, 3], [3, 5]], [2, 5], {}, 2 * 10 * 3),
        # Two heads: 3 x 5 scores of 4 products, then 3 x 6 sums of 5.
        ("Attention", [[1, 2, 3, 4], [1, 2, 5, 4], [1, 2, 5, 6]], [1, 2, 3, 6], {}, 4 * (60 + 90)),
        (
            "Subgraph", [[1, 2, 3, 4], [1, 2, 4, 5], [1, 2, 5, 6]], [1, 2, 3, 6],
            {"fused": ["MatMul", "Softmax", "MatMul"]}, 4 * (60 + 90),
        ),
        ("MaxPool", [[1, 2, 4, 4]], [1, 2, 2, 2], {"attributes": {"kernel_shape": [2, 2]}}, 32),
        ("aten::max_pool2d", [[2, 6, 6]], [2, 2, 2], {"attributes": {"kernel_size": [3]}}, 72),
        ("GlobalAveragePool", [[1, 2, 4, 4]], [1, 2, 1, 1], {}, 32),
        ("aten::add_", [[2, 3], [3]], [2, 3], {}, 6),
        ("Softmax", [[2, 3]], [2, 3], {}, 30),
        ("Transpose", [[2, 3]], [3, 2], {}, 0),
        ("TopK", [[2, 3]], [2, 1], {}, None),
        ("MaxPool", [[1, 2, 4, 4]], [1, 2, 2, 2], {}, None),
        ("MatMul", [None, [3, 5]], [2, 5], {}, None),
    ],
)  # fmt: skip
def test_flops(kind, inputs, output, fields, flops):
    assert cost_of(node(kind, inputs, output, **fields)).flops == flops


def test_a_lookup_reads_only_its_rows():
    table, indices = Operand(shape=[1000, 8], bits=32, constant=True), Operand(shape=[3], bits=64)
    gather = Node(type="Gather", inputs=[table, indices], outputs=[Operand(shape=[3, 8], bits=32)])
    assert cost_of(gather) == Cost(0, 96 + 24, 96, 32000)


@pytest.mark.parametrize(
    ("kind", "fields", "family"),
    [
        ("Conv", {}, "convolution"),  # of one channel
        ("Conv", {"attributes": {"group": 8}}, "depthwise convolution"),
        ("aten::conv2d", {"attributes": {"groups": 8}}, "depthwise convolution"),
        ("FullyConnected", {}, "matrix product"),
        ("MVN", {}, "normalisation"),
        ("aten::silu_", {}, "activation"),
        ("aten::sum", {}, "pooling"),
        ("Sum", {}, "elementwise"),
        ("ReorderOutput", {}, "layout change"),
        ("Subgraph", {"fused": ["Multiply", "MatMul"]}, "matrix product"),
        ("NonMaxSuppression", {}, "other"),
    ],
)
def test_families(kind, fields, family):
    assert family_of(node(kind, [[1, 8, 5, 5], [8, 1, 3, 3]], [1, 8, 3, 3], **fields)) == family


def recording(runs):
    nodes = [
        node("MatMul", [[100, 100], [100, 100]], [100, 100], calls=2, total_ns=6e6),
        node("Mystery", [[4]], [4], calls=2, total_ns=2e6),
    ]
    outside = {"setup": 4e5, "release_outputs": 2e5}
    return Recording(runs=runs, run_ns=10**7, outside_ns=outside, nodes=nodes, spans=[], notes=[])


def test_a_total_says_how_much_of_the_time_its_cost_covers():
    fields = operator_figures(recording(2))
    total = fields["total"]
    assert (total.flops, total.flops_coverage, total.bytes_coverage) == (2_000_000, 0.75, 1)
    assert total.gflop_per_s == pytest.approx(2 / 3)
    assert fields["ops"][1].flops is None
    assert fields["outside_ms"]["between_operators"] == pytest.approx(5 - 4 - 0.2 - 0.1)
    assert fields["outside_ms"]["release_memory"] is None


def test_a_profile_that_was_cut_short_says_so():
    assert "cut_short" not in outcome(recording(2), asked=2)
    partial = outcome(recording(2), asked=5)
    assert partial["cut_short"]
    assert "covers 2 of 5 runs" in partial["notes"][0]
    assert outcome(recording(0), asked=5)["status"] == "failed"
