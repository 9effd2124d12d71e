"""A library whose model takes and returns dataclasses, exported, saved, loaded and checked."""

import enum
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

import exportkit as ek


class Pooling(enum.Enum):
    MEAN = "mean"
    FIRST = "first"


@ek.register_dataclass(name="textlib.Request")
@dataclass(frozen=True)
class Request:
    ids: torch.Tensor
    mask: torch.Tensor
    pooling: Pooling = Pooling.MEAN
    dtype: torch.dtype = torch.float16


@ek.register_dataclass(name="textlib.Prediction")
@dataclass
class Prediction:
    scores: torch.Tensor
    label: torch.Tensor = field(init=False)

    def __post_init__(self):
        # This runs once, in the model. A second softmax would flatten the scores.
        self.scores = self.scores.softmax(-1)
        self.label = self.scores.argmax(-1)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, request):
        hidden = self.embed(request.ids) * request.mask.unsqueeze(-1)
        if request.pooling is Pooling.MEAN:
            pooled = hidden.sum(1) / request.mask.sum(1, keepdim=True)
        else:
            pooled = hidden[:, 0]
        return Prediction(self.head(pooled).to(request.dtype))


def random_request(batch, length):
    return Request(torch.randint(100, (batch, length)), torch.ones(batch, length))


def main():
    torch.manual_seed(0)
    model = Classifier().eval()
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("seq", max=128)}
    shapes = {"request": {"ids": axes, "mask": axes}}
    program = ek.export(model, (random_request(2, 8),), dynamic_shapes=shapes)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "classifier.pt2")
        torch.export.save(program, path)
        classify = ek.checked_module(torch.export.load(path))

    request = random_request(3, 20)
    prediction = classify(request)
    torch.testing.assert_close(vars(prediction), vars(model(request)))
    print("The loaded program matches the model. Labels:", prediction.label.tolist())

    for wrong in (replace(request, pooling=Pooling.FIRST), random_request(3, 200)):
        try:
            classify(wrong)
        except ek.InputError as error:
            print(f"\n{error}")


if __name__ == "__main__":
    main()
