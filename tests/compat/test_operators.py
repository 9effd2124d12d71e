"""The helpers with which a back end chooses its decompositions."""

import pytest
import torch
from torch._export import utils
from torch.nn import functional

from exportkit import compat
from tests.compat.support import both
from tests.support.programs import assert_same, module_of

aten = torch.ops.aten
X = torch.randn(2, 3)


def targets(program):
    return [node.target for node in program.graph.nodes if node.op == "call_function"]


def test_the_ops_that_can_be_kept_are_torchs():
    ours = compat._collect_all_valid_cia_ops_for_aten_namespace()
    assert ours == utils._collect_all_valid_cia_ops_for_aten_namespace()
    ours.clear()
    assert aten.linear.default in compat._collect_all_valid_cia_ops_for_aten_namespace()


def test_every_op_is_composite_or_not_as_for_torch():
    packets = [getattr(aten, name) for name in aten]
    ops = [getattr(each, name) for each in packets for name in each.overloads()]
    ops = [op for op in ops if torch._C._dispatch_has_kernel(op.name())]
    assert len(ops) > 1000
    assert list(map(compat._is_cia_op, ops)) == list(map(utils._is_cia_op, ops))


@both
def test_a_table_that_keeps_one_op(helpers):
    model = module_of(lambda self, x: functional.linear(x, x) @ x)
    ops = helpers._collect_all_valid_cia_ops_for_aten_namespace() - {aten.linear.default}
    table = {op: helpers._get_decomp_for_cia(op) for op in ops}
    program = torch.export.export(model, (X,)).run_decompositions(table)
    assert targets(program) == [aten.linear.default, aten.mm.default]
    assert_same(helpers._get_decomp_for_cia(aten.square.default)(X), X * X)
    with pytest.raises(AssertionError):
        helpers._get_decomp_for_cia(aten.sin.default)(X)


@both
def test_exporting_without_type_assertions(helpers):
    model = module_of(lambda self, x: x.to(torch.float64))
    with pytest.raises(KeyError), helpers._disable_aten_to_metadata_assertions():
        with helpers._disable_aten_to_metadata_assertions():
            pass
        assert targets(torch.export.export(model, (X,))) == [aten.to.dtype]
        raise KeyError
    assert aten._assert_tensor_metadata.default in targets(torch.export.export(model, (X,)))
