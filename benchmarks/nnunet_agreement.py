"""Compares our labels with nnunetv2's on small generated models: `python benchmarks/nnunet_agreement.py [COUNT]`.

It takes the tests' cases, whose labels `--store` writes for them, and then so many random ones. It needs nnunetv2.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import warnings
from pathlib import Path

import nibabel
import numpy
import torch
from nnunetv2.inference import predict_from_raw_data
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerBN import nnUNetTrainerBN
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot

from fuseline.scans import Segmenter

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import nnunet_cases

LEAST_AGREEMENT = 0.999

# nnunetv2's own search imports every trainer, and with them timm.
TRAINERS = {trainer.__name__: trainer for trainer in (nnUNetTrainer, nnUNetTrainerBN)}
predict_from_raw_data.recursive_find_trainer_class_by_name = TRAINERS.get


def predict(case: nnunet_cases.Case, model: Path, images: list[Path], earlier: Path | None) -> Path:
    """The steps of nnUNetv2_predict, without its worker processes."""
    predictor = nnUNetPredictor(case.step, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), None)
    plans, configuration, dataset = predictor.plans_manager, predictor.configuration_manager, predictor.dataset_json
    files = list(map(str, images)), earlier and str(earlier)
    data, labels, properties = configuration.preprocessor_class(False).run_case(*files, plans, configuration, dataset)
    if earlier:
        foreground = predictor.label_manager.foreground_labels
        data = numpy.vstack([data, convert_labelmap_to_one_hot(labels[0], foreground, data.dtype)])
    logits = predictor.predict_logits_from_preprocessed_data(torch.from_numpy(data))
    export_prediction_from_logits(logits, properties, configuration, plans, dataset, str(model / "labels"))
    return model / "labels.nii.gz"


def compare(case: nnunet_cases.Case, folder: Path) -> tuple[numpy.ndarray, numpy.ndarray]:
    model, images = nnunet_cases.write_case(case, folder)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        earlier = predict(case, next(folder.glob("*__low")), images, None) if case.cascade else None
        theirs = numpy.asarray(nibabel.load(predict(case, model, images, earlier)).dataobj)
    for labels in case.postprocessing:
        theirs = remove_all_but_largest_component_from_segmentation(theirs, labels)
    Segmenter.from_nnunet(model, step=case.step).segment_file(images, folder / "ours.nii.gz")
    return numpy.asarray(nibabel.load(folder / "ours.nii.gz").dataobj), theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=60)
    parser.add_argument("--first", type=int, default=100, help="the first random case's seed")
    parser.add_argument("--store", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    stored, agreements = {}, []
    for name, case in (nnunet_cases.CASES | {f"seed {seed}": nnunet_cases.random_case(seed) for seed in seeds}).items():
        with tempfile.TemporaryDirectory() as folder:
            ours, stored[name] = compare(case, Path(folder))
        agreements.append((ours == stored[name]).mean())
        differing, labels = (ours != stored[name]).sum(), len(numpy.unique(stored[name]))
        remark = f"\n    {case}" if agreements[-1] < LEAST_AGREEMENT else ""
        print(f"{name}: {differing} of {ours.size} voxels differ, among {labels} labels{remark}", flush=True)
        if options.store and len(stored) == len(nnunet_cases.CASES):
            numpy.savez_compressed(nnunet_cases.LABELS, **stored)
    print(
        f"{agreements.count(1)} of {len(agreements)} are equal throughout; the least agreement is {min(agreements):.4%}"
    )
    sys.exit(int(min(agreements) < LEAST_AGREEMENT))


if __name__ == "__main__":
    main()
