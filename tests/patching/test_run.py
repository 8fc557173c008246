"""`fastdet run`, in real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fastdet

ROOT = str(Path(fastdet.__file__).parent.parent)
PLAIN = """
import json, os, sys
from fastdet.patching.hosts import active
facts = {"argv": sys.argv[1:], "name": __name__, "path": sys.path, "torch": "torch" in sys.modules}
print(json.dumps({**facts, "hosts": list(active), "site": os.environ.get("OWN_SITE")}))
sys.exit(3)
"""
RANKS = """
import os, torch
from torchvision.ops import nms
kept = nms(torch.tensor([[0.0, 0, 1, 1]] * 2), torch.tensor([torch.nan, 0.5]), 0.5)  # torchvision keeps the NaN
os.write(1, f"rank {os.environ['RANK']} kept {kept.item()}\\n".encode())
"""
SPAWNING = """
import multiprocessing
from fastdet.patching.hosts import active
def hosts(): return list(active)
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(hosts))
"""


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([ROOT, str(folder / "site")])}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("program", [["my script.py"], ["-m", "my script"]])
def test_the_program_runs_as_under_python(tmp_path, program):
    (tmp_path / "my script.py").write_text(PLAIN)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.environ['OWN_SITE'] = 'ran'")
    arguments = ["--help", "-m", "--only", "x", "--", "a b"]
    plain = python(tmp_path, *program, *arguments)
    patched = python(tmp_path, "-m", "fastdet", "run", "--only", "torchvision", *program, *arguments)
    assert (patched.returncode, patched.stderr) == (3, "")
    assert json.loads(patched.stdout) == json.loads(plain.stdout) | {"hosts": ["torchvision"]}
    assert json.loads(plain.stdout)["site"] == "ran" and not json.loads(patched.stdout)["torch"]


def test_spawned_workers_are_patched(tmp_path):
    (tmp_path / "pool.py").write_text(SPAWNING)
    assert "'torchvision'" in python(tmp_path, "-m", "fastdet", "run", "pool.py").stdout


def test_every_rank_under_torchrun_is_patched(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    result = python(tmp_path, *torchrun, "-m", "fastdet", "run", "--report", "ranks.py")
    assert sorted(result.stdout.splitlines()) == ["rank 0 kept 1", "rank 1 kept 1"], result.stderr
    assert result.stderr.count("torchvision.ops.nms") == 2


def test_a_command_on_the_path_runs(tmp_path):
    assert python(tmp_path, "-m", "fastdet", "run", "printenv", "FASTDET_PATCH").stdout.count("torchvision") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent.py"], "absent.py is no file"), (["--only", "yolo", "-m", "this"], "there is no patch for 'yolo'")],
)
def test_a_mistake_is_one_line(tmp_path, arguments, message):
    result = python(tmp_path, "-m", "fastdet", "run", *arguments)
    assert result.returncode == 1 and result.stderr.startswith(f"Error: {message}")


def test_importing_fastdet_patches_nothing(tmp_path):
    program = "import sys, fastdet, fastdet.cli.main; print([name for name in sys.modules if 'patching' in name])"
    assert python(tmp_path, "-c", program).stdout == "[]\n"


def test_version(tmp_path):
    assert python(tmp_path, "-m", "fastdet", "--version").stdout == f"fastdet {fastdet.__version__}\n"
