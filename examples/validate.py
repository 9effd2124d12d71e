"""Export a small BERT, run a good call, refuse two bad ones, and time the check beside torch's."""

import timeit

import torch
import transformers
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import Dim
from torch.utils import _pytree as pytree

import exportkit as ek


def tokens(batch, length):
    ids = torch.randint(1000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def microseconds(call, number):
    return min(timeit.repeat(call, number=number, repeat=5)) / number * 1e6


config = transformers.BertConfig(
    vocab_size=1000, hidden_size=32, num_hidden_layers=2, num_attention_heads=2
)
model = transformers.BertModel(config).eval()
axes = {0: Dim("batch", min=1, max=64), 1: Dim("seq", min=1, max=512)}
example = tokens(2, 7)
program = ek.export(model, kwargs=example, dynamic_shapes=dict.fromkeys(example, axes))

contract = ek.InputContract.from_program(program)
module = ek.checked_module(program, contract)
print(contract)

good = tokens(4, 100)
hidden = module(**good).last_hidden_state
torch.testing.assert_close(hidden, model(**good).last_hidden_state)
print(f"\nA good call gives {list(hidden.shape)}, as the eager model does.\n")

unknown_token = tokens(4, 100)
unknown_token["input_ids"][2, 17] = 1003
misshapen = {**tokens(3, 600), "input_ids": torch.rand(4, 600)}
for bad in (unknown_token, misshapen):
    try:
        module(**bad)
    except ek.InputError as error:
        print(f"A bad call raises InputError: {error}\n")

inputs = [n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs]


def torch_check():
    flat, _ = pytree.tree_flatten_with_path(((), good))
    _check_input_constraints_for_graph(inputs, flat, program.range_constraints)


ours, theirs = microseconds(lambda: contract.check(**good), 5000), microseconds(torch_check, 50)
print(f"The check takes {ours:.1f} µs. torch's takes {theirs:.0f} µs, {theirs / ours:.0f}x that.")
