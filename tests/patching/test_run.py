"""`fastdet run`, in real processes."""

import json
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import fastdet

ROOT = str(Path(fastdet.__file__).parent.parent)
PLAIN = """
import json, os, sys
from fastdet.patching.libraries import active
facts = {"argv": sys.argv[1:], "name": __name__, "path": sys.path, "torch": "torch" in sys.modules}
print(json.dumps({**facts, "libraries": list(active), "site": os.environ.get("OWN_SITE")}))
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
from fastdet.patching.libraries import active
def libraries(): return list(active)
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(libraries))
"""
WORKERS = """
import multiprocessing, torch
from torchvision.ops import nms
def work(dtype):
    try:
        return nms(torch.tensor([[0, 0, 1, 1]] * 2, dtype=dtype), torch.tensor([torch.nan, 0.5]), 0.5).tolist()
    except RuntimeError:
        return "refused"
if __name__ == "__main__":
    print(work(torch.float32))
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:  # which kills its worker at the end
            print(pool.map(work, [torch.float32, torch.float64]))
    raise SystemExit(5)
"""


def python(folder, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([ROOT, str(folder / "site")])} | variables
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
    assert json.loads(patched.stdout) == json.loads(plain.stdout) | {"libraries": ["torchvision"]}
    assert json.loads(plain.stdout)["site"] == "ran" and not json.loads(patched.stdout)["torch"]


def test_spawned_workers_are_patched(tmp_path):
    (tmp_path / "pool.py").write_text(SPAWNING)
    assert "'torchvision'" in python(tmp_path, "-m", "fastdet", "run", "pool.py").stdout


@pytest.mark.usefixtures("known_torchvision")
def test_every_rank_under_torchrun_is_patched(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    result = python(tmp_path, *torchrun, "-m", "fastdet", "run", "--report", "ranks.py")
    assert sorted(result.stdout.splitlines()) == ["rank 0 kept 1", "rank 1 kept 1"], result.stderr
    assert result.stderr.count("torchvision.ops.nms: 1 call on fastdet") == 2


@pytest.mark.usefixtures("known_torchvision")
@pytest.mark.parametrize(("option", "kept"), [("--report", 1), ("--verify", 0)])
def test_one_report_covers_all_processes(tmp_path, option, kept):
    (tmp_path / "workers.py").write_text(WORKERS)
    result = python(tmp_path, "-m", "fastdet", "run", option, "workers.py")
    assert (result.returncode, result.stdout.splitlines()) == (5, [f"[{kept}]", *[f"[[{kept}], 'refused']"] * 2])
    assert result.stderr.count("fastdet's report on 3 processes") == 1
    assert "torchvision.ops.nms: 3 calls on fastdet, 2 on the original" in result.stderr
    assert "2 calls went to the original: scores has the dtype torch.float32" in result.stderr
    assert ("3 calls compared" in result.stderr) == ("3 calls DIFFERED" in result.stderr) == (option == "--verify")


@pytest.mark.parametrize("options", [[], ["--report"]])
@pytest.mark.parametrize(("first_line", "mode"), [("#!/usr/bin/env bash", 0o755), ("#!/bin/sh -e", 0o644), ("", 0o644)])
def test_a_shell_script_runs_with_sigpipe_at_its_default(tmp_path, options, first_line, mode):
    (script := tmp_path / "dist_train.sh").write_text(f'{first_line}\necho "$1"\nyes | head -n 1\nexit 4\n')
    script.chmod(mode)
    result = python(tmp_path, "-m", "fastdet", "run", *options, "./dist_train.sh", "a b")
    assert (result.returncode, result.stdout) == (4, "a b\ny\n") and "Broken pipe" not in result.stderr
    assert ("Nothing was patched.\nThe program started no Python" in result.stderr) == bool(options)


def test_a_python_given_by_its_path_runs(tmp_path):
    result = python(tmp_path, "-m", "fastdet", "run", "--only", "torchvision", sys.executable, "-c", PLAIN)
    assert json.loads(result.stdout)["libraries"] == ["torchvision"]


def test_a_tool_from_an_environment_without_fastdet_is_reported(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tool := tmp_path / "other/bin/tool").write_text(f"#!{tool.parent / 'python'}\nprint('ran')\n")
    tool.chmod(0o755)
    path = os.pathsep.join([str(tool.parent), os.environ["PATH"]])
    result = python(Path(ROOT), "-m", "fastdet", "run", "--report", "tool", PATH=path, PYTHONPATH="")
    assert result.stdout == "ran\n" and result.stderr.startswith("fastdet: Nothing was patched.")
    assert "other/bin/python ran unpatched, because it cannot import fastdet" in result.stderr
    (tmp_path / "torchvision.py").touch()  # without a report, it is said only where there was something to patch
    result = python(Path(ROOT), "-m", "fastdet", "run", "tool", PATH=path, PYTHONPATH=str(tmp_path))
    assert result.stdout == "ran\n" and len(result.stderr.splitlines()) == 1 and "ran unpatched" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_program_and_the_report_still_comes(number):
    program = "import signal, time; signal.signal(2, signal.SIG_DFL); print(flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "fastdet", "run", "--report", sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert "the program imported none of" in process.communicate(timeout=30)[1]
    assert process.returncode == -number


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
