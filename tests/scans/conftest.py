import nibabel
import numpy
import pytest
from nnunet_cases import LABELS, PLAIN, write_case, write_model

from fuseline.scans import Segmenter


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """A model's folder and a scan, which no test may change. All share their kernels."""
    model, (scan,) = write_case(PLAIN, tmp_path_factory.mktemp("plain"))
    return model, scan


@pytest.fixture(scope="session")
def segmenter(plain):
    return Segmenter.from_nnunet(plain[0])


@pytest.fixture
def model(tmp_path):
    """The same model, to be damaged."""
    return write_model(PLAIN, tmp_path)


@pytest.fixture
def assert_plain_labels():
    """Checks labels by x, y and z, or a NIfTI file of them, against nnunetv2's."""

    def check(labels):
        labels = labels if isinstance(labels, numpy.ndarray) else numpy.asarray(nibabel.load(labels).dataobj)
        with numpy.load(LABELS) as stored:
            assert labels.shape == PLAIN.shape and (labels == stored["plain"]).mean() >= 0.999

    return check
