import pytest
import torch

from harness import charts, checks, inputs, tables
from harness.case import COPY, OURS, PEERS, Case, Setting, Target, Work
from harness.checks import Mismatch, Tolerance, check_same_detections
from harness.machine import Ceilings
from harness.measure import measure
from harness.memory import peak_after_warm_up, saved_bytes, track
from harness.timing import interleave
from harness.traffic import Traffic
from harness.weights import background_shift

CPU = torch.device("cpu")
STRICT = Tolerance.of(CPU, torch.float32)


@pytest.fixture
def found():
    return {"boxes": inputs.object_boxes(100, 300, 300), "scores": torch.rand(100), "labels": torch.arange(100) % 5}


def test_order_and_a_few_near_ties_do_not_fail_the_check(found):
    other = {key: value.flip(0) for key, value in found.items()}
    other["boxes"][:3] += 40
    assert check_same_detections([found], [other], STRICT) == 0.97


@pytest.mark.parametrize(
    "fault",
    [
        lambda found: found | {"boxes": found["boxes"] + 1},
        lambda found: found | {"scores": found["scores"] + 0.002},
        lambda found: found | {"scores": found["scores"] * torch.nan},
        lambda found: found | {"labels": found["labels"] + 1},
        lambda found: {key: value[:80] for key, value in found.items()},
        lambda found: {key: value[:0] for key, value in found.items()},
        lambda found: {key: value[:50].repeat_interleave(2, dim=0) for key, value in found.items()},
    ],
    ids=["a pixel off", "scores", "NaN", "labels", "fewer", "none", "duplicates"],
)
def test_a_fault_fails_the_check(found, fault):
    for pair in (([found], [fault(found)]), ([fault(found)], [found])):
        with pytest.raises(Mismatch):
            check_same_detections(*pair, STRICT)


@pytest.mark.parametrize("other", [torch.full((4,), torch.nan), torch.full((4,), 1.01), torch.ones(1)])
def test_tensors_that_differ_fail_the_check(other):
    with pytest.raises(Mismatch):
        checks.check_close(torch.ones(4), other, 1e-3)


def test_contenders_take_turns_in_alternating_order():
    order = []
    calls = {name: lambda name=name: order.append(name) for name in "ab"}
    timings = interleave(calls, lambda call: call() or len(order) / 1e3, seconds=0, min_rounds=3, min_calls=1, turn=0)
    assert "".join(order) == "abbaab"
    assert (timings["a"].median_ms, timings["b"].median_ms, timings["a"].calls) == (4, 3, 3)


def test_peak_memory_counts_temporaries_and_not_inputs():
    x = torch.ones(1000)
    _, usage = track(lambda: x.repeat(3).exp()[:1000].clone(), CPU)
    assert (usage.peak_bytes, usage.kept_bytes) == (24_000, 4000)


def test_a_slow_contender_gets_five_calls_and_a_p95_takes_twenty():
    timings = [interleave({0: int}, lambda _: 1.0, 0, min_rounds=rounds, turn=0)[0] for rounds in (1, 19, 20)]
    assert [(timing.calls, timing.p95_ms) for timing in timings] == [(5, None), (19, None), (20, 1000)]


def test_memory_leaves_out_what_only_the_first_call_needs():
    sizes = [1000, 9000]
    assert peak_after_warm_up(lambda: torch.ones(sizes.pop()), CPU)[1] == 4000


def test_traffic_counts_a_bias_as_a_pass_and_no_view_or_convolution():
    x, weight, bias = torch.ones(1, 2, 5, 5), torch.ones(4, 2, 1, 1), torch.ones(4)
    traffic = Traffic.of(lambda: torch.conv2d(x, weight, bias).flatten(2).relu())
    assert (traffic.launches.total(), traffic.bytes.total()) == (3, 4 * 400)


def test_saved_activations_count_each_storage_once():
    x, weight = torch.ones(100, requires_grad=True), torch.ones(100, requires_grad=True)
    assert saved_bytes(lambda: (x * x * weight).sum(), [weight]) == 800


@pytest.mark.parametrize("background", [0, -1])
def test_the_background_shift_gives_the_wanted_count(background):
    logits = 2 * torch.randn(500, 21)
    logits[:, background] += background_shift(logits, background, 0.01, 300)
    passing = logits.softmax(1) > 0.01
    assert abs(int(passing.sum() - passing[:, background].sum()) - 300) <= 1


def test_wrong_and_broken_peers_are_not_timed_and_targets_are_judged(monkeypatch):
    def broken():
        raise NotImplementedError("no kernel")

    def lasting(seconds, output):
        return lambda: durations.append(seconds) or output

    def build(setting):
        work = Work(setting, "small", lambda one, other: checks.check_close(one, other, 0), moved_bytes=10**6)
        work.add(OURS, lasting(0.002, torch.ones(2)))
        work.add("eager", lasting(0.02, torch.ones(2)), "NCHW")
        work.add("eager", lasting(0.01, torch.ones(2)), "channels_last")
        work.add("torchvision", lasting(0.1, torch.zeros(2)))
        work.add("mmcv", broken)
        work.add(COPY, lasting(0.001, None))
        return work

    durations = []
    monkeypatch.setattr("harness.measure.device_clock", lambda _: lambda call: (call(), durations[-1])[1])
    targets = [Target("eager", 8), Target("eager", 8, peer_variant="NCHW"), Target("mmcv", 2), Target(COPY, 1 / 1.2)]
    setting = Setting(CPU, torch.float32, ["eager", "torchvision", "mmcv"])
    result = measure(Case("a", "A", build, targets), setting, Ceilings(1, 1), seconds=0, min_rounds=1)

    assert [entry["status"] for entry in result["contenders"]] == ["ok", "ok", "ok", "mismatch", "failed", "ok"]
    (row,) = result["rows"]
    assert [(peer["variant"], peer["speedup"]) for peer in row["peers"]] == [("channels_last", pytest.approx(5))]
    assert [target["met"] for target in row["targets"]] == [False, True, None, False]
    assert row["times_floor"] == pytest.approx(2)
    assert "8× eager: **missed**; 8× eager NCHW: met" in tables.summary([result])
    assert len(tables.problems([result])) == 2


def test_every_peer_has_a_look_of_its_own_in_the_charts():
    assert len({charts.STYLES[peer] for peer in PEERS}) == len(PEERS)
