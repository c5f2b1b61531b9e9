"""Races a training step of a concept bottleneck with CUB's 112 concepts and 200 classes against PyC's, on one thread.

    pip install pytorch-concepts==1.0.0a7

The backbone is one small layer, so that the concepts are most of the work.
"""

import argparse
from functools import partial

import torch
import torch_concepts
from torch import nn
from torch.nn import functional

from fuseline import concepts
from fuseline.tools.timing import favour_peers, race

NAMES, CLASSES = [f"attribute {number}" for number in range(112)], [f"bird {number}" for number in range(200)]
INPUTS, FEATURES = 512, 128


def backbone():
    return nn.Sequential(nn.Linear(INPUTS, FEATURES), nn.ReLU())


def pyc_model():
    annotations = torch_concepts.Annotations([*NAMES, "bird"], cardinalities=[*[1] * len(NAMES), len(CLASSES)])
    return torch_concepts.nn.ConceptBottleneckModel(
        INPUTS, annotations, ["bird"], backbone=backbone(), latent_size=FEATURES
    )


def pyc_loss(model, loss, x, labels):
    """As its own training step has it, less the logging and the metrics."""
    return loss(model(query=["concepts", "tasks"], input=x), labels)


def bare_loss(model, x, attributes, birds):
    """PyC's fastest form, which takes the logits by their places and so knows no names or missing labels."""
    logits = model(query=["concepts", "tasks"], input=x).logits.tensor
    of_concepts = functional.binary_cross_entropy_with_logits(logits[:, : len(NAMES)], attributes.float())
    return of_concepts + functional.cross_entropy(logits[:, len(NAMES) :], birds)


def stepping(model, loss):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def compare(rows, rounds):
    x, attributes = torch.randn(rows, INPUTS), torch.randint(2, (rows, len(NAMES)))
    birds, task = torch.randint(len(CLASSES), (rows,)), concepts.Categorical("bird", CLASSES)
    plated = concepts.ConceptBottleneck(backbone(), FEATURES, concepts.Plate("attributes", NAMES), task)
    apart, theirs = concepts.ConceptBottleneck(backbone(), FEATURES, NAMES, task), pyc_model()
    layers = ([layer for layer in model.modules() if isinstance(layer, nn.Linear)] for model in (plated, theirs))
    for ours, their in zip(*layers, strict=True):
        their.load_state_dict(ours.state_dict())
    by_name = {**dict(zip(NAMES, attributes.T, strict=True)), "bird": birds}
    by_type = torch_concepts.nn.ConceptLoss(binary=nn.BCEWithLogitsLoss(), categorical=nn.CrossEntropyLoss())
    columns = theirs.concept_annotations.to_concept_space()
    annotated = torch_concepts.AnnotatedTensor(torch.column_stack([attributes, birds]), columns)
    losses = {
        "Fuseline, a plate": (plated, partial(plated.loss, x, {"attributes": attributes, "bird": birds})),
        "Fuseline, a plate, labels by name": (plated, partial(plated.loss, x, by_name)),
        "Fuseline, a layer each": (apart, partial(apart.loss, x, by_name)),
        "PyC": (theirs, partial(pyc_loss, theirs, by_type, x, annotated)),
        "PyC, with PyTorch's losses": (theirs, partial(bare_loss, theirs, x, attributes, birds)),
    }
    for name in ("PyC", "PyC, with PyTorch's losses"):
        torch.testing.assert_close(losses["Fuseline, a plate"][1](), losses[name][1]())
    medians = race({name: stepping(*each) for name, each in losses.items()}, range(rounds))
    print(f"{rows} rows")
    for name, seconds in medians.items():
        print(f"  {name:<36}{seconds * 1e3:8.2f} ms{medians['PyC'] / seconds:7.2f}× as fast as PyC", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=201)
    arguments = parser.parse_args()
    favour_peers()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for rows in (32, 256):
        compare(rows, arguments.rounds)


if __name__ == "__main__":
    main()
