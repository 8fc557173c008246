import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness.results import slug
from suites import losses
from tests.patching.watching import require_host

SCRIPT = Path(__file__).parents[2] / "benchmarks/run.py"


@pytest.mark.parametrize("host", ["ultralytics", "transformers"])
def test_a_hosts_call_is_checked_and_timed_both_ways(host, tmp_path):
    require_host(host)
    command = [sys.executable, SCRIPT, "hosts", "*alone*", "--peers", host, "--seconds", "0", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (result,) = json.loads(done.stdout)
    assert [entry["library"] for entry in result["entries"] if entry["figures"]["median_ms"] > 0] == ["fastdet", host]


@pytest.mark.parametrize(("host", "model"), [("ultralytics", "yolo26n"), ("transformers", "d-fine")])
def test_a_loss_has_a_third_of_the_launches_and_a_quarter_of_the_waits(host, model):
    require_host(host)
    build = {slug(title): own for title, own in importlib.import_module(f"hosted.{host}").FORWARDS.items()}[model]
    ours, theirs = (entry.figures for entry in losses.count(host, build, None).entries)
    assert 0 < 3 * ours["launches"] <= theirs["launches"] and 0 < 4 * ours["waits"] <= theirs["waits"]
