"""`observe` beside torch's `InputObserver`, on the same calls of the same shrunk decoders."""

import contextlib
import io
import logging
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers as hf
from torch.onnx import InputObserver
from torch.utils import _pytree as pytree

import exportkit as ek
from benchmarks._measure import duration, table
from tests.observe.decoders import (
    CACHE_CLASSES,
    FAMILIES,
    SHRUNK,
    assert_generates_as_eager,
    prompt_of,
)


def ours(model):
    with ek.observe(model) as seen:
        for prompt in (prompt_of(3, 2), prompt_of(2, 4)):
            model.generate(**prompt, max_new_tokens=3)
    return ek.checked_module(seen.export())


def register_by_hand():
    """`InputObserver` needs a cache to flatten to tensors, with None for those that it lacks."""

    def flatten(cache):
        tensors = [x for layer in cache.layers for x in (layer.keys, layer.values)]
        return tensors, [f"tensor_{index}" for index in range(len(tensors))]

    def unflatten(tensors, _):
        cache = hf.DynamicCache()
        for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
            cache.layers.append(hf.cache_utils.DynamicLayer())
            vars(cache.layers[-1]).update(keys=keys, values=values, is_initialized=keys is not None)
        return cache

    def with_keys(cache):
        tensors, keys = flatten(cache)
        return list(zip(map(pytree.MappingKey, keys), tensors, strict=True)), keys

    pytree.register_pytree_node(hf.DynamicCache, flatten, unflatten, flatten_with_keys_fn=with_keys)


def theirs(model):
    """It failed on two batch sizes, and with `set_batch_dimension_for`, so its batch is fixed."""
    observer = InputObserver()
    with observer(model):
        model.generate(**prompt_of(2, 4), max_new_tokens=3)
    shapes = observer.infer_dynamic_shapes()
    example = observer.infer_arguments()
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        module = torch.export.export(model, (), example, dynamic_shapes=shapes).module()

    def adapted(**kwargs):
        """It leaves out some constants, and takes an empty cache only as tensors of length 0."""
        if not kwargs["cache"].get_seq_length():
            kwargs["cache"] = pytree.tree_map(lambda x: x[:, :, :0], example["cache"])
        return module(**{name: kwargs[name] for name in example})

    return adapted


def outcome(export, model):
    start = time.process_time()
    try:
        module = export(model)
    except Exception as error:
        return f"does not export: {type(error).__name__}"
    seconds = duration(time.process_time() - start)
    try:
        assert_generates_as_eager(module, model, [prompt_of(2, 6)])
    except Exception as error:
        return f"exports in {seconds}, but cannot generate: {str(error)[:50]}"
    return f"exports in {seconds}, and generates"


def column(export):
    logging.disable(logging.WARNING)
    if export is ours:
        for cls in CACHE_CLASSES:
            ek.register_class(cls)
    else:
        register_by_hand()
    cells = []
    for family, options in FAMILIES.items():
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(family, num_hidden_layers=2, **SHRUNK, **options)
        with contextlib.redirect_stderr(io.StringIO()):
            cells.append(outcome(export, hf.AutoModelForCausalLM.from_config(config).eval()))
    return cells


def main():
    columns = []
    for export in (theirs, ours):  # A class can have only one registration in a process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            columns.append(process.submit(column, export).result())
    rows = list(zip(FAMILIES, *columns, strict=True))
    table("From calls of generate to a module", ["model", "InputObserver", "observe"], rows)
