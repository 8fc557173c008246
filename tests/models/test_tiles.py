"""Tiled `predict`. Most tests use a stand-in network that boxes each colour it sees, so the answer is known."""

import random
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fastdet
from fastdet.errors import FastdetError
from fastdet.inference import merging, tiling
from fastdet.inference.batching import View, resize
from fastdet.inference.windows import Window, grid, level_sides
from fastdet.models import Detections, configure, save_model
from tests.models import small

CASCADE = "hr-cascade-rcnn-w18"
TILE = 64  # the small cascade's input, so tiles keep their pixels


def paint(size, boxes):
    """Red marks an object, and green tells it from the others."""
    image = torch.zeros(3, *size, dtype=torch.uint8)
    for number, (left, top, right, bottom) in enumerate(boxes):
        image[0, top:bottom, left:right], image[1, top:bottom, left:right] = 255, number % 256
    return image


def spotter(shapes=None, **options):
    """A model that finds the painted objects, or the parts of them that it is shown."""
    model = small.create(CASCADE, **{"tile": TILE, "max_detections": 20, **options})

    def forward(batch, image_sizes):
        if shapes is not None:
            shapes.append(tuple(batch.shape))
        found = [[] for _ in batch]
        for rows, (red, green, _) in zip(found, (batch * 255).round(), strict=True):
            for value in green[red == 255].unique():
                y, x = ((red == 255) & (green == value)).nonzero().T
                rows.append([x.min(), y.min(), x.max() + 1, y.max() + 1, 0.9, 0])
        return detections([rows[:20] for rows in found])

    model.forward = forward
    return model


def detections(windows):
    """From a list of `[x1, y1, x2, y2, score, label]` for each window."""
    table = torch.tensor([rows + [[0, 0, 0, 0, 0, -1]] * (20 - len(rows)) for rows in windows], dtype=torch.float32)
    return Detections(table[..., :4], table[..., 4], table[..., 5].long(), torch.tensor([*map(len, windows)]))


def assert_finds(model, size, boxes, atol=0):
    (found,) = model.predict(paint(size, boxes))
    assert len(found["boxes"]) == len(boxes)
    assert torch.cdist(torch.tensor(boxes).float(), found["boxes"], p=torch.inf).amin(1).max() <= atol + 1e-3


@pytest.mark.parametrize("seed", range(30))
def test_windows_have_one_size_cover_the_image_and_overlap(seed):
    draw = random.Random(seed)
    height, width, tile = draw.randint(1, 900), draw.randint(1, 4000), draw.randint(32, 400)
    overlap, sides = draw.uniform(0.05, 0.5), level_sides(height, width, tile)
    assert sides[0] == tile and grid(height, width, sides[-1], overlap) == [(0, 0, width, height)]
    assert all(1 < coarse / fine < 8.01 for fine, coarse in pairwise(sides))
    windows = grid(height, width, tile, overlap)
    assert {window.size for window in windows} == {(min(tile, height), min(tile, width))}
    for axis, length in enumerate((width, height)):
        starts = torch.tensor(sorted({window[axis] for window in windows}))
        assert starts[0] == 0 and starts[-1] + min(tile, length) == length
        assert (starts.diff() <= tile - int(tile * overlap)).all()


@pytest.mark.parametrize("nms", ["hard", "linear"])
def test_an_object_is_found_once_and_whole_wherever_the_borders_cut_it(nms):
    model = spotter(nms=nms)
    for side in (4, 12, 15):
        for start in range(40, 72, 3):
            assert_finds(model, (168, 168), [[start, 110 - start, start + side, 110 - start + side]])
    for start in range(20, 60, 4):
        assert_finds(model, (500, 115), [[start, start, start + 45, start + 45]])


def test_hundreds_of_objects_are_not_cut_down_to_one_tiles_limit(monkeypatch):
    monkeypatch.setattr(merging, "_COMPARISONS", 2000)  # several rounds
    draw = random.Random(0)
    corners = [(x + draw.randrange(6), y + draw.randrange(6)) for x in range(0, 480, 24) for y in range(0, 360, 24)]
    boxes = [[x, y, x + draw.randint(3, 18), y + draw.randint(3, 18)] for x, y in corners]
    assert_finds(spotter(), (360, 480), boxes)


def test_the_pieces_of_an_object_that_no_window_shows_whole_are_joined():
    assert_finds(spotter(), (200, 400), [[10, 100, 390, 103], [200, 5, 202, 95]])  # too thin for the coarse view


@pytest.mark.parametrize(("size", "box"), [((256, 320), [40, 30, 250, 200]), ((64, 4000), [1000, 0, 1100, 64])])
def test_a_coarse_view_finds_a_large_object_that_the_tiles_do_not_recognise(size, box):
    model, image = spotter(), paint(size, [box])
    seeing, tiles = model.forward, iter(grid(*size, TILE, 0.2))
    model.forward = lambda *inputs: detections([[]]) if next(tiles, None) else seeing(*inputs)
    (found,) = model.predict(image, batch_size=1)
    assert_close(found["boxes"], torch.tensor([box]).float(), atol=12, rtol=0)


def test_a_large_object_and_its_pieces_are_one():
    assert_finds(spotter(), (256, 320), [[40, 30, 250, 200], [280, 220, 290, 230]], atol=8)


def merged(left, right, whole=(), class_agnostic=False):
    """Of two tiles that share x from 80 to 100."""
    windows = [Window(0, 0, 100, 100), Window(80, 0, 180, 100), Window(0, 0, 180, 100)]
    boxes, scores, labels = merging.merge(detections([left, right, [*whole]]), windows, class_agnostic)
    return torch.cat([boxes, scores[:, None], labels[:, None]], 1).tolist()


def test_objects_of_two_classes_stay_apart_unless_suppression_is_class_agnostic():
    first, second = [50, 10, 100, 40, 0.5, 0], [80, 10, 130, 40, 0.75, 1]
    assert merged([first], [second]) == [second, first]
    assert merged([first], [second], class_agnostic=True) == [[50, 10, 130, 40, 0.75, 1]]


def test_a_sliver_yields_to_the_neighbour_even_if_it_is_mistaken_for_another_class():
    assert merged([[92, 10, 100, 40, 1, 1]], [whole := [92, 10, 130, 40, 0.5, 0]]) == [whole]


def test_two_boxes_of_an_object_that_fills_the_overlap_do_not_yield_to_each_other():
    assert merged([[83, 10, 99, 40, 0.5, 0]], [[81, 10, 97, 40, 0.75, 0]]) == [[83, 10, 97, 40, 0.75, 0]]


def test_soft_nms_runners_up_keep_their_scores_and_pair_with_each_other():
    best, second = [84, 10, 96, 40, 0.75, 0], [84, 12, 96, 42, 0.125, 0]
    assert merged([best, second], [[*second[:4], 0.5, 0], [*best[:4], 0.0625, 0]]) == [best, second]


def test_a_faint_box_does_not_tie_two_confident_objects_together():
    first, second = [10, 10, 70, 90, 0.75, 0], [110, 10, 170, 90, 0.5, 0]
    assert merged([first], [second], [[5, 5, 175, 95, 0.03125, 0]]) == [first, second]


@pytest.mark.parametrize("coarse", [0.3, 0.95])
@pytest.mark.parametrize(("end", "start"), [(120, 200), (150, 190)])
def test_a_coarse_box_around_two_confident_objects_does_not_make_them_one(end, start, coarse):
    first, second = [80, 30, end, 70], [start, 30, 260, 70]
    pieces = [[], [[*first, 0.9, 0]], [[*second, 0.9, 0]], [], [[80, 30, 260, 70, coarse, 0]]]
    boxes, *_ = merging.merge(detections(pieces), [*grid(100, 340, 100, 0.2), Window(0, 0, 340, 100)], False)
    assert sorted(boxes.tolist()) == [first, second]


def test_the_tiles_place_a_large_objects_sides_and_not_the_coarse_view():
    windows = [*grid(100, 340, 100, 0.2), Window(0, 0, 340, 100)]
    pieces = [[[40, 10, 100, 90, 0.8, 0]], [[80, 10, 135, 90, 0.7, 0]], [], [], [[25, 0, 160, 80, 0.9, 0]]]
    assert merging.merge(detections(pieces), windows, False)[0].tolist() == [[40, 10, 135, 90]]


@settings(max_examples=60, deadline=None)
@given(st.integers(1, 300), st.integers(101, 900), st.floats(0.05, 0.5), st.booleans(), st.integers(0, 2**32))
def test_no_merge_gives_an_inverted_box_or_one_outside_the_image(height, width, overlap, class_agnostic, seed):
    windows = [window for side in level_sides(height, width, 100) for window in grid(height, width, side, overlap)]
    generator, frames = torch.Generator().manual_seed(seed), torch.tensor(windows).float().view(-1, 1, 2, 2)
    shares = (torch.rand(len(windows), 3, 2, 2, generator=generator) * 1.6 - 0.3).clamp(0, 1).sort(2).values
    scores, labels = torch.rand(2, len(windows), 3, generator=generator)
    # The first boxes form a hard case: confident pieces, each cut at one side, under a faint box around everything.
    starts = torch.randint(2, (len(windows),), generator=generator) / 2
    shares[:, 0, :, 0], shares[:, 0, :, 1] = torch.stack([starts, starts + 0.5], 1), torch.tensor([0.0, 1.0])
    scores[:, 0], labels[:, 0] = 0.8 + scores[:, 0] / 5, 0
    shares[-1, 0, :, 0], scores[-1, 0] = torch.tensor([0.0, 1.0]), 0.3
    boxes = frames[:, :, :1].lerp(frames[:, :, 1:], shares).flatten(2)
    found = Detections(boxes, scores, labels.round().long(), torch.randint(4, (len(windows),), generator=generator))
    joined, *_ = merging.merge(found, windows, class_agnostic)
    assert (joined[:, :2] <= joined[:, 2:]).all()
    assert (joined >= 0).all() and (joined[:, 2:] <= torch.tensor([width, height])).all()


def test_a_faint_box_does_not_stretch_a_confident_one():
    piece = [40, 10, 100, 90, 0.75, 0]
    assert merged([piece], [], [[35, 5, 175, 95, 0.03125, 0]]) == [piece]


def test_a_long_object_stays_one_although_its_middle_scores_less_than_its_ends():
    windows = [*grid(100, 260, 100, 0.2), Window(0, 0, 260, 100)]
    pieces = [[[20, 10, 100, 30, 0.75, 0]], [[80, 10, 180, 30, 0.25, 0]], [[160, 10, 240, 30, 0.5, 0]], []]
    assert merging.merge(detections(pieces), windows, False)[0].tolist() == [[20, 10, 240, 30]]


def test_a_coarse_view_does_not_answer_for_small_objects():
    assert merged([], [], [[5, 5, 15, 15, 1, 0], large := [20, 20, 70, 70, 0.5, 0]]) == [large]


def test_nms_iou_holds_between_tiles():
    rows = iter([[[53, 10, 62, 30, 0.75, 0]], [[2, 24, 11, 44, 0.5, 0]], []] * 2)  # their IoU is 0.18
    for nms_iou, count in ((0.5, 2), (0.1, 1)):
        model = spotter(nms="hard", nms_iou=nms_iou)
        model.forward = lambda *_: detections([next(rows)])
        assert len(model.predict(paint((64, 115), []), batch_size=1)[0]["boxes"]) == count


def test_batches_have_one_shape_and_an_empty_scene_has_no_detections():
    shapes = []
    (found,) = spotter(shapes).predict(paint((150, 900), []), batch_size=5)
    assert {shape[1:] for shape in shapes} == {(3, 64, 64)} and {shape[0] for shape in shapes[:-1]} == {5}
    assert [(x.shape, x.dtype) for x in found.values()] == [
        ((0, 4), torch.float32),
        ((0,), torch.float32),
        ((0,), torch.int64),
    ]


def test_a_large_view_reaches_the_device_in_bands(monkeypatch):
    image = resize(torch.randint(0, 256, (3, 6, 8), dtype=torch.uint8), (601, 803))
    moved = []
    monkeypatch.setattr(tiling, "_BAND_PIXELS", 50_000)
    monkeypatch.setattr(tiling, "resize", lambda band, size: moved.append(band[0].numel()) or resize(band, size))
    shrunk = tiling._shrunk(View(image, (48, 64), (0, 0, 803, 601)), TILE, image.device).pixels
    assert sum(moved) == 601 * 803 and max(moved) < 60_000
    assert (shrunk.int() - resize(image, (48, 64))).abs().max() < 12


def test_a_checkpoint_remembers_its_tiles_and_small_images_are_not_cut(tmp_path):
    images = [torch.randint(0, 256, (3, *size), dtype=torch.uint8) for size in [(40, 90), (130, 200), (1, 300)]]
    torch.manual_seed(0)
    plain = fastdet.models.create("cascade-rcnn-r50", 3, backbone="resnet10t", max_detections=5, **small.CASCADE)
    save_model(plain.with_options(tile=90), tmp_path / "tiled.safetensors")
    model = fastdet.load(tmp_path / "tiled.safetensors")
    found = model.predict(images)
    assert_close(found[0], plain.predict(images[0])[0], atol=0, rtol=0)
    assert len(found[1]["boxes"]) > 5 and (found[1]["scores"].diff() <= 0).all()
    for image, result in zip(images, found, strict=True):
        assert ((result["boxes"] >= 0) & (result["boxes"] <= torch.tensor(image.shape[:0:-1] * 2))).all()
    assert_close(model.optimize().predict(images[1])[0]["scores"], found[1]["scores"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"tile": 8}, {"tile": -1}, {"tile": True}, {"tile_overlap": 0.9}])
def test_bad_options_are_named(options):
    with pytest.raises(FastdetError, match=next(iter(options))):
        configure("ssd300", **options)
