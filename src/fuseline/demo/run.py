"""The whole demo: train, read one nodule, correct it, score the corrections, and time a step."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fuseline import concepts
from fuseline.concepts.curves import InterventionCurve
from fuseline.demo import BATCH, EPOCHS
from fuseline.demo.network import nodule_model
from fuseline.demo.nodules import SUSPICIOUS, Nodules
from fuseline.demo.training import Progress, make_optimizer, resume, time_steps, train
from fuseline.frontends.pytorch.in_place import compile
from fuseline.tools.timing import Track

POLICIES = ("information", "random")


@dataclass(frozen=True)
class Options:
    epochs: int | None = None
    """In all. By default `EPOCHS`, or as many as the resumed run was to have."""
    seed: int = 0
    nodule: int = 0
    save: Path | None = None
    resume: Path | None = None


@dataclass(frozen=True)
class Reading:
    concept: str
    predicted: str | None
    probability: float
    rated: str
    risk_if_corrected: float


@dataclass(frozen=True)
class Case:
    """One nodule as the model reads it, beside its radiologist."""

    nodule: int
    rated_suspicious: bool
    risk: float
    risk_if_all_corrected: float
    ask_first: str
    readings: list[Reading]


@dataclass(frozen=True)
class DemoResult:
    training_nodules: int
    held_out_nodules: int
    case: Case
    curve: InterventionCurve
    step_seconds: dict[str, float]


def run_demo(training: Nodules, held_out: Nodules, options: Options, track: Track) -> DemoResult:
    torch.manual_seed(options.seed)
    model = nodule_model()
    compile(model.backbone)
    optimizer = make_optimizer(model)
    progress = resume(options.resume, model, optimizer) if options.resume else Progress(EPOCHS)
    progress.epochs = options.epochs or progress.epochs
    train(model, optimizer, training, progress, options.save, track)

    model.eval()
    chunks = track(torch.arange(len(held_out)).split(BATCH), "Scoring held-out patients")
    volumes = (held_out[rows].volumes() for rows in chunks)
    # So that random corrections are the same whether the model was trained just now or loaded.
    torch.manual_seed(options.seed)
    curve = concepts.intervention_curve(model, volumes, held_out.labels, policies=POLICIES, metric="auc")
    # One nodule is not worth tracing the model for another batch size.
    with torch.compiler.set_stance("force_eager"):
        case = read_case(model, held_out, options.nodule)
    seconds = time_steps(model, training[torch.arange(BATCH)], track)
    return DemoResult(len(training), len(held_out), case, curve, seconds)


@torch.no_grad()
def read_case(model: concepts.ConceptModel, nodules: Nodules, row: int) -> Case:
    nodule = nodules[torch.tensor([row])]
    x = nodule.volumes()
    rated = {name: model.network.states(name)[nodule.labels[name]] for name in model.concepts}

    def risk(do: dict[str, str]) -> float:
        return float(model(x, do).probability(SUSPICIOUS.name, "yes"))

    answer = model(x)
    readings = [
        Reading(name, answer.likeliest(name)[0], float(answer[name].max()), state, risk({name: state}))
        for name, state in rated.items()
    ]
    ((first,),) = concepts.intervene(model, x, rated, budget=1, policy="information").corrected
    return Case(row, bool(nodule.labels[SUSPICIOUS.name]), risk({}), risk(rated), first, readings)
