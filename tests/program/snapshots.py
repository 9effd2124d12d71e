"""Telling whether a program has changed."""

from exportkit._graph.walk import all_nodes


def snapshot(program):
    """Something that is equal for two moments at which the program was the same."""
    values = [*program.state_dict.items(), *program.constants.items()]
    nodes = all_nodes(program.graph_module)
    return (
        str(program),
        program.graph_module.code,
        [(name, id(value)) for name, value in values],
        [(node, {key: id(value) for key, value in node.meta.items()}) for node in nodes],
    )
