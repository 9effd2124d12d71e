from ._contract.contract import InputContract as InputContract
from ._contract.views import ConstantSpec as ConstantSpec
from ._contract.views import NumberSpec as NumberSpec
from ._contract.views import ObjectSpec as ObjectSpec
from ._contract.views import TensorSpec as TensorSpec
from ._draft.api import draft_export as draft_export
from ._draft.result import DraftResult as DraftResult
from ._draft.result import Finding as Finding
from ._errors import ExportKitError as ExportKitError
from ._errors import FormatError as FormatError
from ._errors import GraphError as GraphError
from ._errors import InputError as InputError
from ._errors import RegistrationError as RegistrationError
from ._errors import UnsupportedError as UnsupportedError
from ._errors import Violation as Violation
from ._export.api import export as export
from ._graph.edit.inline import inline_all_ as inline_all_
from ._graph.edit.inline import inline_node_ as inline_node_
from ._graph.edit.replace import replace_node_ as replace_node_
from ._graph.edit.split import split_sequential as split_sequential
from ._graph.types.fake import detect_fake_mode as detect_fake_mode
from ._graph.types.fake import detect_shape_env as detect_shape_env
from ._minify.api import minify as minify
from ._minify.predicates.api import differs_from_eager as differs_from_eager
from ._minify.predicates.api import raises_same_error as raises_same_error
from ._minify.result import MinifyResult as MinifyResult
from ._partition.api import split_program as split_program
from ._passes.batch_norm import fold_batch_norm as fold_batch_norm
from ._passes.constants import fold_constants as fold_constants
from ._passes.deduplicate.api import deduplicate_subgraphs as deduplicate_subgraphs
from ._passes.freeze import freeze as freeze
from ._passes.inline_subgraphs import inline_subgraphs as inline_subgraphs
from ._passes.prune import prune as prune
from ._passes.subexpressions import (
    eliminate_common_subexpressions as eliminate_common_subexpressions,
)
from ._program.metadata import collect_metadata as collect_metadata
from ._program.metadata import restore_metadata_ as restore_metadata_
from ._program.naming import name_placeholders_ as name_placeholders_
from ._program.rebuild import copy_program as copy_program
from ._program.signature import sync_signature_ as sync_signature_
from ._program.state.edits import add_state_ as add_state_
from ._program.state.edits import remove_state_ as remove_state_
from ._program.state.edits import set_state_ as set_state_
from ._program.state.lookup import State as State
from ._program.state.lookup import find_state as find_state
from ._program.state.lookup import named_state as named_state
from ._pytree.register import register_dataclass as register_dataclass
from ._pytree.signatures import bind_inputs as bind_inputs
from ._pytree.signatures import forward_signature as forward_signature
from ._runtime.module import checked_module as checked_module
from ._symbolic.intervals import DimRange as DimRange
from ._verify.api import verify as verify
from ._verify.result import Mismatch as Mismatch
from ._verify.result import VerifyResult as VerifyResult

__version__: str
