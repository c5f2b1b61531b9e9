"""Reproduces Table 1 of Espinosa Zarlenga et al., "Concept Embedding Models" (NeurIPS 2022), with the paper's recipe.

A linear head on concepts' probabilities cannot solve XOR or Dot; one on their embeddings can. The data follow the
authors' code, which differs from their text in the task of Trigonometry.
"""

import argparse
import copy
import statistics
from functools import partial

import torch
from torch import nn

from fuseline import concepts

SAMPLES, WIDTH, BATCH, EPOCHS, PATIENCE = 3000, 128, 256, 500, 15


def xor():
    x = torch.rand(SAMPLES, 2)
    return x, x > 0.5, (x[:, 0] > 0.5) ^ (x[:, 1] > 0.5)


def trigonometry():
    u = 2 * torch.randn(SAMPLES, 3)
    return torch.cat([u.sin() + u, u.cos() + u, u.square().sum(1, keepdim=True)], 1), u > 0, u.sum(1) > 1


def dot():
    a, b = 2 * torch.randn(2, SAMPLES, 2)
    return torch.cat([a + b, a - b], 1), torch.stack([a.sum(1) > 0, b.sum(1) < 0], 1), (a * b).sum(1) > 0


def hybrid(backbone, features, names, task):
    return concepts.ConceptBottleneck(backbone, features, names, task, residual=len(names) * (WIDTH - 1))


DATA = {"XOR": xor, "Trigonometry": trigonometry, "Dot": dot}
MODELS = {
    "CBM": concepts.ConceptBottleneck,
    "Hybrid": hybrid,
    "CEM": partial(concepts.ConceptEmbeddingModel, size=WIDTH),
}


def accuracy(data, build, seed, epochs=EPOCHS):
    """On the test split, in percent, of the weights that did best on the validation split."""
    torch.manual_seed(seed)
    x, truths, task = data()
    names = [f"c{column}" for column in range(truths.shape[1])]
    labels = {**dict(zip(names, truths.T, strict=True)), "task": task}

    def take(rows):
        return x[rows], {name: label[rows] for name, label in labels.items()}

    training, validation, test = torch.arange(SAMPLES).tensor_split([SAMPLES * 7 // 10, SAMPLES * 8 // 10])
    backbone = nn.Sequential(nn.Linear(x.shape[1], WIDTH), nn.LeakyReLU(), nn.Linear(WIDTH, WIDTH), nn.LeakyReLU())
    model = build(backbone, WIDTH, names, "task")
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=4e-5, fused=True)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=10)
    best_loss, best_epoch, best_weights = float("inf"), 0, None
    for epoch in range(epochs):
        model.train()
        for rows in training[torch.randperm(len(training))].split(BATCH):
            optimizer.zero_grad()
            model.loss(*take(rows)).backward()
            optimizer.step()
        with torch.no_grad():
            loss = model.eval().loss(*take(validation)).item()
        schedule.step(loss)
        if loss < best_loss:
            best_loss, best_epoch, best_weights = loss, epoch, copy.deepcopy(model.state_dict())
        elif epoch - best_epoch >= PATIENCE:
            break
    model.load_state_dict(best_weights)
    inputs, answers = take(test)
    return 100 * concepts.score(model(inputs), answers)["task"].accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    for title, data in DATA.items():
        for name in arguments.models:
            scores = [accuracy(data, MODELS[name], seed) for seed in range(arguments.seeds)]
            print(
                f"{title:<13}{name:<7}{statistics.fmean(scores):6.2f}  ({min(scores):.2f} to {max(scores):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
