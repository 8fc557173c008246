"""Runs a suite's cases, and saves each result as soon as it has one. A case that fails does not stop the others."""

import dataclasses
import datetime
import gc
import json
import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch._dynamo.config
import torch._functorch.config

from fastdet.errors import FastdetError
from harness import machine, options, tables
from harness.case import COMPILED, Case, Setting, Suite, Work
from harness.measure import describe, measure, profile
from harness.results import Result, save

COMPILING_PEERS = (COMPILED, "deformops")
COMPILER_BYTES = 5 << 30  # of the GPU's memory, for each process that compiles ahead


@dataclass(frozen=True)
class Job:
    case: Case
    setting: Setting


def main(name: str, suite: Suite, args: Namespace, as_json: Callable[[Result], object] = dataclasses.asdict) -> int:
    """Prints the suite's table or its JSON. The status is 1 if fastdet failed in a case, or two outputs differed."""
    _configure_torch(args)
    cases = {case.name: case for case in suite.cases(args)}
    chosen = [cases[case] for case in options.pick_names(args.cases or ["*"], cases, name)]
    if args.list:
        print("\n".join(case.name for case in chosen))
        return 0
    jobs = _jobs(chosen, options.settings(suite, args))[args.skip :]
    if args.shard:
        return _compile(jobs[args.shard[0] :: args.shard[1]])
    if not args.skip:
        _compile_ahead(len(jobs), args)
    if args.compile_only:
        return 0
    results = Run(name, args).measure_all(jobs)
    print(json.dumps(list(map(as_json, results)), indent=1) if args.json else tables.report(results))
    options.note(f"The results are in {args.out}.")
    return int(any(result.error for result in results) or args.skip > 0)


class Run:
    """Times every case before it profiles any, if memory allows: once attached, the profiler may slow launches down."""

    def __init__(self, suite: str, args: Namespace) -> None:
        self.suite, self.args = suite, args
        self.unprofiled: list[tuple[Job, Work, Result]] = []

    def measure_all(self, jobs: Sequence[Job]) -> list[Result]:
        results, on_gpu = [], self.args.device.type == "cuda"
        try:
            for done, job in enumerate(jobs, 1):
                start = time.perf_counter()
                results.append(result := self._measure(job))
                options.note(f"{tables.progress(result)}\n  took {time.perf_counter() - start:.1f} s")
                if on_gpu and not _gpu_works() and done < len(jobs):
                    options.note("CUDA cannot recover from that error, so a new process takes the remaining cases.")
                    os.execv(sys.executable, [sys.executable, *sys.argv, "--skip", str(self.args.skip + done)])
                if not on_gpu or (_gpu_works() and _free_bytes() < torch.cuda.mem_get_info()[1] * 0.4):
                    self._profile()
        finally:  # also when the run is interrupted
            self._profile()
        return results

    def _measure(self, job: Job) -> Result:
        case, device = job.case, job.setting.device
        where = (case.simulator, "simulator") if case.simulator else (machine.describe_device(device), device.type)
        dtype, today = str(job.setting.dtype).removeprefix("torch."), datetime.date.today().isoformat()
        result = Result(
            self.suite, case.name, case.title, *where, dtype, {}, machine.commit(), today, job.setting.scale
        )
        try:
            torch.manual_seed(0)
            built = case.build(job.setting)
            if isinstance(built, Work):
                measure(built, result)
                if device.type == "cuda":
                    self.unprofiled.append((job, built, result))
            else:
                result.entries = built.entries
            result.size, result.notes = built.size, built.notes
        except Exception as error:
            result.error = str(error) if isinstance(error, FastdetError) else describe(error)
        result.versions = machine.versions()
        self._judge_and_save(job, result)
        return result

    def _profile(self) -> None:
        """Profiles the cases that have been timed, and frees their memory."""
        while self.unprofiled:
            self._add_profile(*self.unprofiled.pop(0))
        gc.unfreeze()
        gc.collect()

    def _add_profile(self, job: Job, work: Work, result: Result) -> None:
        try:
            profile(work, result)
        except Exception as error:
            options.note(f"{result.title} has no device times: {describe(error)}")
        self._judge_and_save(job, result)

    def _judge_and_save(self, job: Job, result: Result) -> None:
        targets = [] if result.scale != 1 else job.case.gpu if result.device_type == "cuda" else job.case.cpu
        result.verdicts = [verdict for ours in result.ours for t in targets if (verdict := t.judge(ours, result))]
        save([result], self.args.out)


def _configure_torch(args: Namespace) -> None:
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device.index or 0)
        torch.backends.cudnn.benchmark = not args.shard
    if args.threads:
        torch.set_num_threads(args.threads)
    torch._functorch.config.donated_buffer = False  # or a compiled backward pass could be run only once
    torch._dynamo.config.recompile_limit = 256  # each layout, dtype and size is compiled by itself


def _jobs(cases: Sequence[Case], settings: Sequence[Setting]) -> list[Job]:
    jobs = {}
    for setting in settings:
        for case in cases:
            own = dataclasses.replace(setting, dtype=torch.float32) if case.fp32_only else setting
            jobs[case.name, own.dtype, own.scale] = Job(case, own)
    return list(jobs.values())


def _compile_ahead(jobs: int, args: Namespace) -> None:
    """Fills the compilers' caches from several processes. By default only for a GPU, whose machine has the cores."""
    count = args.compile_jobs
    if count is None:
        count = min(machine.cores(), _free_bytes() // COMPILER_BYTES) if args.device.type == "cuda" else 0
    count = min(jobs, max(count, int(args.compile_only)))
    if set(args.peers).isdisjoint(COMPILING_PEERS) or not (count > 1 or args.compile_only):
        return
    options.note(f"Compiling the peers in {count} processes, which takes minutes the first time.")
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "3", **os.environ}
    commands = [[sys.executable, *sys.argv, "--shard", str(index), str(count)] for index in range(count)]
    for process in [subprocess.Popen(command, env=environment, stdout=sys.stderr) for command in commands]:
        process.wait()


def _compile(jobs: Sequence[Job]) -> int:
    for job in jobs:
        start = time.perf_counter()
        try:
            torch.manual_seed(0)
            work = job.case.build(job.setting)
            for contender in work.contenders if isinstance(work, Work) else ():
                if contender.library in COMPILING_PEERS:
                    contender.call()
        except Exception as error:  # the timed run will meet it again, and report it
            describe(error)
        options.note(f"Compiled {job.case.name} in {job.setting.dtype}: {time.perf_counter() - start:.0f} s")
    return 0


def _free_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _gpu_works() -> bool:
    """An illegal access or a failed assertion spoils every later call of the process."""
    try:
        return bool(torch.ones(1, device="cuda").item())
    except RuntimeError:
        return False
