import json
import os
import subprocess

import pytest

from programs import BenchmarkError, build, output, simulator
from suites.kernels import as_measured
from tests.toolchain import cuda
from tools import gpus, toolchain

SOURCES = sorted({case.source for case in build.find_cases()})


def launch(kernel, cycles):
    return f"kernel_name = {kernel} \ngpu_sim_cycle = {cycles}\ngpu_sim_insn = 64\ngpu_tot_sim_cycle = 99999\n"


def simulated(name, *launches):
    return f"@begin {name}\n{''.join(launches)}@end {name}\n@right {name}\n"


OURS = launch("untimed", 7) + simulated("ours", launch("sort", 100), launch("scan", 300))


@pytest.fixture(scope="module")
def nvcc():
    return cuda.objects(61)[0].command[0]


@pytest.fixture
def gpgpu_sim(tmp_path):
    """The files that a built simulator is known by."""
    for name, text in {simulator.PASCAL: "-gpgpu_n_clusters 28\n-dram_latency 100", "lib/gcc/libcudart.so": ""}.items():
        (tmp_path / "sim" / name).parent.mkdir(parents=True)
        (tmp_path / "sim" / name).write_text(text)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/cuobjdump").touch()
    return tmp_path / "sim", str(tmp_path / "bin/nvcc")


@pytest.mark.compiles
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)
def test_a_program_links_without_torch_and_knows_its_cases(nvcc, source):
    program = build.build([source], nvcc, 61, shared_runtime=False)[source]
    assert "torch" not in subprocess.check_output(["ldd", program], text=True)
    assert "must name one of" in simulator.run_program([program, "no-such-case"]).stdout
    for case in build.find_cases():
        if case.source == source:
            result = simulator.run_program([program, case.name], environment={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
            assert output.read_row(case.name, result.stdout, result.returncode, False)["error"].startswith("CUDA error")


def test_cases_have_distinct_names_and_known_gpus():
    cases = build.find_cases()
    assert len({case.name for case in cases}) == len(cases) > 10
    assert {case.gpu for case in cases} <= simulator.GPUS.keys()


def test_cycles_are_summed_over_the_launches_of_each_contender():
    text = OURS + simulated("peer", launch("theirs", 1000)) + simulated("copy", launch("copy", 200)) + "@done\n"
    row = output.read_row("nms", text, 0, True)
    assert [(each["kernel"], each["cycles"]) for each in row.pop("launches")] == [("sort", 100), ("scan", 300)]
    assert row == {"case": "nms", "cycles": 400, "speedup": 2.5, "peer_cycles": 1000, "share": 0.5, "share_of": "copy"}
    (entry,) = as_measured(row, "").entries
    assert entry.figures == {"cycles": 400, "speedup": 2.5, "peer_cycles": 1000, "share_of_copy": 0.5}


def test_a_gpu_gives_microseconds():
    text = "@input real boxes\n@begin ours\n@end ours\n@right ours\n@time ours 12.5\n@time peak 5\n@done\n"
    row = output.read_row("gemm", text, 0, False)
    assert row == {"case": "gemm", "input": "real boxes", "microseconds": 12.5, "share": 0.4, "share_of": "peak"}
    assert as_measured(row, "small").size == "small, real boxes"


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("@begin ours\n@end ours\n@wrong ours map[3] is nan\n@done", 0, "wrong result from fastdet: map[3] is nan"),
        (OURS + "@wrong peer keep[0] is 2\n@done", 0, "wrong result from mmcv: keep[0] is 2"),
        (OURS + "a.ptx:9 Syntax error:\nloading\n", -11, "simulator failed with exit status -11: a.ptx:9 Syntax error"),
        (OURS + "goodbye\n", 0, "simulator failed with exit status 0: goodbye"),
        (OURS + "@done\n", 1, "exit status 1"),
        (simulated("ours") + "@done\n", 0, "simulator failed"),
        (simulated("ours", "kernel_name = cut short\n") + "@done\n", 0, "simulator failed"),
        ("", 127, "it printed nothing"),
    ],
)
def test_a_wrong_or_unfinished_run_has_no_time(text, status, message):
    row = output.read_row("case", text, status, True)
    assert row.keys() == {"case", "error"} and message in row["error"]


def test_the_simulator_runs_in_a_folder_of_its_own_with_a_scaled_configuration(gpgpu_sim):
    report = 'cat gpgpusim.config; readlink "${LD_LIBRARY_PATH%%:*}/libcudart.so.12"; echo "$0"'
    *lines, library, flag = (
        simulator.Simulator.find(*gpgpu_sim).run(["sh", "-c", report], "kQuarterGpu").stdout.splitlines()
    )
    options = dict(line.split() for line in lines)
    assert [options[name] for name in ("-gpgpu_n_clusters", "-gpgpu_n_mem", "-dram_latency")] == ["5", "2", "100"]
    assert (library, flag) == (str(gpgpu_sim[0] / "lib/gcc/libcudart.so"), "--simulated")


def test_every_case_gets_the_whole_volta_with_its_own_latencies(gpgpu_sim):
    with pytest.raises(BenchmarkError, match="SM7_QV100"):
        simulator.Simulator.find(*gpgpu_sim, volta=True)
    (gpgpu_sim[0] / simulator.VOLTA).parent.mkdir()
    (gpgpu_sim[0] / simulator.VOLTA).write_text("-ptx_opcode_latency_int 4\n-gpgpu_kernel_launch_latency 5000")
    lines = simulator.Simulator.find(*gpgpu_sim, volta=True).configuration("kOneSm").splitlines()
    options = dict(line.split() for line in lines)
    names = "-gpgpu_n_clusters", "-ptx_opcode_latency_int", "-gpgpu_kernel_launch_latency"
    assert [options[name] for name in names] == ["80", "4", "0"]


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        (simulator.PASCAL, "not a GPGPU-Sim folder"),
        ("lib/gcc/libcudart.so", "not built"),
        ("../bin/cuobjdump", "cuobjdump"),
    ],
)
def test_what_a_simulator_lacks_is_named(gpgpu_sim, missing, message):
    (gpgpu_sim[0] / missing).unlink()
    with pytest.raises(BenchmarkError, match=message):
        simulator.Simulator.find(*gpgpu_sim)


def test_cases_are_picked_by_name_or_pattern(script):
    listed = script("kernels.py", "mining", "upsample-*ward-nchw", "mini*", "--list")[:2]
    assert listed == (0, "mining\nupsample-forward-nchw\nupsample-backward-nchw\n")
    assert script("kernels.py", "mining", "minnig", "--list")[0].endswith("got minnig")


def test_a_simulator_that_cannot_load_fails_the_run_and_leaves_the_json_whole(
    script, nvcc, gpgpu_sim, monkeypatch, tmp_path
):
    model = simulator.Simulator.find(*gpgpu_sim)
    monkeypatch.setattr(simulator.Simulator, "find", lambda *_: model)
    status, text, _ = script(
        "kernels.py", "ciou-forward", "--simulator", gpgpu_sim[0], "--json", "--logs", tmp_path / "logs"
    )
    (row,) = json.loads(text)
    assert status == 1 and row["error"].startswith("the simulator failed") and "libcudart" in row["error"]
    assert "libcudart" in (tmp_path / "logs/ciou-forward.log").read_text()


def test_without_a_simulator_the_program_is_built_for_the_gpu_and_started(script, nvcc, monkeypatch):
    monkeypatch.setattr(gpus, "find_driver", gpus.Driver)
    assert "no NVIDIA GPU" in script("kernels.py", "ciou-forward")[0]
    monkeypatch.setattr(gpus, "find_driver", lambda: gpus.Driver([61], 12))
    monkeypatch.setattr(toolchain, "find_nvccs", lambda: [nvcc])
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, text, _ = script("kernels.py", "ciou-forward")
    assert status == 1 and "failed: CUDA error" in text
