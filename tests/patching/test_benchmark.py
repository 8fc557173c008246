import json
import subprocess
import sys
from pathlib import Path

import pytest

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
