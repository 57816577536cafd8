"""The verifier finds what a faulty pass leaves, and a fused graph says what one kernel computes."""

from dataclasses import replace

import pytest

from tests.support.small_networks import dilated
from voxelith import ir, passes
from voxelith.ops.activation import Relu
from voxelith.passes.verification import UnsoundGraphError, run_passes, verified_groups
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import FLOAT32, FLOAT64

EVERYTHING = passes.FusionRules(True, True, True, True, True)


@pytest.fixture
def graph(rng):
    given = dilated(rng, (1, 2))._ir
    return passes.expand(
        passes.specialise(given, [TensorType((1, 1, 8, 8, 8), FLOAT32), *(x.type for x in given.parameters)])
    )


@pytest.mark.parametrize("claimed", [TensorType((1, 3, 8, 8, 9), FLOAT32), TensorType((1, 3, 8, 8, 8), FLOAT64)])
def test_a_wrong_type_is_blamed_on_its_pass(graph, claimed):
    def careless(graph):
        inner = ir.Node.typed(Relu(), graph.outputs, [claimed])
        return ir.Graph(ir.Node.typed(Relu(), inner.outputs, [graph.outputs[0].type]).outputs, graph.inputs)

    with pytest.raises(UnsoundGraphError, match="careless gave relu"):
        run_passes(graph, [careless])


def test_a_pass_must_keep_the_outputs(graph):
    with pytest.raises(UnsoundGraphError, match="types of its outputs"):
        run_passes(graph, [lambda graph: ir.Graph(graph.inputs[:1], graph.inputs)])


def test_groups_must_hold_each_node_once_and_in_order(graph):
    fused = passes.fuse(graph, EVERYTHING)
    with pytest.raises(UnsoundGraphError, match="exactly once"):
        verified_groups(replace(fused, groups=fused.groups[1:]))
    with pytest.raises(UnsoundGraphError, match="before one of its inputs"):
        verified_groups(replace(fused, groups=fused.groups[::-1]))
    exposed = ir.Graph([*fused.graph.outputs, *fused.groups[0].main.outputs], fused.graph.inputs)
    with pytest.raises(UnsoundGraphError, match="read outside its group"):
        verified_groups(replace(fused, graph=exposed))


def test_a_fused_graph_prints_a_line_for_each_group(graph):
    lines = str(passes.fuse(graph, EVERYTHING)).splitlines()
    assert [(line.split()[0], line.endswith("as epilogue")) for line in lines] == [("conv", True)] * 2 + [
        ("conv", False)
    ]
