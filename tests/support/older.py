"""The tests that cannot pass with some torch or Python, because of what that version lacks.

`conftest.py` skips them there. A fault of ours is never listed. Where exportkit refuses a feature
on an older torch, `tests/torch/test_older.py` tests the refusal.
"""

import importlib.util
import sys
from dataclasses import dataclass

from exportkit._torch.versions import is_at_least


@dataclass(frozen=True)
class Lack:
    """Something that tests need.

    Attributes:
        needs: The first version that has it, such as `torch 2.12` or `Python 3.11`, or a package.
        tests: One for each line, from `tests/` on: a file, a test, or the start of a case's id.
    """

    needs: str
    reason: str
    tests: str

    @property
    def applies(self):
        match self.needs.split():
            case ["torch", release]:
                return not is_at_least(release)
            case ["Python", release]:
                return sys.version_info < tuple(map(int, release.split(".")))
        # The dev extra leaves a package out only where it has no wheels.
        return sys.version_info >= (3, 15) and importlib.util.find_spec(self.needs) is None

    @property
    def ids(self):
        return [f"tests/{line.strip()}" for line in self.tests.strip().splitlines()]


LACKS = [
    Lack(
        "torch 2.11",
        "module() and run_decompositions() take the effect tokens out of the program's signature",
        """
        partition/test_stages.py::test_effects_stay_in_order
        passes/test_freeze.py::test_effects_happen_as_often_as_before[True]
        program/test_naming.py::test_names_follow_arguments_and_state
        program/test_naming.py::test_overrides_may_swap_names_and_displace_nodes
        """,
    ),
    Lack(
        "torch 2.11",
        "these pickles hold torch's pytree structures in their later form",
        """
        runtime/test_changes.py::test_a_module_that_the_first_release_pickled
        runtime/test_changes.py::test_the_first_releases_pickle_of_a_tensor_that_the_graph_makes
        runtime/test_changes.py::test_the_first_releases_pickle_of_repeated_layers_pickles_again
        stored/test_pickles.py::test_the_first_releases_contract_checks_as_it_did
        stored/test_pickles.py::test_the_first_releases_values_print_as_they_did
        stored/test_pickles.py::test_a_new_pickle_names_only_paths_that_stay
        stored/test_second_release.py::test_a_checked_module_keeps_its_ties_limits_and_blocks
        stored/test_second_release.py::test_parts_and_a_module_that_was_packed_and_cast
        stored/test_second_release.py::test_contracts
        stored/test_second_release.py::test_results
        """,
    ),
    Lack(
        "torch 2.13",
        "export fails on a matmul of dynamic size inside vmap",
        "summarize/test_summarize.py::test_calls_inside_vmap_count_for_the_whole_batch",
    ),
    Lack(
        "torch 2.11",
        "map fixes the size of the axis that it maps",
        """
        graph/test_retype.py::test_types_flow_into_bodies_and_out_of_them[_rows]
        graph/test_retype.py::test_a_mapped_operand_that_changes_its_rank_is_still_sliced
        summarize/test_summarize.py::test_control_flow
        """,
    ),
    Lack(
        "torch 2.11",
        "Dynamo cannot read a match statement",
        "export/test_strings.py::test_a_sum_holds_from_zero_through_saving_and_decomposition[True]",
    ),
    Lack(
        "torch 2.12",
        "export fails on a quantile of dynamic size",
        """
        limits/test_minimums.py::test_a_small_input_is_accepted_exactly_if_it_runs[quantile]
        limits/test_minimums.py::test_a_small_input_is_accepted_exactly_if_it_runs[nanquantile]
        """,
    ),
    Lack(
        "torch 2.12",
        "Dynamo cannot use the __dict__ of an object that was made in the trace",
        "pytree/test_classes.py::test_an_ignored_field_is_passed_on_and_comes_back_as_none[True]",
    ),
    Lack(
        "torch 2.11",
        "layer_norm is recorded without its last two arguments",
        "minify/test_programs.py::test_only_the_needed_weights_are_kept",
    ),
    Lack(
        "torch 2.13",
        "export or module() fails on a weight that is a Python object",
        "program/test_objects.py",
    ),
    Lack(
        "torch 2.12",
        "export takes no plain enum as an argument",
        """
        contract/test_leaves.py::test_an_enum_input_is_a_constant
        export/test_traps.py::test_an_enum_argument_survives_saving[Plain]
        export/test_traps.py::test_an_argument_at_its_default_can_be_left_out
        """,
    ),
    Lack(
        "torch 2.12",
        "decomposing one_hot drops its check of the classes",
        """
        limits/test_module.py::test_one_hot_in_a_block_without_grad[functional]
        limits/test_properties.py::test_each_op_has_the_limits_at_which_eager_starts_to_raise[one_hot-dec
        """,
    ),
    Lack(
        "torch 2.13",
        "export takes no generator as the argument of an op",
        """
        draft/test_draft.py::test_leaves_nothing_behind[KeyboardInterrupt]
        verify/test_randomness.py::test_a_generator_that_the_model_shares_with_its_program_is_put_back
        verify/test_randomness.py::test_a_generator_that_the_model_makes_anew_for_each_call_is_a_mismatch
        """,
    ),
    Lack(
        "torch 2.13",
        "export does not record a block of forward AD",
        """
        partition/test_stages.py::test_refused_cuts[tangent_of_sine
        runtime/test_module.py::test_a_failure_inside_a_transform_or_autocast_leaves_the_block[jvp]
        """,
    ),
    Lack(
        "torch 2.13",
        "torch's own check of a call fails on a NaN argument",
        "compat/test_inputs.py::test_types_ranks_and_constants_get_torchs_verdict",
    ),
    Lack(
        "torch 2.13",
        "torch's helper, with which the test compares ours, raises for two fake modes",
        "compat/test_state.py::test_detecting_the_fake_mode[torch]",
    ),
    Lack(
        "torch 2.13",
        "export itself fails on torch.func.grad",
        "export/test_traps.py::test_a_gradient_that_torch_does_not_record_is_refused",
    ),
    Lack(
        "Python 3.11",
        "bytecode has no columns, so a link of a chained comparison cannot be found in the source",
        "draft/test_values.py::test_chained_comparison_is_quoted_whole_and_checked_once",
    ),
    Lack(
        "onnxruntime",
        "it has no wheels for this Python",
        """
        contract/test_stored_files.py::test_an_embedded_contract_of_version_2_still_opens[embedded-2.onnx]
        guards/test_onnx.py
        stored/test_second_release.py::test_an_embedded_contract[embedded-2.onnx]
        test_docs.py::test_page[deploying.md]
        """,
    ),
    Lack("tritonclient", "what it needs has no wheels for this Python", "hosts/test_config.py"),
]

SKIPS = {
    test: f"needs {lack.needs}: {lack.reason}"
    for lack in LACKS
    if lack.applies
    for test in lack.ids
}
"""The reason for each test that is skipped with the installed versions."""


def reason_to_skip(test_id):
    function = test_id.partition("[")[0]
    cases = (why for start, why in SKIPS.items() if "[" in start and test_id.startswith(start))
    return SKIPS.get(function) or next(cases, None)
