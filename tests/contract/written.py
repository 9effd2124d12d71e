"""Contracts that are written as files, which is far quicker than exporting a program for each."""

import json

import torch

import exportkit as ek


def tensor(*shape, dtype="float32"):
    place = {"device": "cpu", "layout": "strided", "strides": [None] * len(shape)}
    return {"kind": "tensor", "dtype": dtype, "shape": list(shape), **place}


def written(inputs, dims, conditions=(), output=None, **keys):
    """`inputs` maps each argument to a `tensor`, and `dims` each dim to `(min, max)`."""
    document = {
        "format": "exportkit.contract",
        "version": 2,
        "arguments": [{"name": x, "keyword": False, "value": inputs[x]} for x in inputs],
        "positional_names": [],
        "dims": [
            {"name": name, "min": low, "max": high, "example": None, "assumed": False}
            for name, (low, high) in dims.items()
        ],
        "conditions": [{"test": test, "code": "guard"} for test in conditions],
        "aliases": [],
        "strict": False,
        "ignore": [],
        "values": False,
        "elements": [],
        "safe_conditions": [],
        "unproven": [],
        "outputs": output or tensor(),
        "assumptions": [],
        "mutated_inputs": [],
        "mutated_state": [],
    }
    return ek.InputContract.from_json(json.dumps(document | keys))


def accepts(contract, *lengths):
    """Whether the contract accepts vectors of these lengths."""
    return not contract.violations(*map(torch.empty, lengths))
