"""`guard` and `load`. A runtime is imported only by a user who has it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from exportkit._contract.contract import InputContract
from exportkit._contract.deployed.onnx_file import OnnxFile
from exportkit._contract.files import contract_in, open_model, reading
from exportkit._errors import FormatError, UnsupportedError, require_type
from exportkit._runtime.guards.base import GuardedRuntime
from exportkit._text import error_summary
from exportkit._torch.spellings import UNREGISTERED_CLASS


class Checked(Protocol):
    """Is called as the model is, and raises `InputError` for a call that its contract refuses."""

    @property
    def contract(self) -> InputContract: ...

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


def guard(runtime: Any, contract: InputContract) -> Checked:
    """Put a contract in front of whatever serves a model.

    Examples:
        >>> model = torch.nn.Embedding(1000, 8)
        >>> program = ek.export(model, (torch.tensor([1, 2]),))
        >>> guarded = ek.guard(program.module(), ek.InputContract.from_program(program))
        >>> guarded(input=torch.tensor([5, 1003]))
        Traceback (most recent call last):
        exportkit.InputError: 1 problem with the inputs
        <BLANKLINE>
          input: expected i64[2], got i64[2]
            element [1] is 1003, but must be between 0 and 999 (the rows of weight)

    A guard cannot look inside its runtime, so it holds calls to all the contract's limits, as
    `values=True` does, and to what the runtime needs besides. It can be shared between threads if
    the runtime can.

    Args:
        runtime: A loaded AOTInductor package, an `onnxruntime.InferenceSession`, an ExecuTorch
            program or method, or any other callable, which gets each call spelled as at export.
        contract: The contract of the program that the runtime was made from.

    Returns:
        A callable with `.contract`, which takes the model's arguments in any spelling and returns
        the model's result. For a session, NumPy arrays in give NumPy arrays out, without torch.

    Raises:
        GraphError: The contract does not fit the runtime's own inputs or outputs.
        UnsupportedError: The runtime cannot do what the model does, such as write to an input.
        TypeError: `runtime` is none of those, or `contract` is not an `InputContract`.
    """
    require_type("contract", contract, InputContract)
    if _is_a(runtime, "onnxruntime", "InferenceSession"):
        from exportkit._runtime.guards.onnx import SessionGuard

        return SessionGuard(runtime, contract)
    if _is_a(runtime, "torch.export.pt2_archive._package", "AOTICompiledModel"):
        from exportkit._runtime.guards.aoti import PackageGuard

        return PackageGuard(runtime, contract)
    if method := _executorch_method(runtime):
        from exportkit._runtime.guards.executorch import MethodGuard

        return MethodGuard(runtime, contract, *method)
    is_program = _is_a(runtime, "torch.export", "ExportedProgram")
    if is_program or not callable(runtime):
        advice = "checked_module runs a program" if is_program else "load opens a file"
        raise TypeError(
            "runtime must be a loaded package, a session, an ExecuTorch method or a callable, but "
            f"got {type(runtime).__name__}; {advice}"
        )
    return GuardedRuntime(runtime, contract)


def load(
    path: str | os.PathLike[str], *, name: str | None = None, prepack: bool = False
) -> Checked:
    """Open a saved program, an AOTInductor package or an `.onnx` file, with its contract in front.

    Examples:
        >>> shapes = [{0: torch.export.Dim("batch", min=1, max=64)}]
        >>> program = ek.export(torch.nn.ReLU(), (torch.ones(4),), dynamic_shapes=shapes)
        >>> torch.export.save(program, "model.pt2")
        >>> contract = ek.InputContract.from_program(program)
        >>> contract.restrict(dims={"batch": (1, 8)}).embed("model.pt2")
        >>> model = ek.load("model.pt2")
        >>> print(model(torch.ones(2)), model.contract.dims["batch"])
        tensor([1., 1.]) batch: between 1 and 8

    Loading a program or a package runs code from the file, so load only files that you trust.
    `InputContract.from_file` runs none.

    Args:
        path: The file. A saved program needs no embedded contract, and the others do.
        name: Which model to open, if the file is an archive that holds several.
        prepack: As for `checked_module`. A package and an ONNX model pack their weights anyway.

    Returns:
        A `checked_module` for a saved program, and otherwise a `guard`. Both have `.contract`.

    Raises:
        FormatError: The file is damaged or of another kind, it lacks a contract, or its runtime
            cannot load it.
        UnsupportedError: ONNX Runtime is needed, and is not installed.
        OSError: The file cannot be opened.
    """
    require_type("path", path, str, os.PathLike)
    require_type("name", name, str, type(None))
    with Path(path).open("rb") as file, reading(path):
        if (model := open_model(file, name)) is None:
            raise FormatError("it is no saved program, AOTInductor package or ONNX model")
        needs_none = not isinstance(model, OnnxFile) and not model.has_package
        contract = None if needs_none and not model.contract() else contract_in(model).spec
    given = None if contract is None else InputContract(contract)
    if given is not None and isinstance(model, OnnxFile):
        return guard(_session(path), given)
    assert not isinstance(model, OnnxFile)

    import torch

    from exportkit._runtime.module import checked_module
    from exportkit._torch.programs import load_archive

    # torch would not count the writes to weights that were made in inference mode.
    with _loading(path, "torch"), torch.inference_mode(False):
        programs, packages = load_archive(os.fspath(path))
    if given is not None and model.has_package:
        return guard(packages[model.name], given)
    checked: Any = checked_module(programs[model.name], given, prepack=prepack)
    return checked  # type: ignore[no-any-return]


def _session(path: str | os.PathLike[str]) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise UnsupportedError(
            "running an ONNX model needs ONNX Runtime; install exportkit with its extra, as in "
            "pip install '.[onnx]', or pip install onnxruntime"
        ) from None
    with _loading(path, "ONNX Runtime"):
        return onnxruntime.InferenceSession(os.fspath(path))


@contextmanager
def _loading(path: str | os.PathLike[str], loader: str) -> Iterator[None]:
    """A loader has errors of many classes, as for weights that were not shipped with the file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = error_summary(error, 500)
        if found := re.search(UNREGISTERED_CLASS, cause):
            cause = (
                f"it uses the class {found[1]}, which is not registered; first import the module "
                "that defines it, or register it as the process that exported the model did"
            )
        raise FormatError(f"{loader} cannot load {path}: {cause}") from error


def _executorch_method(runtime: Any) -> tuple[Callable[[Any], Any], Any] | None:
    """The function that runs a list of inputs, and its metadata."""
    if _is_a(runtime, "executorch.runtime", "Program"):
        if "forward" not in runtime.method_names:
            raise UnsupportedError("the program has no forward; guard its load_method(name)")
        runtime = runtime.load_method("forward")
    if _is_a(runtime, "executorch.runtime", "Method"):
        return runtime.execute, runtime.metadata
    if _is_a(runtime, "executorch.extension.pybindings.portable_lib", "ExecuTorchModule"):
        return runtime.forward, runtime.method_meta("forward")
    return None


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
