"""How `minified-1.pickle` was made, with exportkit 3d85a92 and torch 2.13."""

import pickle
from pathlib import Path

import torch
from torch import fx, nn

import exportkit as ek

graph = fx.symbolic_trace(nn.Sequential(nn.ReLU(), nn.Tanh()))
crashes, differs = ek.raises_same_error(max), ek.differs_from_eager("eager", atol=1e-3)
result = ek.minify(graph, crashes, (torch.ones(2),))
Path(__file__).with_name("minified-1.pickle").write_bytes(pickle.dumps((result, differs)))
