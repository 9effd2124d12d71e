"""`observe` beside torch's `InputObserver`, on the same calls of the same shrunk decoders."""

import contextlib
import io
import logging
import time

import torch
import transformers as hf
from torch.onnx import InputObserver

import exportkit as ek
from benchmarks._measure import duration, table
from tests.observe.decoders import (
    CACHE_CLASSES,
    FAMILIES,
    SHRUNK,
    assert_generates_as_eager,
    prompt_of,
)


def ours(model, calls):
    with ek.observe(model) as seen:
        calls()
    return ek.checked_module(seen.export())


def theirs(model, calls):
    observer = InputObserver()
    with observer(model, store_n_calls=6):
        calls()
    shapes = observer.infer_dynamic_shapes(set_batch_dimension_for=True)
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        return torch.export.export(
            model, (), observer.infer_arguments(), dynamic_shapes=shapes
        ).module()


def outcome(export, model):
    def calls():
        for prompt in (prompt_of(3, 2), prompt_of(2, 4)):
            model.generate(**prompt, max_new_tokens=3)

    start = time.process_time()
    try:
        module = export(model, calls)
    except Exception as error:
        return f"does not export: {type(error).__name__}"
    seconds = duration(time.process_time() - start)
    try:
        assert_generates_as_eager(module, model, [prompt_of(4, 6)])
    except Exception as error:
        return f"exports in {seconds}, but cannot generate: {type(error).__name__}"
    return f"exports in {seconds}, and generates"


def main():
    logging.disable(logging.WARNING)
    for cls in CACHE_CLASSES:
        ek.register_class(cls)
    rows = []
    for family, options in FAMILIES.items():
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(family, num_hidden_layers=2, **SHRUNK, **options)
        model = hf.AutoModelForCausalLM.from_config(config).eval()
        with contextlib.redirect_stderr(io.StringIO()):
            rows.append([family, outcome(theirs, model), outcome(ours, model)])
    table("From calls of generate to a module", ["model", "InputObserver", "observe"], rows)
