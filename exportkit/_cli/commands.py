"""The commands and their options. Only `check`, `summarize` and `--version` import torch."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

import exportkit
from exportkit._cli.dims import read_dims
from exportkit._contract.check.compiled.api import why_not_compiled
from exportkit._contract.contract import InputContract, with_options
from exportkit._contract.deployed.onnx_ports import onnx_names
from exportkit._contract.emit.c_header import emit_c
from exportkit._contract.emit.json_schema import emit_json_schema
from exportkit._contract.emit.omissions import Emitted
from exportkit._contract.emit.triton import emit_triton
from exportkit._contract.emit.trtexec import emit_trtexec
from exportkit._contract.plan import Plan
from exportkit._contract.spec import CODES, leaves
from exportkit._contract.summary import summary
from exportkit._errors import ExportKitError, Violation
from exportkit._text import listed

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_NAME = click.option("--name", help="The program to read, where an archive holds several.")
_EMITTERS: dict[str, Callable[..., Emitted]] = {
    "json-schema": emit_json_schema,
    "triton": emit_triton,
    "trtexec": emit_trtexec,
    "c": emit_c,
}
_UNREAD = (
    "The graph never reads a marked input. If its example was the same tensor as another's, the\n"
    "program ignores it and gives wrong results; export again with a clone for each."
)


class _Refusal(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # A name may have any characters.
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits quietly when a pipe closes early.
        except (ExportKitError, OSError) as error:
            raise _Refusal(str(error)) from None


def _show_version(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        reason = why_not_compiled()
        click.echo(f"exportkit, version {exportkit.__version__}")
        click.echo(f"check: Python, because {reason}" if reason else "check: compiled")
        context.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and which check is in use, and exit.",
)
def main() -> None:
    """Read, check and compare the contracts of programs saved by torch.export, and sum up costs.

    Exits with 0 if all is well, 1 if inputs are refused or a change breaks callers, and 2 for wrong
    usage or a bad file.
    """


@main.command()
@click.argument("file", type=_FILE)
@click.option("--json", "as_json", is_flag=True, help="Print the contract file.")
@_NAME
def inspect(file: Path, as_json: bool, name: str | None) -> None:
    """Show the inputs, outputs, dims and limits in FILE, a .pt2, .onnx or contract file."""
    from exportkit._contract.files import load
    from exportkit._contract.json.write import write_contract

    loaded = load(file, name)
    if as_json:
        click.echo(write_contract(loaded.spec), nl=False)
        return
    click.echo(summary(loaded.spec, dict.fromkeys(loaded.unread, "never read")))
    if loaded.unread:
        click.echo(f"\n{_UNREAD}")


@main.command()
@click.argument("file", type=_FILE)
@click.argument("inputs", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.option("--strict", is_flag=True, help="Keep to torch's assumed lower bound of 2.")
@click.option("--values", is_flag=True, help="Also check elements, and the safe conditions.")
@click.option(
    "--ignore",
    multiple=True,
    metavar="CODE",
    type=click.Choice(CODES, case_sensitive=False),
    help="Pass over a violation code, such as dtype. Repeat it for several.",
)
@_NAME
def check(
    file: Path,
    inputs: tuple[str, ...],
    as_json: bool,
    strict: bool,
    values: bool,
    ignore: tuple[str, ...],
    name: str | None,
) -> None:
    """Check INPUTS against FILE, a .pt2, .onnx or contract file.

    Each input is PATH=SHAPE, PATH=VALUE, or a .safetensors or .npz file of tensors named by path.
    A dtype or constant that is left out is taken as exported. Devices and layouts are not checked.

    \b
      exportkit check model.pt2 'input_ids=i64[4,600]' attention_mask=4x600
      exportkit check model.pt2 batch.safetensors use_cache=False
    """
    from exportkit._contract.files import load

    spec = with_options(load(file, name).spec, strict, [*ignore, "device", "layout"], values)

    from exportkit._cli.given import read_inputs
    from exportkit._contract.check.explain import LeafExplanation
    from exportkit._contract.check.tensors import TENSORS

    given = read_inputs(inputs, dict(leaves(spec.arguments)))
    # Tensors that are given by their shapes alone cannot be compared.
    comparable = [alias for alias in spec.aliases if given.shapes_only.isdisjoint(alias.paths)]
    plan = Plan(replace(spec, aliases=tuple(comparable)))
    explanation = LeafExplanation(plan, TENSORS, given.values)
    violations = explanation.violations
    if as_json:
        result = {"ok": not violations, "violations": [_as_data(found) for found in violations]}
        click.echo(json.dumps(result, indent=2))
    else:
        click.echo(explanation.error() if violations else "The inputs are valid.")
    unread = [path for path in plan.elements if path in given.shapes_only]
    if spec.values and unread and "element" not in spec.ignore:
        click.echo(f"The elements of {listed(unread)} were not checked; give a file.", err=True)
    click.get_current_context().exit(1 if violations else 0)


@main.command()
@click.argument("old", type=_FILE)
@click.argument("new", type=_FILE)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.option(
    "--name",
    "names",
    multiple=True,
    help="The program to read from each archive. Give it twice if OLD and NEW differ in that.",
)
def diff(old: Path, new: Path, as_json: bool, names: tuple[str, ...]) -> None:
    """Tell whether NEW breaks the callers of OLD. Each is a .pt2, .onnx or contract file.

    Exits with 1 if a change breaks callers, or if that could not be ruled out.
    """
    if len(names) > 2:
        raise click.UsageError("give --name once for both files, or twice: for OLD, then for NEW")
    first, last = (names[0], names[-1]) if names else (None, None)
    before, after = (
        InputContract.from_file(old, name=first),
        InputContract.from_file(new, name=last),
    )
    result = exportkit.diff(before, after)
    click.echo(json.dumps(asdict(result), indent=2) if as_json else result)
    click.get_current_context().exit(0 if result.ok else 1)


@main.command()
@click.argument("kind", type=click.Choice(_EMITTERS, case_sensitive=False))
@click.argument("file", type=_FILE)
@click.option("--values", is_flag=True, help="Have the C header check elements too.")
@_NAME
def config(kind: str, file: Path, values: bool, name: str | None) -> None:
    """Print the contract in FILE as a file for another host.

    What the format cannot express is listed on standard error. If FILE is an ONNX model, triton and
    trtexec get that model's names for the tensors.
    """
    from exportkit._contract.files import load

    loaded = load(file, name, with_ports=kind in ("triton", "trtexec"))
    plan = Plan(with_options(loaded.spec, False, (), values))
    names = [onnx_names(plan, *loaded.ports)] if loaded.ports else []
    text, omitted = _EMITTERS[kind](plan, *names)
    click.echo(text, nl=False)
    if omitted:
        click.echo("\n  ".join(["This does not express:", *omitted]), err=True)


@main.command()
@click.argument("file", type=_FILE)
@click.argument("sizes", nargs=-1)
@click.option("--depth", type=click.IntRange(min=0), help="How many levels of modules to show.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@_NAME
def summarize(
    file: Path, sizes: tuple[str, ...], depth: int | None, as_json: bool, name: str | None
) -> None:
    """Show the ops, FLOPs and memory of the program in FILE, a .pt2, without running it.

    Each of SIZES is DIM=NUMBER. A dim that is left out is as in the example.

    \b
      exportkit summarize model.pt2 batch=8 seq=512
    """
    dims = read_dims(sizes)

    from exportkit._summarize.api import summarize_file

    result = summarize_file(file, dims, name)
    click.echo(json.dumps(asdict(result), indent=2) if as_json else result.table(depth))


def _as_data(violation: Violation) -> dict[str, object]:
    return {
        field: value if isinstance(value, int | str | None) else str(value)
        for field, value in vars(violation).items()
    }
