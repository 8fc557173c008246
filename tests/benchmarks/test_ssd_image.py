import os
from pathlib import Path

import numpy as np
import pytest

from programs import BenchmarkError, ssd_image


def offered_values(path=None):
    with ssd_image.offered(path):
        file = os.environ.get("FASTDET_SSD_IMAGE")
        return file and np.array(Path(file).read_text().split(), dtype=np.float32).tolist()


def test_the_first_image_comes_from_the_option_or_the_test_data(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTDET_TEST_DATA", str(tmp_path))
    assert offered_values() is None
    boxes, scores = np.split(np.random.default_rng(0).random((2, 5, 7), np.float32), [4], axis=2)
    np.savez(tmp_path / "ssd_outputs.npz", boxes=boxes, scores=scores)
    np.savez(tmp_path / "other.npz", boxes=boxes[1:], scores=scores[1:])
    assert offered_values() == [5, 3, *boxes[0].ravel(), *scores[0].ravel()]
    assert offered_values(tmp_path / "other.npz") == [5, 3, *boxes[1].ravel(), *scores[1].ravel()]
    assert "FASTDET_SSD_IMAGE" not in os.environ


@pytest.mark.parametrize(
    "arrays",
    [
        {"boxes": np.ones((1, 5, 4))},
        {"boxes": np.ones((1, 5, 4)), "scores": np.ones((1, 6, 3))},
        {"boxes": np.ones((1, 5, 4)), "scores": np.full((1, 5, 3), np.nan)},
    ],
)
def test_a_file_of_something_else_is_named(tmp_path, arrays):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(BenchmarkError, match=r"bad\.npz must be"):
        offered_values(tmp_path / "bad.npz")
