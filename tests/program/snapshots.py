"""Telling whether a program has changed."""

from exportkit import detect_shape_env
from exportkit._graph.walk import all_nodes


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
    """What the program's shape environment knows, which other programs may share."""
    env = detect_shape_env(program)
    if env is None:
        return None
    ranges = {size: bounds for size, bounds in env.var_to_range.items() if size.is_Symbol}
    return str((env.guards, env.replacements, ranges))
