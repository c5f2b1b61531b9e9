"""Trains a small nnU-Net on real anatomy under `fuseline run`, and times its steps with and without that.

    python benchmarks/nnunet_training.py prepare FOLDER   # a dataset, planned and preprocessed by nnU-Net
    python benchmarks/nnunet_training.py train FOLDER     # fuseline run nnUNetv2_train, for one epoch of 250 steps
    python benchmarks/nnunet_training.py predict FOLDER   # the held-out part: plain, under fuseline run, and by segment
    python benchmarks/nnunet_training.py time FOLDER      # steps with and without it, taking turns

It needs nnunetv2 and nilearn beside Fuseline, and downloads nothing. The image is the ICBM 152 (2009a) brain template
at 1 mm, which comes with nilearn, and the labels are the likeliest tissue in its grey and white matter maps. The
template is symmetric, so a hemisphere could not be held out. A coronal slab is, and cubes from the rest are the cases.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import nibabel
import numpy

DATASET_NUMBER, DATASET, TRAINER, FOLD = "501", "Dataset501_Brain", "nnUNetTrainer_1epoch", "0"
LABELS = {"background": 0, "grey matter": 1, "white matter": 2}
CUBE, HELD_OUT_SLAB, LEAST_BRAIN = 48, 2, 0.25
# The first steps compile, or let oneDNN choose its kernels.
WARM_UP_STEPS = 2

SCRIPTS = Path(sysconfig.get_path("scripts"))
FUSELINE = [sys.executable, "-m", "fuseline"]
FUSELINE_RUN = [*FUSELINE, "run"]
TRAINING = [DATASET_NUMBER, "3d_fullres", FOLD, "-tr", TRAINER, "-device", "cpu"]


def call(folder, *command, results=None, **options):
    folders = {"raw": folder / "raw", "preprocessed": folder / "preprocessed", "results": results or folder / "results"}
    environment = os.environ | {f"nnUNet_{name}": str(path) for name, path in folders.items()}
    return subprocess.run(list(map(str, command)), env=environment, check=True, **options)


def template():
    from nilearn import datasets

    image = datasets.load_mni152_template(resolution=1)
    grey = datasets.load_mni152_gm_template(resolution=1).get_fdata()
    white = datasets.load_mni152_wm_template(resolution=1).get_fdata()
    labels = numpy.argmax([1 - grey - white, grey, white], axis=0).astype(numpy.uint8)
    values = image.get_fdata().astype(numpy.float32)
    return nibabel.Nifti1Image(values, image.affine), nibabel.Nifti1Image(labels, image.affine)


def prepare(folder, _):
    image, labels = template()
    brain, raw = numpy.asarray(image.dataobj) > 0, folder / "raw" / DATASET

    def write(kind, name, box):
        for source, path in ((image, f"images{kind}/{name}_0000.nii.gz"), (labels, f"labels{kind}/{name}.nii.gz")):
            (raw / path).parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(source.slicer[box], raw / path)

    across, along, up = (
        [slice(start, start + CUBE) for start in range(indices.min(), indices.max(), CUBE) if start + CUBE <= length]
        for indices, length in zip(brain.nonzero(), brain.shape, strict=True)
    )
    write("Ts", "slab", (slice(None), along.pop(HELD_OUT_SLAB), slice(None)))
    cubes = [box for box in itertools.product(across, along, up) if brain[box].mean() >= LEAST_BRAIN]
    for number, box in enumerate(cubes):
        write("Tr", f"cube{number:02}", box)
    description = {"channel_names": {"0": "T1"}, "labels": LABELS, "numTraining": len(cubes), "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(description, indent=2))
    planning = ["-d", DATASET_NUMBER, "-c", "3d_fullres", "-np", 2, "-npfp", 2, "--verify_dataset_integrity"]
    call(folder, SCRIPTS / "nnUNetv2_plan_and_preprocess", *planning)


def train(folder, _):
    call(folder, *FUSELINE_RUN, "nnUNetv2_train", *TRAINING)


def predict(folder, _):
    def read(path):
        return numpy.asarray(nibabel.load(path / "slab.nii.gz").dataobj)

    raw, found, lines = folder / "raw" / DATASET, {}, []
    model = ["-d", DATASET_NUMBER, "-c", "3d_fullres", "-f", FOLD, "-tr", TRAINER, "-device", "cpu"]
    truth = read(raw / "labelsTs")
    theirs = [SCRIPTS / "nnUNetv2_predict", *model, "-i", raw / "imagesTs", "-o"]
    trained = folder / "results" / DATASET / f"{TRAINER}__nnUNetPlans__3d_fullres"
    ours = [*FUSELINE, "segment", "--overwrite", trained, raw / "imagesTs"]
    for name, command in {"plain": theirs, "run": [*FUSELINE_RUN, *theirs], "segment": ours}.items():
        output, start = folder / "predicted" / name, time.perf_counter()
        call(folder, *command, output)
        seconds, found[name] = time.perf_counter() - start, read(output)
        scores = (
            f"{tissue} {dice(found[name] == label, truth == label):.5f}" for tissue, label in LABELS.items() if label
        )
        differing = f"{(found[name] != found['plain']).sum()} of {truth.size:,} labels differ from plain"
        lines.append(f"{name:8} {seconds:5.0f} s   Dice: {', '.join(scores)}; {differing}")
    print(*lines, sep="\n")


def dice(found, truth):
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def time_steps(folder, options):
    seconds = {"plain": [], "fuseline": []}
    for _, (name, prefix) in itertools.product(range(options.rounds), (("plain", []), ("fuseline", FUSELINE_RUN))):
        with tempfile.TemporaryDirectory() as results:
            command = [*prefix, sys.executable, __file__, "steps", results, "--steps", options.steps]
            call(folder, *command, results=results, stdout=subprocess.DEVNULL)
            steps = json.loads((Path(results) / "steps.json").read_text())
        seconds[name] += steps[WARM_UP_STEPS:]
        print(
            f"{name:8} first step {steps[0]:5.1f} s, then {statistics.median(steps[WARM_UP_STEPS:]):.3f} s", flush=True
        )
    plain, ours = map(statistics.median, seconds.values())
    print(f"Median step: {plain:.3f} s plain, {ours:.3f} s with fuseline run, {plain / ours:.2f}× as fast")


def steps(folder, options):
    """`nnUNetv2_train` with a clock. A step lasts until the next begins, so it includes the wait for its data."""
    from nnunetv2.run.run_training import run_training_entry
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    train_step, starts = nnUNetTrainer.train_step, []

    def timed(trainer, batch):
        starts.append(time.perf_counter())
        if len(starts) > WARM_UP_STEPS + options.steps:
            (folder / "steps.json").write_text(json.dumps(numpy.diff(starts).tolist()))
            trainer.on_train_end()
            sys.exit()
        return train_step(trainer, batch)

    nnUNetTrainer.train_step, sys.argv[1:] = timed, TRAINING
    run_training_entry()


if __name__ == "__main__":
    commands = {"prepare": prepare, "train": train, "predict": predict, "time": time_steps, "steps": steps}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands, help="`steps` is one turn of `time`")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=2, help="turns that each side takes")
    parser.add_argument("--steps", type=int, default=10, help="timed steps in a turn")
    options = parser.parse_args()
    commands[options.command](options.folder.resolve(), options)
