"""Every change that exportkit makes to the process, with its reason. Keep this list complete.

The path after each entry is the function that makes the change. The manual's page on compatibility
names the changes that users can notice.

Never undone:

- `import exportkit` adds empty modules to `sys.modules` under the paths that older pickles name.
  (`_stored.add_former_modules_`)
- Registering a class adds it to torch's pytree and to optree, which is the purpose of the call. It
  clears torch's cache of loaded structures. (`_torch.trees.registry.add_node`)
- Registering lets `torch.load(weights_only=True)` accept the class, its aliases, the enums of its
  fields and our decoder of constants, because `torch.export.load` unpickles the example inputs.
  With an enum or a nested class, it also accepts a `getattr` that reaches only those.
  (`_pytree.unpickling.allow_unpickling`)
- Registering wraps `__reduce_ex__` of the class and of our `Layout`, because torch cannot save a
  memory format, nor load most classes with that unpickler.
  (`_pytree.unpickling.allow_unpickling`)
- Registering a class wraps the function with which torch builds guards, if the name of one field is
  a prefix of a later field's name, or if the class declares no fields.
  (`_torch.patches.mend_guards_for`)
- Registering a named tuple wraps torch's test for named tuples, so that it says no for that class.
  (`_torch.patches.honour_registration_of`)
- `export` lets that unpickler accept each enum that it is given as an argument, and wraps torch's
  serializer and `run_decompositions`, so that they take a program with such an argument.
  (`_export.constants.store_enums_in_note_`)
- The first use of torch registers the pytree node for a string in a result.
  (`_torch.trees.constant_node.register`)
- Exporting a model with a recurrent layer wraps torch's Python kernels for such layers. They differ
  only where a trace has a dynamic length. (`_torch.tracing.recurrent.keep_lengths_dynamic`)
- Copying or editing a loaded program, as every pass does, deletes the ranges of derived sizes such
  as `2*n` from its shape environment, which the original program shares. `torch.export.load` stores
  them among the ranges of symbols, where nothing looks them up and `run_decompositions` fails on
  them. They stay in `range_constraints`, so the only effect on the original is that it can now be
  decomposed too. (`_torch.shapes.environments.mend_loaded_`)
- `draft_export` fills the caches of the `executing` library with the code object and syntax tree of
  each function whose source it looks up. That library also sets `parent` on the operator and
  context nodes, such as `ast.Load()`, that all parsed trees share. (`_draft.source.instruction_in`)
- `draft_export` empties Dynamo's caches for `torch.cond`, `while_loop` and `scan`, so that a draft
  does not depend on earlier traces. (`_torch.tracing.control_flow.forget_compiled_bodies`)

Undone when the generated function is freed:

- Registering a class and building a contract both generate functions. Their source goes into
  `linecache`, so that tracebacks show it. (`_torch.patches.compile_functions`)

Undone before the call returns. Another thread that uses the same thing meanwhile sees the change:

- `export` and `draft_export` give the model another `forward` if torch would mishandle the names of
  its arguments. (`_export.flat_call.FlatCall.presented_by`)
- `export` and `draft_export` add hooks to the model, and wrap torch's hook for buffers.
  (`_export.prepare.ExportRequest.tracing`)
- `export` wraps the comparisons of symbolic numbers, to see which the model makes, and may set
  `backed_size_oblivious`. (`_torch.tracing.options.noting_size_tests`)
- `export` and `draft_export` wrap the function with which torch gathers the ranges of sizes, if an
  argument is an enum. (`_torch.tracing.enums.enums_beside_dynamic_shapes`)
- `observe` adds a hook to the model until its block ends. (`_observe.api.observe`)
- `draft_export` replaces the class from which torch makes its fake mode, and the classes of that
  one mode and its shape environment, to carry real values through the trace.
  (`_torch.tracing.real_tracing.tracing_with_real_values`)
- `DraftResult.patch` gives the user's functions other code, adds to their globals the imports that
  it needs, and puts its source in `linecache`. (`_draft.patch.running.running`)
- `DraftResult.patch` adds fake kernels to custom ops.
  (`_torch.tracing.custom_ops.with_fake_kernel`)
- `DraftResult.patch` sets the thread's trace function, and has `torch.compile` run eagerly.
  (`_draft.patch.trials.Trials`)
- `DraftResult.patch` silences logs, warnings and standard error, and so does `export` while it
  tries out a size of 0 or 1. (`_torch.tracing.control_flow.quietly`)
- `export` and `draft_export` set torch's "is exporting" flags while they try the model out.
  (`_torch.tracing.real_tracing.as_if_exporting`)
- Working out the type of a node overrides two methods of the program's shape environment and
  turns off its mode's cache, so that no guard is recorded. It also sets torch's option
  `backed_size_oblivious`, which decides whether a dynamic size may be 0 or 1. Before torch 2.13 it
  wraps the fake kernel of `select`.
  (`_torch.shapes.assumptions.assuming`)
- `replace_pattern` traces with fx, which wraps `nn.Module.__call__` and the functions of `math`.
  While it searches, it turns off warnings and torch's log of failed fake ops. While it traces a
  replacement, it wraps the comparisons of `torch.SymInt`. (`_passes.patterns.api.replace_pattern`)
- `verify`, `minify` and `draft_export` draw from the default random generators, and `verify` seeds
  them. (`_torch.generators.restoring_generators`)
- `verify` turns off warnings and the fast path of attention, which fills padding differently.
  (`_verify.runs._comparable`)
- `verify` and `minify` turn off `torch.compile` while they watch the ops of a run.
  (`_torch.interception.intercepting`)
- `summarize` does so too, while it runs ops on fake tensors. (`_torch.interception.intercepting`)
- `compare` draws from the default random generators. (`_torch.generators.restoring_generators`)
- `compat._disable_aten_to_metadata_assertions` sets the exporter's flag until its block ends.
  (`_torch.tracing.exporter.without_type_assertions`)
"""

from __future__ import annotations

import functools
import itertools
import linecache
import re
import weakref
from collections.abc import Iterable
from typing import Any

from exportkit._torch import private_names

_numbers = itertools.count(1)


def compile_functions(title: str, source: str, namespace: dict[str, Any], *names: str) -> list[Any]:
    """The functions with these names in generated source. `namespace` holds their globals."""
    filename = f"<exportkit {title} {next(_numbers)}>"
    exec(compile(source, filename, "exec"), namespace)
    functions = [namespace.pop(name) for name in names]
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    weakref.finalize(functions[0], linecache.cache.pop, filename, None)
    return functions


def mend_guards_for(field_names: Iterable[str] | None) -> None:
    """Let `ExportedProgram.module()` take a class with fields like `image` and `image_mask`.

    torch (2.10 to 2.16) builds the module's guards by replacing the path of each input in source
    text. With fields `image` and `image_mask`, it also replaces the front of the second path, and
    the result is a SyntaxError. Nothing in a registration or a program can prevent that.

    Args:
        field_names: The fields of the class, or None if an instance may have any.
    """
    pairs = itertools.combinations(field_names or (), 2)
    if field_names is None or any(later.startswith(name) for name, later in pairs):
        _wrap_guard_builder()


@functools.cache
def _wrap_guard_builder() -> None:
    from exportkit._torch.trees.pytree import pytree  # A check of NumPy arrays imports no torch.

    with private_names():
        from torch.export import _unlift

        build = _unlift._convert_guards_code_to_fn

    @functools.wraps(build)
    def build_from_whole_paths(guards_code: list[str], paths_of_placeholders: list[Any]) -> Any:
        # A space after each whole path keeps it from matching the front of a longer one. torch
        # reformats the guards for its messages, so users never see the space.
        paths = list(paths_of_placeholders)
        for index, path in enumerate(paths):
            if isinstance(path[-1], pytree.GetAttrKey):
                whole = re.compile(re.escape(f"L{pytree.keystr(path)}") + r"(?!\w)")
                guards_code = [whole.sub(r"\g<0> ", guard) for guard in guards_code]
                paths[index] = (*path, " ")
        return build(guards_code, paths)

    _unlift._convert_guards_code_to_fn = build_from_whole_paths


def honour_registration_of(named_tuple: type) -> None:
    """Let torch flatten a named tuple as it was registered.

    torch (2.10 to 2.16) passes over the registration of a named tuple. It then knows no static or
    ignored fields, and rebuilds an instance by calling its class.
    """
    _registered_tuples().add(named_tuple)


@functools.cache
def _registered_tuples() -> set[type]:
    from exportkit._torch.trees.pytree import pytree

    registered: set[type] = set()
    with private_names():
        test = pytree.is_namedtuple_class

    def is_namedtuple_class(cls: type) -> bool:
        is_tuple = isinstance(cls, type) and issubclass(cls, tuple)
        return is_tuple and cls not in registered and test(cls)

    pytree.is_namedtuple_class = is_namedtuple_class
    return registered
