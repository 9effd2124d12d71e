import copy
import io
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import exportkit as ek
from exportkit._contract.contract import checker_of, plan_of
from tests.support.programs import module_of, reloaded

DYNAMIC = Dim.DYNAMIC


def exported(forward, *args, shapes=None, kwargs=None, **options):
    return torch.export.export(module_of(forward), args, kwargs, dynamic_shapes=shapes, **options)


def contract_of(forward, *args, **options):
    return ek.InputContract.from_program(exported(forward, *args, **options))


def compiled_of(contract):
    """The check in C, without the one in Python behind it, or None if it is not installed."""
    return getattr(getattr(checker_of(contract).quick.accept, "__self__", None), "alone", None)


def assert_compiled_agrees(contract, args, kwargs):
    """Where the check in C is sure, the one in Python gives the same inputs. Say if it was sure."""
    compiled = compiled_of(contract)
    inputs = compiled and compiled(args, kwargs)
    if inputs is not None:
        assert list(map(id, inputs)) == list(map(id, checker_of(contract).in_python(args, kwargs)))
    return inputs is not None


def problems(contract, /, *args, **kwargs):
    """(code, path) of each violation, once `check` and all engines are seen to agree."""
    violations = contract.violations(*args, **kwargs)
    assert repr(checker_of(contract).explain(args, kwargs).violations) == repr(violations)
    if not plan_of(contract).spec.ignore:
        assert (checker_of(contract).accept(args, kwargs) is None) == bool(violations)
    assert_compiled_agrees(contract, args, kwargs)
    if violations:
        with pytest.raises(ek.InputError) as error:
            contract.check(*args, **kwargs)
        assert repr(error.value.violations) == repr(violations)
    else:
        assert contract.check(*args, **kwargs) is None
    return [(violation.code, violation.path) for violation in violations]


def codes(contract, /, *args, **kwargs):
    return [code for code, _ in problems(contract, *args, **kwargs)]


def error_text(call, /, *args, **kwargs):
    with pytest.raises(ek.InputError) as error:
        call(*args, **kwargs)
    return str(error.value)


def vectors(*sizes):
    return [torch.randn(size) for size in sizes]


def from_archive(program):
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program, Path(folder, "model.pt2"))
        return ek.InputContract.from_file(Path(folder, "model.pt2"))


# Each way in which torch may hold the same program: how to export it, and what to do next.
FORMS = {
    "live": ({}, lambda program: program),
    "strict": ({"strict": True}, lambda program: program),
    "loaded": ({}, reloaded),
    "decomposed": ({}, lambda program: program.run_decompositions()),
    "deferred": ({"prefer_deferred_runtime_asserts_over_guards": True}, lambda program: program),
    "deferred-loaded": ({"prefer_deferred_runtime_asserts_over_guards": True}, reloaded),
    "strict-loaded": ({"strict": True}, reloaded),
    "archive": ({}, lambda program: program),
    "strict-archive": ({"strict": True}, lambda program: program),
    "deferred-archive": ({"prefer_deferred_runtime_asserts_over_guards": True}, lambda p: p),
}
every_form = pytest.mark.parametrize("form", FORMS)


def contract_in(form, forward, *args, **options):
    """The contract in this form, once its file and the program's archive are seen to agree."""
    export_options, finish = FORMS[form]
    program = exported(forward, *args, **options, **export_options)
    contract = ek.InputContract.from_program(finish(program))
    assert plan_of(ek.InputContract.from_json(contract.to_json())).spec == plan_of(contract).spec
    # An archive is one more form, with the verdicts that the caller goes on to test.
    return from_archive(program) if form.endswith("archive") else contract


FINISHES = {
    "in-place": lambda program: program,
    "functional": lambda program: program.run_decompositions(),
    "loaded": reloaded,
}
every_finish = pytest.mark.parametrize("finish", FINISHES.values(), ids=FINISHES)


def laid_out(tensor, order, step=1):
    """The same values, with the axes in this order in memory, and gaps if `step` is above 1."""
    sizes = [size * step for size in tensor.shape]
    spaced = torch.empty_permuted(sizes, order, dtype=tensor.dtype).zero_()
    return spaced[(slice(None, None, step),) * tensor.dim()].copy_(tensor)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "torch.save": saved_and_loaded,
}
