"""Eighteen small models, in the styles of real code, none of which exports as it is written.

`real_models.py` patches a copy of this file. Each model has its `shapes`, and `inputs(n, level)`
gives a call of size `n`. The level scales or shifts the values so that other branches run.
"""

import torch
import torch.nn.functional as F
from torch import nn


class ScoreFilter(nn.Module):
    """Detection: drop weak boxes, and keep at most the five best."""

    shapes = ("n _", "n")

    def inputs(self, n, level):
        return torch.rand(n, 4), torch.randn(n) + 4 * (level - 1)

    def forward(self, boxes, logits):
        scores = logits.sigmoid()
        keep = scores > 0.3
        boxes, scores = boxes[keep], scores[keep]
        k = min(5, len(scores))
        scores, order = scores.topk(k)
        return boxes[order], scores


class EmptyDetections(nn.Module):
    """Detection: return early if nothing passes the threshold."""

    shapes = ("n _", "n _")

    def inputs(self, n, level):
        return torch.rand(n, 4), torch.rand(n, 3) * level

    def forward(self, boxes, class_scores):
        scores, labels = class_scores.max(dim=1)
        keep = torch.nonzero(scores > 0.5).squeeze(1)
        if keep.numel() == 0:
            # Nothing was found.
            return boxes.new_zeros((0, 4)), labels.new_zeros((0,))
        boxes = boxes[keep].clamp(0, 0.9)
        return boxes, labels[keep]


class GreedyNms(nn.Module):
    """Detection: non-maximum suppression of intervals, with a growing list."""

    shapes = ("n _", "n")

    def inputs(self, n, level):
        start = torch.rand(n) * 4 * level
        return torch.stack([start, start + 1], dim=1), torch.rand(n)

    def forward(self, spans, scores):
        order = scores.argsort(descending=True)
        keep = []
        while order.numel() > 0:
            best = order[0]
            keep.append(best)
            rest = order[1:]
            left = torch.maximum(spans[rest, 0], spans[best, 0])
            right = torch.minimum(spans[rest, 1], spans[best, 1])
            order = rest[(right - left).clamp(min=0) < 0.5]
        return torch.stack(keep)


class BoxRescaler(nn.Module):
    """Detection: check the boxes, and guess their unit."""

    shapes = ("n _",)

    def inputs(self, n, level):
        return (torch.rand(n, 4) * level**5,)

    def forward(self, boxes):
        if (boxes < 0).any():
            raise ValueError("boxes must not be negative")
        largest = boxes.max()
        if largest <= 1.0:
            boxes = boxes * 640  # fractions
        elif largest <= 100.0:
            boxes = boxes * 6.4  # percent
        else:
            boxes = boxes.clamp(max=640)
        return boxes.round()


class TokenRouter(nn.Module):
    """Experts: each token goes to one, and idle experts are skipped."""

    shapes = ("n _",)

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 3)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def inputs(self, n, level):
        return (torch.randn(n, 4) * 3 * level,)

    def forward(self, x):
        weights, choice = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            mask = choice == i
            if not mask.any():
                continue
            out[mask] = expert(x[mask]) * weights[mask].unsqueeze(-1)
        return out


class TopTwoExperts(nn.Module):
    """Experts: two for each token, added up with index_add_."""

    shapes = ("n _",)

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 4)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def inputs(self, n, level):
        return (torch.randn(n, 4) * 3 * level,)

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2, dim=-1)
        out = torch.zeros_like(x)
        for i in range(len(self.experts)):
            rows, slot = torch.where(chosen == i)
            if len(rows) > 0:
                y = self.experts[i](x[rows]) * weights[rows, slot, None]
                out.index_add_(0, rows, y)
        return out


class SequenceRouter(nn.Module):
    """Experts: the whole sequence goes to the one that the gate picks."""

    shapes = ("n _",)

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def inputs(self, n, level):
        return (torch.randn(n, 4) * level,)

    def forward(self, x):
        index = int(x.mean(0)[:3].argmax())
        return x + self.experts[index](x)


class CropToLongest(nn.Module):
    """Lengths: cut the padding that every row has, and pool."""

    shapes = ("n t _", "n")

    def inputs(self, n, level):
        return torch.randn(n, n + 3, 4), torch.randint(1, min(2 + int(3 * level), n + 4), (n,))

    def forward(self, x, lengths):
        longest = int(lengths.max())
        x = x[:, :longest]
        mask = torch.arange(longest)[None, :] < lengths[:, None]
        return (x * mask.unsqueeze(-1)).sum(1) / lengths.unsqueeze(-1)


class LastStates(nn.Module):
    """Lengths: pool each row over its own length, in a loop over the batch."""

    shapes = ("n t _", "n")

    def inputs(self, n, level):
        return torch.randn(n, n + 3, 4) * level, torch.randint(1, n + 4, (n,))

    def forward(self, x, lengths):
        pooled = []
        for i in range(len(x)):
            n = int(lengths[i])
            pooled.append(x[i, :n].mean(0))
        return torch.stack(pooled)


class TrimSilence(nn.Module):
    """Lengths: cut a waveform after its last loud sample, and normalize it."""

    shapes = ("n",)

    def inputs(self, n, level):
        return (torch.randn(4 * n) * level,)

    def forward(self, wave):
        peak = float(wave.abs().max())
        if peak > 1.0:
            wave = wave / peak
        loud = (wave.abs() > 0.2).long()
        end = int((loud * torch.arange(len(wave))).max()) + 1
        return wave[:end]


class EarlyExit(nn.Module):
    """Early exit: return from the first head that is confident."""

    shapes = ("n _",)

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.heads = nn.ModuleList(nn.Linear(4, 3) for _ in range(3))

    def inputs(self, n, level):
        return (torch.randn(n, 4) * level**3,)

    def forward(self, x):
        for layer, head in zip(self.layers, self.heads, strict=True):
            x = x + F.relu(layer(x))
            logits = head(x)
            if logits.softmax(-1).amax(-1).mean() > 0.7:
                return logits
        return logits * 0.5


class AdaptiveDepth(nn.Module):
    """Early exit: stop once enough halting probability has built up."""

    shapes = ("n _",)

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def inputs(self, n, level):
        return (torch.randn(n, 4) + 2 * (level - 1),)

    def forward(self, x):
        halted = x.new_zeros(())
        for block in self.blocks:
            x = x + 0.1 * torch.tanh(block(x))
            halted += x.mean().sigmoid()
            if halted > 0.99:
                break
        return x, halted


class Recurrence(nn.Module):
    """A recurrence: a GRU cell over time, with every state kept."""

    shapes = ("n t _",)

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 5)

    def inputs(self, n, level):
        return (torch.randn(n, n + 2, 4) * level,)

    def forward(self, x):
        h = x.new_zeros(x.size(0), 5)
        outputs = []
        for t in range(x.size(1)):
            h = self.cell(x[:, t], h)
            outputs.append(h)
        return torch.stack(outputs, dim=1), h


class LeakyNeuron(nn.Module):
    """A recurrence: integrate the frames, and reset after each spike."""

    shapes = ("t _",)

    def inputs(self, n, level):
        return (torch.rand(n, 4) * level,)

    def forward(self, frames):
        potential = torch.zeros(4)
        spikes = torch.zeros(())
        for frame in frames:
            potential = 0.9 * potential + frame
            if potential.max() > 1.5:
                spikes = spikes + 1
                potential = torch.zeros_like(potential)
        return potential, spikes


class Sinkhorn(nn.Module):
    """Iteration to a tolerance, with a limit on the number of rounds."""

    shapes = ("n n",)

    def inputs(self, n, level):
        return (torch.rand(n, n) * level,)

    def forward(self, cost):
        plan = torch.exp(-cost)
        error = float("inf")
        rounds = 0
        while error > 1e-3 and rounds < 50:
            plan = plan / plan.sum(1, keepdim=True)
            plan = plan / plan.sum(0, keepdim=True)
            error = (plan.sum(1) - 1).abs().max()
            rounds += 1
        return plan


class FixedPoint(nn.Module):
    """Iteration to a tolerance, as in a deep equilibrium layer."""

    shapes = ("n _",)

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.max_iter, self.tol = 40, 1e-3

    def inputs(self, n, level):
        return (torch.randn(n, 4) * level,)

    def forward(self, x):
        z = torch.zeros_like(x)
        for _ in range(self.max_iter):
            z_next = torch.tanh(0.5 * self.linear(z) + x)
            change = (z_next - z).norm().item()
            z = z_next
            if change < self.tol:
                break
        return z


class BeamPruner(nn.Module):
    """Beam search: drop the hypotheses far below the best, then cap their number."""

    shapes = ("n", "n _")

    def inputs(self, n, level):
        return torch.randn(n) * level**2, torch.randn(n, 3).mul(level**2).log_softmax(-1)

    def forward(self, beam_scores, log_probs):
        scores = (beam_scores[:, None] + log_probs).flatten()
        alive = (scores > scores.max() - 2.0).nonzero()[:, 0]
        scores = scores[alive]
        if scores.shape[0] > 4:
            scores, best = scores.topk(4)
            alive = alive[best]
        return scores, alive // 3, alive % 3


@torch.library.custom_op("zoo::frame_energy", mutates_args=())
def frame_energy(frames: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy((frames.numpy() ** 2).sum(-1))


@torch.library.custom_op("zoo::compress", mutates_args=())
def compress(frames: torch.Tensor, ratio: float) -> torch.Tensor:
    return frames.sign() * frames.abs() ** ratio


class Compressor(nn.Module):
    """Custom ops without fake kernels, one of them in a branch that the example skips."""

    shapes = ("n _",)

    def inputs(self, n, level):
        return (torch.randn(n, 4) * level,)

    def forward(self, frames):
        energy = frame_energy(frames)
        if energy.mean() > 12:
            frames = compress(frames, 0.5)
        return frames, energy
