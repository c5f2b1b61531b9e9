"""`fuseline segment` on folders."""

import json
import random
import shutil
import subprocess
import sys
import time

import nibabel
import numpy
import pytest
from typer.testing import CliRunner

from fuseline.cli import application
from fuseline.scans.names import cases_in
from fuseline.settings import read_rank


def segment(*arguments, **environment):
    return CliRunner().invoke(application, ["segment", *map(str, arguments)], env=environment, catch_exceptions=False)


def statuses(result):
    return {scan["name"]: scan["status"] for scan in json.loads(result.stdout)["scans"]}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.fixture
def scans(plain, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    for name in ("a_0000.nii.gz", "B.NII.GZ", "c_0007.nii.gz", "._B.NII.GZ", "notes.txt"):
        shutil.copy(plain[1], folder / name)
    return folder


def test_one_scan_gets_its_volumes_and_a_preview(model, plain, tmp_path, assert_plain_labels):
    (model / "dataset.json").write_text((model / "dataset.json").read_text().replace("organ 1", "[red]\\u001b"))
    (output := tmp_path / "labels.nii.gz").touch()
    result = segment(model, plain[1], output, "--preview", "--folds", "0", "--no-mirror")
    assert result.exit_code == 0 and (tmp_path / "labels.png").read_bytes().startswith(b"\x89PNG")
    assert_plain_labels(output)
    (scan,) = json.loads(segment(model, plain[1], tmp_path / "new", "--json").stdout)["scans"]
    assert scan["output"] == str(tmp_path / "new" / "scan.nii.gz")
    assert ["[red]\\x1b", f"{scan['volumes_ml']['[red]' + chr(27)]:.3f}"] in map(str.split, result.stdout.splitlines())


def test_a_bad_scan_is_named_and_a_second_run_does_what_is_left(plain, scans, tmp_path, assert_plain_labels):
    (scans / "bad.nrrd").write_text("nothing")
    result = segment(plain[0], scans, results := tmp_path / "results", "--json")
    assert result.exit_code == 1 and "1 of 4 scans failed: bad" in result.stderr and " left" in result.stderr
    assert sorted(first := contents(results)) == ["B.nii.gz", "a.nii.gz", "c_0007.nii.gz"]
    assert_plain_labels(results / "c_0007.nii.gz")
    (scans / "bad.nrrd").unlink()
    (results / "a.nii.gz").unlink()
    again = segment(plain[0], scans, results, "--json")
    assert again.exit_code == 0 and statuses(again) == {"a": "segmented", "B": "skipped", "c_0007": "skipped"}
    assert contents(results) == first
    assert len({str(scan["volumes_ml"]) for scan in json.loads(again.stdout)["scans"]}) == 1


def test_results_of_another_scan_or_setting_are_made_anew_and_foreign_files_stay(plain, scans, tmp_path):
    def run(*options):
        return statuses(segment(plain[0], scans, tmp_path / "results", "--json", *options))

    run()
    with (scans / "B.NII.GZ").open("r+b") as file:
        file.seek(4)
        file.write(b"time")
    shutil.copy(plain[1], truth := tmp_path / "results" / "a.nii.gz")
    assert run() == {"a": "failed", "B": "segmented", "c_0007": "skipped"}
    assert truth.read_bytes() == plain[1].read_bytes()
    for options in ["--overwrite"], ["--preview"], ["--step", "0.9"]:
        assert set(run(*options).values()) == {"segmented"}


def test_a_scan_that_is_named_as_the_result_stays(plain, scans, tmp_path):
    first, second = scans / "a_0000.nii.gz", scans / "B.NII.GZ"
    result = segment(plain[0], first, second)
    assert result.exit_code == 1 and "--overwrite" in result.stderr and second.read_bytes() == first.read_bytes()
    for options in ["--overwrite"], []:
        assert statuses(segment(plain[0], first, second, "--json", *options)) == {"a": "segmented"}


def test_what_is_no_scan_to_us_is_named(plain, scans, tmp_path):
    (scans / "patient" / "series").mkdir(parents=True)
    (scans / "results").mkdir()
    (scans / "d.MHD").touch()
    nibabel.save(nibabel.Nifti1Image(numpy.ones((30, 30), "i2"), numpy.eye(4)), scans / "flat.nii")
    errors = segment(plain[0], scans, scans / "results").stderr
    assert "not segmented: d.MHD, patient." in errors and "flat.nii is a picture with two axes" in errors


def test_ranks_share_out_the_scans(plain, scans, tmp_path):
    shares = [
        statuses(segment(plain[0], scans, tmp_path / "results", "--json", **environment))
        for environment in ({"RANK": "0", "WORLD_SIZE": "2"}, {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"})
    ]
    assert shares == [{"B": "segmented", "c_0007": "segmented"}, {"a": "segmented"}]


def test_a_bad_scan_does_not_make_torchrun_end_the_other_ranks(plain, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for number in range(10):
        (scans / f"{number}a.nii.gz").touch()
        shutil.copy(plain[1], scans / f"{number}b.nii.gz")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["--nproc-per-node", "2", "-m", "fuseline", "segment", plain[0], scans, tmp_path / "results"]
    result = subprocess.run([*torchrun, *command], capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 1 and "10 of 10 scans failed" in result.stderr
    assert len(contents(tmp_path / "results")) == 10


def test_a_new_folder_may_have_a_number_with_a_dot_in_its_name(plain, tmp_path, assert_plain_labels):
    assert segment(*plain, tmp_path / "step_0.5").exit_code == 0
    assert_plain_labels(tmp_path / "step_0.5" / "scan.nii.gz")


def test_a_batch_script_is_one_process_until_it_calls_srun(monkeypatch):
    for name, value in {"ENVIRONMENT": "BATCH", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}.items():
        monkeypatch.setenv(name, value)
    assert read_rank() == (0, 1)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    assert read_rank() == (0, 3)


def test_numbers_are_channels_only_from_zero_on(tmp_path):
    for name in ("Ab_0000.nii", "aB_0001.MHA", "p_0001.nii", "p_0002.nii", "p_0003_0000.nrrd"):
        (tmp_path / name).touch()
    assert {case.name: len(case.paths) for case in cases_in(tmp_path)} == {
        "Ab": 2,
        "p_0001": 1,
        "p_0002": 1,
        "p_0003": 1,
    }


def test_what_concerns_all_scans_stops_the_command(plain, scans, tmp_path):
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        ((scans, scans), "would overwrite the inputs"),
        ((scans, scans / "new" / ".."), "would overwrite the inputs"),
        ((scans, tmp_path / "a.nii"), "must be a folder"),
        ((plain[1], tmp_path / "a.txt"), "no known format"),
        ((scans / "B.NII.GZ", scans / "B.NII.GZ"), "would overwrite the input"),
        ((tmp_path / "empty", tmp_path / "out"), "holds no scans"),
        ((tmp_path / "none.nii", tmp_path / "out"), "there is no scan"),
        ((scans, tmp_path / "out", "--folds", "0,4"), "fold 4 is missing"),
    ]:
        result = segment(plain[0], *arguments)
        assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_scans_that_would_share_a_result_are_refused(plain, scans, tmp_path):
    shutil.copy(plain[1], scans / "a.nii.gz")
    result = segment(plain[0], scans, tmp_path / "results")
    assert result.stderr.count("shares the name 'a'") == 2 and not (tmp_path / "results" / "a.nii.gz").exists()


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_a_killed_run_leaves_whole_results_and_resumes_without_pytorch(kills, plain, scans, tmp_path):
    for number in range(3 * kills):
        shutil.copy(plain[1], scans / f"scan{number}.nii.gz")
    segment(plain[0], scans, tmp_path / "whole", "--preview")
    expected, moments, results = contents(tmp_path / "whole"), random.Random(0), tmp_path / "results"
    program = "import sys; sys.modules['torch'] = None; from fuseline.cli import main; main()"
    command = [sys.executable, "-c", program, "segment", plain[0], scans, results, "--preview"]
    for _ in range(kills):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            any("wrote" in line for line in process.stderr)
            time.sleep(moments.uniform(0, 0.1))
            process.kill()
        assert contents(results).items() <= expected.items() and contents(results)
    subprocess.run(command, check=True, capture_output=True)
    assert contents(results) == expected
