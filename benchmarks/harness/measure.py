"""Runs one case: checks every contender's output, times them in turns, and judges the targets."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import torch

from harness.case import COMPILED, COPY, FLOOR, ONNX, OURS, PEERS, Backward, Case, Contender, Setting, Target, Work
from harness.checks import Mismatch
from harness.machine import Ceilings
from harness.memory import MIB, peak_after_warm_up
from harness.timing import device_clock, interleave

Record = dict[str, Any]  # as it is written to JSON
Name = tuple[str, str]  # library and variant


def measure(
    case: Case, setting: Setting, ceilings: Ceilings, seconds: float, min_rounds: int, only: Collection[Name] = ()
) -> Record:
    """The case's results, from all of its contenders or from those in `only`."""
    torch.manual_seed(0)
    work = case.build(setting)
    chosen = {(c.library, c.variant): c for c in work.contenders if not only or (c.library, c.variant) in only}
    entries = _check_all(chosen, work)
    calls = {name: chosen[name].call for name, entry in entries.items() if entry["status"] == "ok"}
    for name, timing in interleave(calls, device_clock(setting.device), seconds, min_rounds=min_rounds).items():
        entries[name] |= asdict(timing)
    floor_ms, bound_by = ceilings.floor(work.moved_bytes, work.flops)
    timed = [entries[name] for name in calls]
    targets = [*case.gpu, Target(COMPILED, 1)] if setting.device.type == "cuda" else case.cpu
    if setting.scale != 1:
        targets = []
    return {
        "case": case.name,
        "title": case.title,
        "size": work.size,
        "scale": setting.scale,
        "floor_ms": floor_ms,
        "bound_by": bound_by,
        "contenders": list(entries.values()),
        "rows": [_row(ours, timed, targets, floor_ms) for ours in timed if ours["library"] == OURS],
    }


def _check_all(contenders: dict[Name, Contender], work: Work) -> dict[Name, Record]:
    """Each contender's first calls: they warm it up, show its memory, and are compared with fastdet's first variant."""
    entries, expected = {}, None
    for name, contender in sorted(contenders.items(), key=lambda item: item[1].library != OURS):
        entry = entries[name] = dict[str, Any](library=contender.library, variant=contender.variant, status="ok")
        try:
            if isinstance(contender.call, Backward):
                contender.call.prepare()
            output, peak_bytes = peak_after_warm_up(contender.call, work.setting.device)
            entry["peak_mib"] = None if contender.library == ONNX else peak_bytes / MIB  # it has its own allocator
            if contender.saved_bytes:
                entry["saved_mib"] = contender.saved_bytes() / MIB
            if expected is None:
                expected = output
            elif contender.library != COPY:
                work.check(expected, output)
        except Mismatch as error:
            entry |= {"status": "mismatch", "reason": str(error)}
        except (RuntimeError, ImportError) as error:  # a peer with no kernel for this dtype or card, or no compiler
            if contender.library == OURS:
                raise
            entry |= {"status": "failed", "reason": f"{type(error).__name__}: {error}".splitlines()[0]}
    return entries


def _row(ours: Record, timed: list[Record], targets: Collection[Target], floor_ms: float) -> Record:
    """One variant of fastdet against each peer's best variant, and against its targets."""
    best = [_best(timed, peer) for peer in PEERS]
    return {
        "ours": ours,
        "times_floor": ours["median_ms"] / floor_ms,
        "peers": [peer | {"speedup": peer["median_ms"] / ours["median_ms"]} for peer in best if peer],
        "targets": [
            _judge(target, ours, [*timed, {"library": FLOOR, "variant": "", "median_ms": floor_ms}])
            for target in targets
            if target.variant in (None, ours["variant"])
        ],
    }


def _best(timed: list[Record], library: str, variant: str | None = None) -> Record | None:
    entries = [entry for entry in timed if entry["library"] == library and variant in (None, entry["variant"])]
    return min(entries, key=lambda entry: entry["median_ms"], default=None)


def _judge(target: Target, ours: Record, timed: list[Record]) -> Record:
    """`met` is None when the target's peer was not timed."""
    peer = _best(timed, target.peer, target.peer_variant)
    reached = peer[target.measure] / ours[target.measure] if peer else None
    return asdict(target) | {
        "against": peer,
        "reached": reached,
        "met": None if reached is None else reached >= target.ratio,
    }
