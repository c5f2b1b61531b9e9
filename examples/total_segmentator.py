"""TotalSegmentator's command, with its models run by Fuseline: `python total_segmentator.py -i ct.nii.gz -o out`."""

from pathlib import Path

from totalsegmentator.config import setup_nnunet

from fuseline.scans import Segmenter


def main():
    # nnU-Net reads from the environment where its models are, as soon as it is imported.
    setup_nnunet()
    from nnunetv2.utilities.file_path_utilities import get_output_folder
    from totalsegmentator import nnunet
    from totalsegmentator.bin import TotalSegmentator

    original = nnunet.nnUNetv2_predict

    def predict(source, target, task, configuration, folds, trainer, mirror, *others, **options):
        if options.get("save_probabilities_path"):
            return original(source, target, task, configuration, folds, trainer, mirror, *others, **options)
        folder = get_output_folder(task, trainer, options["plans"], configuration)
        segmenter = Segmenter.from_nnunet(folder, folds, mirror, options["step_size"], postprocess=False)
        for scan in Path(source).glob("*_0000.nii.gz"):
            segmenter.segment_file(scan, Path(target, scan.name.replace("_0000.", ".")))
        return None

    nnunet.nnUNetv2_predict = predict
    TotalSegmentator.main()


if __name__ == "__main__":
    main()
