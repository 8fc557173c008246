import runpy
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Runs a benchmark in this process, on the CPU, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("harness.machine._ceilings", lambda *_: (1e7, 1e8))  # takes seconds
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [str(FOLDER / name), *map(str, arguments), "--device", "cpu"])
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(str(FOLDER / name), run_name="__main__")
        return ending.value.code, *capsys.readouterr()

    return run
