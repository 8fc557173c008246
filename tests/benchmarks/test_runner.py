"""The runner, and the parts of it that only a GPU reaches, with stand-ins for what CUDA reports."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.autograd import DeviceType

from harness import activity, checks, machine, options, runner, tables
from harness.case import COMPILED, Case, Setting, Suite, Work
from harness.results import COPY, FLOOR, OURS, load
from harness.targets import FASTEST, Bound, Target

ONES = torch.ones(2)


@pytest.fixture
def lasting(monkeypatch):
    """Makes calls that take a given number of milliseconds on the benchmark's clock."""
    durations = []
    monkeypatch.setattr("harness.measure.wall_seconds", lambda call, *_, **__: (call(), durations[-1] / 1e3)[1])
    monkeypatch.setattr("harness.measure.floor_ms", lambda *_: 1)
    return lambda ms, output=ONES: lambda: durations.append(ms) or output


def broken():
    raise NotImplementedError("no kernel")


def case_of(name, *contenders, **targets):
    def build(setting):
        work = Work(setting, "small", lambda one, other: checks.check_close(one, other, 0), moved_bytes=1)
        for contender in contenders:
            work.add(*contender)
        return work

    return Case(name, name, build, **targets)


def run(folder, *cases, arguments=()):
    suite = Suite(lambda _: cases, peers=["eager", "torchvision", COMPILED], cpu_seconds=0, rounds=1)
    args = options.parse(suite, "", ["--device", "cpu", "--out", str(folder), *arguments])
    return runner.main("ops", suite, args), [result for file in folder.glob("*.jsonl") for result in load(file)]


def test_the_speed_up_is_over_the_fastest_peer_that_agrees_and_targets_are_judged(lasting, tmp_path):
    contenders = [
        (OURS, lasting(2)),
        ("eager", lasting(20), "NCHW"),
        ("eager", lasting(10), "channels_last"),
        ("torchvision", lasting(1, ONES * 2)),
        (COMPILED, broken),
        (COPY, lasting(1, None)),
    ]
    targets = [Target("eager", 8), Target("eager", 8, peer_variant="NCHW"), Target(COMPILED, 2), Target(FASTEST, 5)]
    status, (result,) = run(tmp_path, case_of("a", *contenders, cpu=[*targets, Target(FLOOR, 0.6)]))
    assert status == 1 and result.error.startswith("torchvision: the outputs differ")
    assert [entry.name for entry in result.peers()] == ["eager channels_last"]
    assert [verdict.met for verdict in result.verdicts] == [False, True, True, False]
    report = tables.report([result], padded=False)
    assert "| eager channels_last | 10.0 ±0% | 5.00× | 2.00 | 8× eager (5.00×): **missed**; 8× eager NCHW" in report
    assert "torch.compile failed: NotImplementedError: no kernel" in report


def test_a_failing_peer_is_no_failure_and_a_failing_case_loses_no_other(lasting, tmp_path):
    good = case_of("good", (OURS, lasting(1)), ("eager", broken))
    assert run(tmp_path, good)[0] == 0
    unbuilt, wrong = Case("unbuilt", "", lambda _: broken()), case_of("wrong", (OURS, broken), ("eager", lasting(1)))
    status, results = run(tmp_path, unbuilt, wrong, good)
    assert status == 1 and [(result.case, bool(result.error)) for result in results] == [
        ("good", False),
        ("unbuilt", True),
        ("wrong", True),
    ]


def test_an_interrupted_run_keeps_its_results(lasting, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, case_of("a", (OURS, lasting(1))), Case("b", "", mock.Mock(side_effect=KeyboardInterrupt)))
    assert [result.case for file in tmp_path.iterdir() for result in load(file)] == ["a"]


def test_a_case_on_boxes_alone_runs_once_whatever_the_dtypes(lasting, tmp_path):
    cases = case_of("maps", (OURS, lasting(1))), case_of("boxes", (OURS, lasting(1)), fp32_only=True)
    results = run(tmp_path, *cases, arguments=["--dtype", "fp16", "fp32"])[1]
    assert [(r.case, r.dtype) for r in results] == [("maps", "float16"), ("boxes", "float32"), ("maps", "float32")]


def test_processes_that_compile_ahead_share_the_cases_and_call_only_the_compiled_peer(tmp_path, monkeypatch):
    called = []
    cases = [case_of(n, (OURS, broken), (COMPILED, lambda n=n: called.append(n))) for n in "abc"]

    def start(command, **_):
        assert run(tmp_path, *cases, arguments=command[-3:]) == (0, [])
        return mock.Mock()

    monkeypatch.setattr(subprocess, "Popen", start)
    assert run(tmp_path, *cases, arguments=["--compile-only", "--compile-jobs", "2"]) == (0, [])
    assert called == ["a", "c", "b"]


@pytest.fixture
def on_a_gpu(monkeypatch, tmp_path):
    """Runs cases as on a GPU whose profiler reports 0.25 ms for every call."""
    monkeypatch.setattr(machine, "describe_device", lambda _: "A GPU")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (9, 10))
    monkeypatch.setattr(runner, "_gpu_works", lambda: True)
    monkeypatch.setattr("harness.measure.peak_after_warm_up", lambda call, *_: (call(), 0))
    monkeypatch.setattr("harness.measure.gpu_activity", lambda *_, **__: {"device_ms": 0.25, "launches": 9, "waits": 1})
    setting = Setting(torch.device("cuda"), torch.float16, ["eager"])
    args = SimpleNamespace(device=setting.device, out=tmp_path, skip=0)
    return lambda *cases: runner.Run("fps", args).measure_all([runner.Job(case, setting) for case in cases])


def test_a_gpus_wall_time_is_split_and_its_counts_are_judged(lasting, on_a_gpu, tmp_path):
    targets = [Bound("launches", 8), Bound("waits", 1), Target(FLOOR, 3)]
    on_a_gpu(case_of("a", (OURS, lasting(1)), ("eager", lasting(3)), gpu=targets))
    (result,) = load(tmp_path / "a-gpu.jsonl")
    assert [entry.figures["host_ms"] for entry in result.entries[:2]] == [0.75, 2.75]
    assert [verdict.met for verdict in result.verdicts] == [False, True, True]


def test_a_new_process_takes_over_after_an_error_that_cuda_cannot_recover_from(lasting, on_a_gpu, monkeypatch):
    monkeypatch.setattr(runner, "_gpu_works", mock.Mock(side_effect=[True, True, False]))
    monkeypatch.setattr(os, "execv", execv := mock.Mock(side_effect=SystemExit))
    with pytest.raises(SystemExit):
        on_a_gpu(*(case_of(name, (OURS, lasting(1))) for name in "abc"))
    assert execv.call_args.args[1] == [sys.executable, *sys.argv, "--skip", "2"]


def test_activity_counts_no_upload_flush_or_graph_as_a_launch_and_times_graphs_apart(monkeypatch):
    def report(name, device=DeviceType.CUDA):
        events.append(SimpleNamespace(name=lambda: name, device_type=lambda: device, duration_ns=lambda: 1e6))

    @contextlib.contextmanager
    def profile(activities):
        events.clear()
        yield mock.Mock(**{"profiler.kineto_results.events": lambda: list(events)})

    class Graph:
        def replay(self):
            report("a kernel in the graph")

    def call():
        for name in ("Memcpy HtoD (Pinned -> Device)", "prepare_kernel", "Memcpy DtoH (Device -> Pinned)"):
            report(name)
        Graph().replay()
        report("cudaEventSynchronize", DeviceType.CPU)

    events = []
    monkeypatch.setattr(torch.profiler, "profile", profile)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: report("cudaDeviceSynchronize", DeviceType.CPU))
    monkeypatch.setattr(activity, "flush_cache", lambda: report("kernel<4, FillFunctor<short>, Array<char*, 1>>"))
    monkeypatch.setattr(activity, "event_ms", lambda replay: (events.clear(), replay(), 10 * len(events))[2])
    monkeypatch.setattr(activity, "_profilers_waits", activity._profilers_waits.__wrapped__)
    assert activity.gpu_activity(call, 3, cold=True) == {"device_ms": 13, "launches": 2, "waits": 1}


def test_a_copy_without_history_takes_its_commit_from_the_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "__file__", str(tmp_path / "benchmarks/harness/machine.py"))
    monkeypatch.delenv("FASTDET_COMMIT", raising=False)
    assert machine.commit.__wrapped__() is None
    monkeypatch.setenv("FASTDET_COMMIT", "abc1234")
    assert machine.commit.__wrapped__() == "abc1234"
