import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from exportkit._tensors.copy import TensorCopier

VIEWS = {
    "same": lambda t: t,
    "clone": lambda t: t.detach().clone(),
    "parameter": lambda t: nn.Parameter(t.detach()),
    "transpose": lambda t: t.detach().t(),
    "rows": lambda t: t.detach()[len(t) // 2 :],
    "gaps": lambda t: t.detach()[:, ::2],
}


@given(st.lists(st.tuples(st.sampled_from(list(VIEWS)), st.integers(0, 3))), st.booleans())
def test_writes_reach_the_same_copies_as_originals(steps, inference):
    tensors = [torch.randn(4, 4)]
    for name, index in steps:
        tensors.append(VIEWS[name](tensors[index % len(tensors)]))
    with torch.inference_mode(inference):
        copies = list(map(TensorCopier(), tensors))
    for index, (tensor, copy) in enumerate(zip(tensors, copies, strict=True)):
        assert (type(copy), copy.requires_grad) == (type(tensor), tensor.requires_grad)
        assert copy.stride() == tensor.stride()
        assert copy.data_ptr() != tensor.data_ptr()
        with torch.no_grad():
            tensor.add_(index + 1)
            copy.add_(index + 1)
        assert all(map(torch.equal, tensors, copies))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("convert", ["to_sparse", "to_sparse_csr", "to_sparse_csc", "to_mkldnn"])
def test_a_tensor_of_another_layout_gets_its_own_values(convert):
    tensor = getattr(torch.eye(3), convert)()
    copy = TensorCopier()(tensor)
    tensor.mul_(2)
    assert copy.layout == tensor.layout
    assert torch.equal(copy.to_dense(), torch.eye(3))
