import pytest

import publish
from fastdet.errors import FastdetError
from harness import charts
from harness.results import load, save
from tests.benchmarks.results import result_of

REPAIR = "run python benchmarks/publish.py"


def test_the_docs_tables_are_those_of_the_committed_results():
    pages = publish.pages(publish.ROOT)
    assert {"README.md", "benchmarks.md"} <= {page.name for page in pages}
    assert [page.name for page, text in pages.items() if page.read_text("utf-8") != text] == [], REPAIR


def test_the_charts_are_those_of_the_committed_results():
    pictures = publish.op_charts(publish.committed(publish.ROOT), publish.ROOT)
    assert pictures and all(charts.is_current(shown, path) for path, shown in pictures.items()), REPAIR
    assert set(publish.ROOT.glob("docs/images/ops*")) == set(pictures)
    assert charts.is_current(publish.summary(publish.committed(publish.ROOT)), publish.ROOT / publish.SUMMARY), REPAIR


def test_every_committed_result_says_where_it_came_from():
    assert [result.key for result in publish.committed(publish.ROOT) if not (result.device and result.commit)] == []


def test_a_new_devices_file_reaches_the_tables_the_chart_and_the_headline(tmp_path):
    (tmp_path / "docs/images").mkdir(parents=True)
    (readme := tmp_path / "README.md").write_text("Before\n<!-- results: headline -->\nstale\n<!-- end -->\nAfter")
    (page := tmp_path / "docs/a.md").write_text("<!-- results: ops cuda -->\n<!-- end -->")
    gpu = {"device": "A GPU", "device_type": "cuda"}
    nms = result_of(("fastdet", "", 2), ("torchvision", "", 40), ("eager", "", 3), ("copy", "", 1), **gpu)
    ends = [
        result_of(("fastdet", "", 1), ("eager", "", 4), suite="fps", case="afe-ssd300-batch-1", **gpu),
        result_of(("fastdet", "", 2), ("onnxruntime", "", 6), suite="detectors", case="afe-ssd300", **gpu),
    ]
    save([nms, *ends], tmp_path / "sent")
    save([result_of(**gpu)], tmp_path / "failed")
    publish.publish([tmp_path / "sent/a-gpu.jsonl", tmp_path / "failed/a-gpu.jsonl"], tmp_path)

    assert load(tmp_path / "benchmarks/results/a-gpu.jsonl") == [nms, *ends]
    assert readme.read_text().splitlines()[3:7] == [
        "| Work | A GPU, float32 |",
        "| --- | --- |",
        "| `afe-ssd300`, batch 1 | 3.00× onnxruntime |",
        "| NMS, 5,000 boxes | 1.50× eager |",
    ]
    assert "| A | 2.00 | eager | 3.00 | 1.50× | 20.0× torchvision |" in page.read_text()
    assert charts.is_current([nms], tmp_path / "docs/images/ops-a-gpu.png")
    assert charts.is_current(publish.summary([nms, *ends]), tmp_path / publish.SUMMARY)
    nms.entries[0].figures["median_ms"] = 1
    assert not charts.is_current(publish.summary([nms, *ends]), tmp_path / publish.SUMMARY)
    assert not charts.is_current([nms], tmp_path / "docs/images/ops-a-gpu.png")


def test_a_file_of_something_else_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"fps": 3}')
    with pytest.raises(FastdetError, match=r"a\.jsonl is not a file of benchmark results"):
        load(tmp_path / "a.jsonl")
