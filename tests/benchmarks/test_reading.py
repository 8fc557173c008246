import pytest

pytest.importorskip("suites.reading", reason="needs pycocotools", exc_type=ImportError)


def test_both_readers_open_the_same_generated_file(script):
    code, out, _ = script("run.py", "reading", "whole", "--images", 59, "--points", 3, "--rounds", 1)
    assert code == 0 and "59 images, 430 boxes" in out and "| pycocotools" in out
