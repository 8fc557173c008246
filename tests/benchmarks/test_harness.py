import pytest
import torch

from harness import checks, inputs
from harness.checks import Mismatch, Tolerance, check_same_detections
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


def test_in_half_precision_the_share_is_of_all_images_together(found):
    half, shifted = Tolerance.of(CPU, torch.float16), found | {"scores": found["scores"] + (torch.arange(100) < 40)}
    assert check_same_detections([found, found], [found, shifted], half) == 0.8
    with pytest.raises(Mismatch):
        check_same_detections([found], [shifted], half)


@pytest.mark.parametrize("other", [torch.full((4,), torch.nan), torch.full((4,), 1.01), torch.ones(1)])
def test_tensors_that_differ_fail_the_check(other):
    with pytest.raises(Mismatch):
        checks.check_close(torch.ones(4), other, 1e-3)


def test_contenders_take_turns_in_alternating_order():
    order = []
    a, b = interleave("ab", lambda name: order.append(name) or len(order) / 1e3, 0, min_rounds=3, min_calls=1, turn=0)
    assert "".join(order) == "abbaab"
    assert (a["median_ms"], b["median_ms"], a["calls"]) == (4, 3, 3)


def test_peak_memory_counts_temporaries_and_not_inputs():
    x = torch.ones(1000)
    _, usage = track(lambda: x.repeat(3).exp()[:1000].clone(), CPU)
    assert (usage.peak_bytes, usage.kept_bytes) == (24_000, 4000)


def test_a_slow_contender_gets_five_calls_and_a_p95_takes_twenty():
    timings = [interleave([0], lambda _: 1.0, 0, min_rounds=rounds, turn=0)[0] for rounds in (1, 19, 20)]
    assert [(timing["calls"], timing.get("p95_ms")) for timing in timings] == [(5, None), (19, None), (20, 1000)]


def test_memory_leaves_out_what_only_the_first_call_needs():
    sizes = [1000, 9000]
    assert peak_after_warm_up(lambda: torch.ones(sizes.pop()), CPU)[1] == 4000


def test_memory_counts_what_the_set_up_keeps():
    weights = []
    assert peak_after_warm_up(lambda: weights[0].exp(), CPU, lambda: weights.append(torch.ones(1000)))[1] == 8000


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
