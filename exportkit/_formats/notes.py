"""The keys under which exportkit keeps facts in a program's `graph_module.meta["custom"]`.

Stock `torch.export.save` stores that dictionary as JSON, so these keys and the form of their
values are a file format. This module does not import torch.
"""

DIM_NAMES = "exportkit.dim_names"
"""Symbol name -> `Dim` name."""

POSITIONAL_NAMES = "exportkit.positional_names"
"""The parameters of the model's `forward` that take a positional argument, in order."""

ENUM_INPUTS = "exportkit.enum_inputs"
"""The index of a user input, as text -> the encoded enum member for which its constant stands."""

SHORTHANDS = "exportkit.shorthands"
"""The name of an argument -> its `shorthands`, as a contract file holds them."""

LEFT_OUT = {"given": None, "fill": None}
"""The shorthand of an argument that was exported at its default, and so may be left out."""

ABOUT_ARGUMENTS = (ENUM_INPUTS, SHORTHANDS)
"""The notes that do not hold for a program that takes other arguments."""
