"""The helpers of `torch._export.utils`, with torch's signatures, results and error types.

Example:
    >>> from exportkit.compat import get_param, is_param  # was torch._export.utils
    >>> program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
    >>> [get_param(program, n).shape for n in program.graph.nodes if is_param(program, n)]
    [torch.Size([3, 2]), torch.Size([3])]

The migration guide lists every difference, and the function to prefer in new code.
"""

from exportkit.compat._dataclasses import register_dataclass_as_pytree_node
from exportkit.compat._fake import _detect_fake_mode_from_gm, _get_shape_env_from_gm
from exportkit.compat._inputs import _check_input_constraints_for_graph, get_keystr
from exportkit.compat._modules import (
    deregister_module_as_pytree_input_node,
    register_module_as_pytree_input_node,
    sync_state,
    wrap_method,
)
from exportkit.compat._names import (
    _name_hoo_subgraph_placeholders,
    _rename_without_collisions,
    placeholder_naming_pass,
    placeholder_prefixes,
)
from exportkit.compat._nodes import (
    node_inline_,
    node_replace_,
    nodes_count,
    nodes_filter,
    nodes_first,
    nodes_map,
    sequential_split,
)
from exportkit.compat._operators import (
    _collect_all_valid_cia_ops_for_aten_namespace,
    _disable_aten_to_metadata_assertions,
    _get_decomp_for_cia,
    _is_cia_op,
)
from exportkit.compat._retracing import (
    _collect_and_set_constant_attrs,
    _collect_param_buffer_metadata,
    _overwrite_signature_for_non_persistent_buffers,
    _populate_param_buffer_metadata_to_new_gm,
    remove_proxy_from_state_dict,
)
from exportkit.compat._signatures import (
    _bind_signature_to_inputs,
    _get_torch_jit_trace_forward_signature,
)
from exportkit.compat._state import (
    get_buffer,
    get_lifted_tensor_constant,
    get_param,
    is_buffer,
    is_lifted_tensor_constant,
    is_param,
)

__all__ = [
    "_bind_signature_to_inputs",
    "_check_input_constraints_for_graph",
    "_collect_all_valid_cia_ops_for_aten_namespace",
    "_collect_and_set_constant_attrs",
    "_collect_param_buffer_metadata",
    "_detect_fake_mode_from_gm",
    "_disable_aten_to_metadata_assertions",
    "_get_decomp_for_cia",
    "_get_shape_env_from_gm",
    "_get_torch_jit_trace_forward_signature",
    "_is_cia_op",
    "_name_hoo_subgraph_placeholders",
    "_overwrite_signature_for_non_persistent_buffers",
    "_populate_param_buffer_metadata_to_new_gm",
    "_rename_without_collisions",
    "deregister_module_as_pytree_input_node",
    "get_buffer",
    "get_keystr",
    "get_lifted_tensor_constant",
    "get_param",
    "is_buffer",
    "is_lifted_tensor_constant",
    "is_param",
    "node_inline_",
    "node_replace_",
    "nodes_count",
    "nodes_filter",
    "nodes_first",
    "nodes_map",
    "placeholder_naming_pass",
    "placeholder_prefixes",
    "register_dataclass_as_pytree_node",
    "register_module_as_pytree_input_node",
    "remove_proxy_from_state_dict",
    "sequential_split",
    "sync_state",
    "wrap_method",
]
