"""The `resnet20` recipe in Brevitas and in plain PyTorch, as a process that answers one JSON line with another.

It runs in a Python of its own, and imports nothing of ours. Its argument is an .npz file of weights and pictures.
"""

import importlib.metadata
import itertools
import json
import os
import sys
import time

import numpy as np
import torch
from brevitas import nn as qnn
from brevitas.quant import SignedBinaryActPerTensorConst, SignedBinaryWeightPerTensorConst
from torch import nn
from torch.nn import functional

BATCH, WIDTHS = 64, (16,) * 7 + (32,) * 6 + (64,) * 6


class ApproxSign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.ones_like(x).copysign_(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].abs().mul_(-2).add_(2).clamp_min_(0).mul_(gradient)


class SignConv(nn.Conv2d):
    def forward(self, x):
        signs = torch.ones_like(self.weight).copysign_(self.weight.detach())
        return self._conv_forward(x, signs + (self.weight - self.weight.detach()), None)


def _same_padding(x, stride):
    """With a stride of 2, Flax's "SAME" pads only the end."""
    return functional.pad(x, (0, 1, 0, 1)) if stride > 1 else x


class Block(nn.Module):
    def __init__(self, inputs, outputs, in_brevitas):
        super().__init__()
        self.stride = outputs // inputs
        shape = dict(kernel_size=3, stride=self.stride, padding=2 - self.stride, bias=False)
        if in_brevitas:
            self.sign = qnn.QuantIdentity(act_quant=SignedBinaryActPerTensorConst)
            quantizer = dict(weight_quant=SignedBinaryWeightPerTensorConst, weight_scaling_const=1.0)
            self.conv = qnn.QuantConv2d(inputs, outputs, **shape, **quantizer)
        else:
            self.sign, self.conv = ApproxSign.apply, SignConv(inputs, outputs, **shape)
        self.norm, self.prelu = nn.BatchNorm2d(outputs), nn.PReLU(outputs)
        self.offset, self.threshold, self.shift = (
            nn.Parameter(torch.zeros(1, width, 1, 1)) for width in (inputs, outputs, outputs)
        )

    def forward(self, x):
        skipped = functional.avg_pool2d(x, 2).repeat(1, 2, 1, 1) if self.stride > 1 else x
        y = self.norm(self.conv(_same_padding(self.sign(x - self.offset), self.stride))) + skipped
        return self.prelu(y - self.threshold) + self.shift


class Trainer:
    """The net, with the weights in `arrays`, and Adam on a cosine schedule."""

    def __init__(self, arrays, in_brevitas, rate, steps):
        self.stride = int(arrays["stem_stride"])
        self.blocks = [Block(*pair, in_brevitas) for pair in itertools.pairwise(WIDTHS)]
        stem = nn.Conv2d(3, 16, 3, self.stride, 2 - self.stride, bias=False)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10)
        self.model = nn.Sequential(stem, nn.BatchNorm2d(16), *self.blocks, *head)
        self.kernels = [block.conv.weight for block in self.blocks]
        with torch.no_grad():
            for index, weight in enumerate([stem.weight, *self.kernels]):
                weight.copy_(torch.tensor(arrays[f"kernel {index}"]).permute(3, 2, 0, 1))
            head[-1].weight.copy_(torch.tensor(arrays["head"]).T)
            head[-1].bias.zero_()
            for block in self.blocks:
                block.norm.weight.fill_(float(arrays["gain"]))
        self.model.to(memory_format=torch.channels_last)
        others = [p for p in self.model.parameters() if not any(p is kernel for kernel in self.kernels)]
        self.adam = torch.optim.Adam([{"params": self.kernels, "lr": rate}, {"params": others}], 0.01, fused=True)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.adam, steps)

    def logits(self, pictures):
        return self.model(_same_padding(torch.from_numpy(pictures).permute(0, 3, 1, 2), self.stride))

    def step(self, pictures, labels):
        loss = functional.cross_entropy(self.logits(pictures), torch.from_numpy(labels).long())
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        self.schedule.step()
        for kernel in self.kernels:
            kernel.data.clamp_(-1, 1)
        return loss.item()

    @torch.no_grad()
    def accuracy(self, calibration, pictures, labels):
        for module in self.model.modules():
            module.momentum = 1.0
        self.logits(calibration)
        self.model.eval()
        found = [self.logits(pictures[i : i + 100]).argmax(1).numpy() for i in range(0, len(labels), 100)]
        return round(100 * float((np.concatenate(found) == labels).mean()), 2)


def _flipped_and_cropped(pictures, random):
    padded = np.pad(pictures, ((0, 0), (4, 4), (4, 4), (0, 0)))
    corners, directions = random.integers(0, 9, (len(pictures), 2)), random.choice([-1, 1], len(pictures))
    return np.stack(
        [x[i : i + 32, j : j + 32][:, ::d] for x, (i, j), d in zip(padded, corners, directions, strict=True)]
    )


def _first_logits(arrays, name):
    trainer = Trainer(arrays, name == "Brevitas", 0.01, 1)
    trainer.model.double()
    return trainer.logits(arrays["pictures"][:4].astype(float)).tolist()


def train(arrays, rate, seed, steps):
    """A run in Brevitas, in the form of `_training.train`'s result."""
    trainer, random = Trainer(arrays, True, rate, steps), np.random.default_rng(seed)
    pictures, labels, start = arrays["pictures"], arrays["labels"], time.process_time()
    order = np.concatenate([random.permutation(len(labels)) for _ in range(-(-steps * BATCH // len(labels)))])
    for rows in order[: steps * BATCH].reshape(steps, BATCH):
        trainer.step(_flipped_and_cropped(pictures[rows], random), labels[rows])
    seconds = round(time.process_time() - start, 1)
    return {"curve": [[steps, seconds, trainer.accuracy(pictures[:500], arrays["held"], arrays["held_labels"])]]}


if __name__ == "__main__":
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    stored = dict(np.load(sys.argv[1]))
    trainers = {name: Trainer(stored, name == "Brevitas", 0.01, 10_000) for name in ("Brevitas", "PyTorch")}
    answers = {
        "versions": lambda: ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "brevitas")),
        "logits": lambda name: _first_logits(stored, name),
        "step": lambda name: trainers[name].step(stored["pictures"][:BATCH], stored["labels"][:BATCH]),
        "train": lambda *settings: train(stored, *settings),
    }
    for name, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(answers[name](*arguments)), flush=True)
