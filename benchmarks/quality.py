"""Measure the training loss in each number format.

    python -m benchmarks.quality FASHION_MNIST_DIRECTORY [TASK ...]

The language model is trained on the bytes of the help texts that ship with Python.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.timing import print_header, print_row
from talweg import optim
from talweg.lab.comparison.idx import load_mnist_directory

SEEDS = (0, 1, 2)
CONTEXT_LENGTH = 32
FORMATS = {  # the optimizer class, the weight dtype and the optimizer options
    "float32, torch": (torch.optim.AdamW, torch.float32, {"fused": True}),
    "bfloat16 weights, torch": (torch.optim.AdamW, torch.bfloat16, {}),
    "bfloat16 weights": (optim.AdamW, torch.bfloat16, {}),
    "bfloat16 state": (optim.AdamW, torch.float32, {"state_dtype": torch.bfloat16}),
    "8-bit state": (optim.AdamW, torch.float32, {"state_dtype": "8bit"}),
    "bfloat16 weights, 8-bit state": (optim.AdamW, torch.bfloat16, {"state_dtype": "8bit"}),
    "master weights": (optim.AdamW, torch.bfloat16, {"master_weights": True}),
}


class ImageClassifier(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, pixels):
        return super().forward(pixels.to(self[0].weight.dtype))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.token_embedding = nn.Embedding(256, 64)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(CONTEXT_LENGTH, 64))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256))

    def forward(self, tokens):
        hidden = self.token_embedding(tokens) + self.position_embedding
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT_LENGTH, dtype=hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


class Task(NamedTuple):
    model_class: type
    data: tuple
    lr: float
    batch_size: int
    step_count: int
    evaluation_stride: int = 1


def measure_final_loss(task, number_format, seed):
    optimizer_class, dtype, options = number_format
    inputs, targets = task.data
    torch.manual_seed(seed)
    model = task.model_class().to(dtype)
    optimizer = optimizer_class(model.parameters(), lr=task.lr, **options)

    def compute_loss(indices):
        logits = model(inputs[indices]).float()
        return cross_entropy(logits.flatten(0, -2), targets[indices].flatten())

    for indices in torch.randint(len(inputs), (task.step_count, task.batch_size)):
        optimizer.zero_grad()
        compute_loss(indices).backward()
        optimizer.step()
    with torch.no_grad():
        return compute_loss(slice(None, None, task.evaluation_stride)).item()


def load_tasks(directory):
    pixels, labels = map(torch.tensor, load_mnist_directory(Path(directory))[0])
    images = pixels.flatten(1) / 255, labels.long()
    text = "".join(topics.values()).encode()
    windows = torch.tensor(list(text)).unfold(0, CONTEXT_LENGTH + 1, 1)
    sequences = windows[:, :-1], windows[:, 1:]
    return {
        "images-1e-3": Task(ImageClassifier, images, lr=1e-3, batch_size=128, step_count=2000),
        "images-1e-5": Task(ImageClassifier, images, lr=1e-5, batch_size=128, step_count=2000),
        "language": Task(
            LanguageModel, sequences, lr=1e-3, batch_size=16, step_count=1000, evaluation_stride=128
        ),
    }


def main(directory, *task_names):
    tasks = load_tasks(directory)
    task_names = task_names or list(tasks)
    print_header(f"mean of {len(SEEDS)} seeds", *task_names)
    reference_losses = {}  # those of the first format
    for label, number_format in FORMATS.items():
        cells = []
        for name in task_names:
            loss = mean(measure_final_loss(tasks[name], number_format, seed) for seed in SEEDS)
            reference_loss = reference_losses.setdefault(name, loss)
            cells.append(f"{loss:.4f} ({loss / reference_loss - 1:+.1%})")
        print_row(label, *cells)


if __name__ == "__main__":
    main(*sys.argv[1:])
