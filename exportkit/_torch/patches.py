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
  memory format. (`_pytree.unpickling.allow_unpickling`)
- Registering a class wraps the function with which torch builds guards, if the name of one field is
  a prefix of a later field's name. (`_torch.patches.mend_guards_for`)
- Copying or editing a loaded program, as every pass does, deletes the ranges of derived sizes such
  as `2*n` from its shape environment, which the original program shares. `torch.export.load` stores
  them among the ranges of symbols, where nothing looks them up and `run_decompositions` fails on
  them. They stay in `range_constraints`, so the only effect on the original is that it can now be
  decomposed too. (`_torch.shapes.environments.mend_loaded_`)
- `draft_export` fills the caches of the `executing` library with the code object and syntax tree of
  each function whose source it looks up. That library also sets `parent` on the operator and
  context nodes, such as `ast.Load()`, that all parsed trees share. (`_draft.source.instruction_in`)

Undone when the generated function is freed:

- Registering a class and building a contract both generate functions. Their source goes into
  `linecache`, so that tracebacks show it. (`_torch.patches.compile_functions`)

Undone before the call returns. Another thread that uses the same thing meanwhile sees the change:

- `export` and `draft_export` give the model another `forward` if torch would mishandle the names of
  its arguments. (`_export.flat_call.FlatCall.presented_by`)
- `draft_export` replaces the class from which torch makes its fake mode, and the classes of that
  one mode and its shape environment, to carry real values through the trace.
  (`_torch.tracing.real_tracing.tracing_with_real_values`)
- `draft_export` sets torch's flags for "is exporting" while it runs the model for comparison.
  (`_torch.tracing.real_tracing.as_if_exporting`)
- Working out the type of a node overrides two methods of the program's shape environment and
  turns off its mode's cache, so that no guard is recorded. It also sets torch's option
  `backed_size_oblivious`, which decides whether a dynamic size may be 0 or 1.
  (`_torch.shapes.assumptions.assuming`)
- `verify`, `minify` and `draft_export` draw from the default random generators, and `verify` seeds
  them. (`_torch.generators.restoring_generators`)
- `verify` turns off warnings and the fast path of attention, which fills padding differently.
  (`_verify.runs._comparable`)
- `verify` and `minify` turn off `torch.compile` while they watch the ops of a run.
  (`_torch.interception.intercepting`)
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


def mend_guards_for(field_names: Iterable[str]) -> None:
    """Let `ExportedProgram.module()` take a class with fields like `image` and `image_mask`.

    torch (2.13 to 2.16) builds the module's guards by replacing the path of each input in source
    text. With fields `image` and `image_mask`, it also replaces the front of the second path, and
    the result is a SyntaxError. Nothing in a registration or a program can prevent that.
    """
    if any(later.startswith(name) for name, later in itertools.combinations(field_names, 2)):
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
