"""Freeze a ResNet for any batch size, save it, and check the loaded program against the model."""

from collections import Counter

import torch
import transformers

import exportkit as ek


class Classifier(torch.nn.Module):
    """A small ResNet with random weights. `from_pretrained` gives a trained one."""

    def __init__(self):
        super().__init__()
        config = transformers.ResNetConfig(
            embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic"
        )
        self.resnet = transformers.ResNetForImageClassification(config)

    def forward(self, images):
        return self.resnet(images).logits


def count_ops(program):
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return Counter(str(node.target) for node in calls)


model = Classifier().eval()
shapes = {"images": {0: torch.export.Dim("batch", max=64)}}
program = ek.export(model, (torch.randn(2, 3, 64, 64),), dynamic_shapes=shapes)
frozen = ek.freeze(program)

before, after = count_ops(program), count_ops(frozen)
print(f"{'op':36} before  after")
for op in before | after:
    print(f"{op:36} {before[op]:6} {after[op]:6}")
print(f"{len(program.state_dict)} parameters and buffers became {len(frozen.constants)} constants")

torch.export.save(frozen, "resnet.pt2")
served = ek.checked_module(torch.export.load("resnet.pt2"))
images = torch.randn(5, 3, 64, 64)
print(f"largest difference from the model: {(served(images) - model(images)).abs().max():.1e}")
