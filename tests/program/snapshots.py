"""Telling whether a program has changed."""

from exportkit import detect_shape_env
from exportkit._graph.types.recorded import sizes_from_data
from exportkit._graph.walk import all_nodes
from exportkit._torch.shapes.symbols import input_values


def snapshot(program):
    """Something that is equal for two moments at which the program was the same."""
    values = [*program.state_dict.items(), *program.constants.items()]
    nodes = all_nodes(program.graph_module)
    return (
        str(program),
        program.graph_module.code,
        shape_facts(program),
        [(name, id(value)) for name, value in values],
        [(node, {key: id(value) for key, value in node.meta.items()}) for node in nodes],
    )


def shape_facts(program):
    """What the program's shape environment knows, which other programs may share.

    Running an op such as `nonzero` on fake values makes a new symbol, which nothing refers to.
    """
    env = detect_shape_env(program)
    if env is None:
        return None
    used = {*input_values(env), *program.range_constraints}
    used |= {x for node in all_nodes(program.graph_module) for x in sizes_from_data(node)}
    ranges = {size: x for size, x in env.var_to_range.items() if size.is_Symbol and size in used}
    return str((env.guards, env.replacements, ranges))
