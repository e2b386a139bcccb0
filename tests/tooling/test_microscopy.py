"""The microscopy example gives SciPy's result by a change of import."""

import numpy as np
import pytest
import scipy.ndimage

from gpuconv import ndimage
from tests.support.adapters import assert_same
from tests.tooling.test_examples import assert_is_a_picture, example


@pytest.fixture
def microscopy():
    return example("microscopy", "skimage", "matplotlib")


def test_it_gives_scipys_result_prints_both_times_and_saves_a_picture(microscopy, tmp_path, capsys):
    theirs, ours = microscopy.main(["--output", str(tmp_path / "spots.png"), "--repeats", "1"])
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same(actual, expected)
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first.startswith("scipy.ndimage") and second.startswith("gpuconv.ndimage")
    assert " ms" in first and " ms" in second
    assert_is_a_picture(tmp_path / "spots.png")


def test_it_finds_planted_nuclei_on_a_slope(microscopy):
    centres = np.array([[20, 25], [45, 70], [70, 30]])
    nuclei = np.zeros((90, 100))
    nuclei[tuple(centres.T)] = 500_000
    image = scipy.ndimage.gaussian_filter(nuclei, 4) + np.linspace(0, 5000, 100)
    assert_same(microscopy.find_spots(ndimage, image.astype("u2"))[2], centres)
