import pytest
import torch
from torch.testing import assert_close

from fastdet import ops
from fastdet.ops import reference

KINDS = {
    "aligned": {},
    "one-to-one": {"top_k": 7, "keep": 1, "min_size": 16},
    "other exponents": {"top_k": 32, "keep": 3, "alpha": 0.7, "beta": 2.5},
    "yolox": {"cost": "yolox", "radius": 1.5, "class_weight": 2},
    "rtmdet": {"cost": "rtmdet", "top_k": 13, "radius": 3},
}
each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


def scene(points=150, counts=(9, 0, 3), dtype=torch.float32):
    """Crowded, so that many points are contested. The padding is NaN, and the scores lie class by class."""
    images, most = len(counts), max(counts, default=0)
    at, centres, sizes = torch.rand(points, 2) * 64, torch.rand(images, most, 2) * 64, torch.rand(images, most, 2) * 20
    reach = 2 + torch.rand(images, points, 4) * 16
    given = {
        "scores": torch.rand(images, 3, points).mT,
        "boxes": torch.cat([at - reach[..., :2], at + reach[..., 2:]], 2),
        "points": at,
        "strides": 4.0 + 4 * torch.randint(2, (points,)),
        "gt_boxes": torch.cat([centres - sizes, centres + sizes], 2),
    }
    given["gt_boxes"][torch.arange(most) >= torch.tensor(counts)[:, None]] = torch.nan
    given = {name: value.to(dtype) for name, value in given.items()}
    return given | {"gt_labels": torch.randint(3, (images, most)), "gt_counts": torch.tensor(counts, dtype=torch.int64)}


def assign(of, given, options, device="cpu"):
    given = {name: value.to(device) for name, value in given.items() if name != "strides" or "cost" in options}
    return [
        each.cpu()
        for each in (of.dynamic_k_assign if "cost" in options else of.task_aligned_assign)(**given, **options)
    ]


def compare(backend, given, options):
    found = assign(ops, given, options, backend.device)
    assert_close(found, assign(reference, given, options), rtol=1e-5, atol=1e-9, equal_nan=True)
    return found


@each_kind
@pytest.mark.parametrize(("points", "dtype"), [(31, torch.float64), (129, torch.float32), (65, torch.bfloat16)])
def test_it_equals_the_reference(backend, options, points, dtype):
    matches, quality = compare(backend, scene(points, dtype=dtype), options)
    assert len(matches[0].unique()) > 3 and (matches[1] == ops.BACKGROUND).all() and not quality[matches < 0].any()


@each_kind
def test_ties_go_to_the_first_points_and_the_first_box(backend, options):
    given = scene(70, (2,))
    given["scores"][:], given["points"][:], given["strides"][:], given["gt_labels"][:] = 0.5, 10, 8, 1
    given["boxes"][:] = given["gt_boxes"][:] = torch.tensor([0.0, 0, 20, 20])
    taken = options.get("keep", options.get("top_k", 10))
    assert compare(backend, given, options)[0].tolist() == [[0] * taken + [-1] * (70 - taken)]


@each_kind
def test_bad_values_stay_in_their_image(backend, options):
    given = scene(64, (9, 5))
    expected = assign(ops, given, options, backend.device)
    given["boxes"][0, :3, 0], given["boxes"][0, 3:6, 2], given["boxes"][0, 6:9, 3] = torch.nan, torch.inf, -99
    given["scores"][0, 9:14], given["gt_labels"][0, :2] = torch.nan, torch.tensor([-1, 3])
    given["gt_boxes"][0, 2, 0], given["gt_boxes"][0, 3, 2], given["gt_boxes"][0, 4, 3] = torch.nan, 1e30, -99
    matches, quality = compare(backend, given, options)
    assert matches[1].equal(expected[0][1]) and quality[1].equal(expected[1][1])
    assert quality[0].isnan().any() == ("cost" not in options)


@each_kind
@pytest.mark.parametrize(("points", "counts"), [(0, (2,)), (5, (0, 0)), (5, ())])
def test_empty_input(backend, options, points, counts):
    assert compare(backend, scene(points, counts), options)[0].equal(torch.full((len(counts), points), -1))


@pytest.mark.parametrize("kind", [{}, {"cost": "yolox"}])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("boxes", torch.rand(3, 149, 4)),
        ("points", torch.rand(150, 3)),
        ("gt_boxes", torch.rand(2, 9, 4)),
        ("gt_labels", torch.rand(3, 9)),
        ("gt_counts", torch.tensor([10, 0, 0])),
        ("top_k", 33),
    ],
)
def test_a_wrong_argument_is_named(kind, name, value):
    change = {name: value}
    with pytest.raises(RuntimeError, match=f"assign: {name}"):
        assign(ops, *((scene(), kind | change) if name == "top_k" else (scene() | change, kind)))


@pytest.mark.parametrize(("options", "launches"), [({}, 4), ({"cost": "rtmdet"}, 3)])
def test_a_gpu_never_waits_and_its_threads_may_run_in_any_order(emulator, options, launches):
    given = scene(64)
    first = assign(ops, given, options)
    emulator.reset(seed=5)
    assert_close(assign(ops, given, options), first, rtol=0, atol=0)
    assert (emulator.launches, emulator.reads) == (launches, 0)
