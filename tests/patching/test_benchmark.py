import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness.results import slug
from suites import losses
from tests.patching.watching import require_library

SCRIPT = Path(__file__).parents[2] / "benchmarks/run.py"


@pytest.mark.parametrize("library", ["ultralytics", "transformers"])
def test_a_librarys_call_is_checked_and_timed_both_ways(library, tmp_path):
    require_library(library)
    command = [sys.executable, SCRIPT, "hosts", "*-alone-*", "--peers", library, "--seconds", "0", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (result,) = json.loads(done.stdout)
    assert [entry["library"] for entry in result["entries"] if entry["figures"]["median_ms"] > 0] == [
        "fastdet",
        library,
    ]


@pytest.mark.parametrize(("library", "model"), [("ultralytics", "yolo26n"), ("transformers", "d-fine")])
def test_a_loss_has_a_third_of_the_launches_and_a_quarter_of_the_waits(library, model):
    require_library(library)
    build = {slug(title): own for title, own in importlib.import_module(f"libraries.{library}").FORWARDS.items()}[model]
    ours, theirs = (entry.figures for entry in losses.count(library, build, None).entries)
    assert 0 < 3 * ours["launches"] <= theirs["launches"] and 0 < 4 * ours["waits"] <= theirs["waits"]
