import pytest

reading = pytest.importorskip("reading", reason="needs pycocotools", exc_type=ImportError)


def test_both_readers_open_the_same_generated_file(tmp_path):
    file = reading.write_set(tmp_path, images=59, points=3)
    assert [read(file) for read in (reading.with_fastdet, reading.with_pycocotools)] == [430, 430]
