"""Binding the arguments of a call to the parameter names of a module's `forward`."""

from __future__ import annotations

import inspect
from inspect import Parameter, Signature
from typing import Any

import torch

from exportkit._pytree.signatures import forward_signature


def _get_torch_jit_trace_forward_signature(mod: torch.nn.Module) -> Signature:
    """The names of a traced or scripted module's parameters, without defaults."""
    names = forward_signature(mod).parameters
    return Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def _bind_signature_to_inputs(
    mod: torch.nn.Module, fake_args: tuple[Any, ...], fake_kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The positional arguments by parameter name, and then the keywords in the caller's order.

    That is the order of a graph's inputs. Unlike `bind_inputs`, it allows missing arguments.
    """
    if isinstance(mod, torch.jit.ScriptModule):
        signature = _get_torch_jit_trace_forward_signature(mod)
        if (given := len(fake_args) + len(fake_kwargs)) != len(signature.parameters):
            raise AssertionError(
                f"got {given} arguments for forward{signature}; a TorchScript module needs a value "
                "for every parameter"
            )
    else:
        signature = inspect.signature(mod.forward)
    return signature.bind_partial(*fake_args).arguments | fake_kwargs
