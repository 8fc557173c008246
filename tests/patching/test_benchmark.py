import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.patching.watching import require_host

SCRIPT = Path(__file__).parents[2] / "benchmarks/hosts.py"


@pytest.mark.parametrize("host", ["ultralytics", "transformers"])
def test_a_hosts_call_is_checked_and_timed_both_ways(host):
    require_host(host)
    command = [sys.executable, SCRIPT, "--hosts", host, "--only", "alone", "--seconds", "0", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["results"]
    assert row["host"] == host and row["speedup"] == row["host_ms"] / row["patched_ms"]
