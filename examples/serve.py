"""A sentiment service. Run `uvicorn examples.serve:app`, and open /docs to try it.

It needs fastapi and uvicorn, and downloads the model when it starts.
"""

from typing import Annotated, Any

import torch
from fastapi import Body, FastAPI
from fastapi.responses import JSONResponse
from torch.export import Dim
from transformers import AutoModelForSequenceClassification

import exportkit as ek

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
model = AutoModelForSequenceClassification.from_pretrained(NAME).eval()
example = {key: torch.ones(2, 7, dtype=torch.int64) for key in ("input_ids", "attention_mask")}
axes = {0: Dim("batch", min=1, max=16), 1: Dim("seq", min=1, max=512)}
program = ek.export(model, (), example, dynamic_shapes=dict.fromkeys(example, axes))
contract = ek.InputContract.from_program(program).restrict(values={"attention_mask": (0, 1)})
module = ek.checked_module(program, contract)

app = FastAPI()
content = {"application/json": {"schema": contract.json_schema()}}


@app.post("/predict", openapi_extra={"requestBody": {"content": content}})
def predict(request: Annotated[Any, Body()] = None):
    try:
        args, kwargs = contract.convert(request)
    except ek.InputError as error:
        return JSONResponse(error.to_dict(), status_code=422)
    with torch.inference_mode():
        return {"logits": module(*args, **kwargs).logits.tolist()}
