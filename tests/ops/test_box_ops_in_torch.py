"""What all the box ops owe to PyTorch's stack: tracing, modes, threads and repeatability."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastdet import ops
from fastdet.ops import reference
from tests.ops.boxes import assert_same, clustered_boxes

DETECTION = {"score_threshold": 0.2, "iou_threshold": 0.5, "max_detections": 30, "top_k": 900}
MATCHING = {"positive_iou": 0.6, "negative_iou": 0.3}

# Each takes `fastdet.ops` or its reference, boxes [2, N, 4], scores [2, N, 3] and whole numbers [2, N] from -2 to 2.
STATIC = {
    "multiclass_nms": lambda of, boxes, scores, _: of.multiclass_nms(boxes, scores, **DETECTION),
    "multiclass_soft": lambda of, boxes, scores, _: of.multiclass_nms(boxes, scores, method="linear", **DETECTION),
    "ciou": lambda of, boxes, scores, _: of.complete_box_iou_loss(boxes[0], boxes[1]),
    "ciou_mean": lambda of, boxes, scores, _: of.complete_box_iou_loss(
        boxes[0], boxes[1], "mean", weight=scores[0, :, 0]
    ),
    "giou": lambda of, boxes, scores, _: of.generalized_box_iou_loss(boxes[0], boxes[1], "sum"),
    "pairwise_giou": lambda of, boxes, *_: of.generalized_box_iou(boxes, boxes[0, :5]),
    "focal_labels": lambda of, boxes, scores, numbers: of.sigmoid_focal_loss(
        boxes / 50 - 3, numbers + 2, reduction="mean", weight=scores[..., 0]
    ),
    "focal_targets": lambda of, boxes, scores, _: of.sigmoid_focal_loss(boxes[..., :3] / 50 - 3, scores, gamma=1.5),
    "match_priors": lambda of, boxes, _, numbers: of.match_priors(
        boxes[0, 5:], boxes[:, :5], numbers[:, 0] + 3, force="bipartite", **MATCHING
    ),
    "hard_negative_mask": lambda of, _, scores, numbers: of.hard_negative_mask(scores[..., 0], numbers, 0.1),
    "sample_matches": lambda of, _, scores, numbers: of.sample_matches(numbers, 12, 0.25, keys=scores[..., 0].float()),
    "encode_boxes": lambda of, boxes, *_: of.encode_boxes(boxes, boxes[0].flip(0)),
    "linear_assignment": lambda of, _, scores, numbers: of.linear_assignment(scores, numbers[:, 0].abs()),
    "task_aligned_assign": lambda of, boxes, scores, numbers: of.task_aligned_assign(
        scores, boxes, boxes[0, :, :2] + 3, boxes[:, :5], numbers[:, :5].abs(), numbers[:, 0] + 3
    ),
    "dynamic_k_assign": lambda of, boxes, scores, numbers: of.dynamic_k_assign(
        scores, boxes, boxes[0, :, :2] + 3, numbers[0] + 8, boxes[:, :5], numbers[:, :5].abs(), numbers[:, 0] + 3
    ),
    "multibox_losses": lambda of, boxes, scores, numbers: torch.stack(
        of.multibox_losses(boxes, boxes[..., :3] * scores / 50, boxes[0], boxes[:, :3], numbers[:, :3] % 2, numbers)
    ),
}
CASES = STATIC | {
    "nms": lambda of, boxes, scores, _: of.nms(boxes[0], scores[0, :, 0], 0.5),
    "batched_nms": lambda of, boxes, scores, numbers: of.batched_nms(boxes[0], scores[0, :, 0], numbers[0], 0.5),
    "soft_nms": lambda of, boxes, scores, numbers: of.soft_nms(
        boxes[0], scores[0, :, 0], idxs=numbers[0], max_output=40
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def inputs(count, device="cpu"):
    boxes, scores = clustered_boxes(2, count).to(device), torch.rand(2, count, 3).to(device)
    return boxes.requires_grad_(), scores, torch.randint(-2, 3, (2, count)).to(device)


def with_gradient(function, *arguments):
    results = tree_leaves(function(*arguments))
    return [*results, *torch.autograd.grad(results[0].sum(), arguments[-3])] if results[0].requires_grad else results


class Module(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, boxes, scores, numbers):
        return self.case(ops, boxes, scores, numbers)


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastdet":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@each_case
@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_opcheck(device, case):
    with OpRecorder() as recorder:
        with_gradient(case, ops, *inputs(20, device))
    assert recorder.calls
    for op, args in recorder.calls:
        differentiable = "backward" not in op.name()
        leaves = [
            x.detach().requires_grad_(differentiable and x.is_floating_point()) if torch.is_tensor(x) else x
            for x in args
        ]
        torch.library.opcheck(op, leaves)


@each_case
def test_one_compiled_graph_serves_every_size(case):
    torch.compiler.reset()
    compiled = torch.compile(Module(case), fullgraph=True, dynamic=True, backend="aot_eager")
    for count, stance in [(20, "default"), (77, "fail_on_recompile")]:
        arguments = inputs(count)
        with torch.compiler.set_stance(stance):
            assert_same(with_gradient(compiled, *arguments), with_gradient(case, ops, *arguments))


@each_case
def test_an_exported_program_keeps_results_and_gradients(case):
    rows = {1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Module(case), inputs(20), dynamic_shapes=(rows, rows, rows)).module()
    arguments = inputs(77)
    assert_same(with_gradient(exported, *arguments), with_gradient(case, ops, *arguments))


@pytest.mark.parametrize("case", STATIC.values(), ids=STATIC)
def test_static_ops_need_no_values(case):
    arguments = inputs(20)
    expected = [(each.shape, each.dtype) for each in with_gradient(case, ops, *arguments)]
    with FakeTensorMode() as mode:
        fakes = with_gradient(case, ops, *map(mode.from_tensor, arguments))
    assert [(each.shape, each.dtype) for each in fakes] == expected


@each_case
def test_autocast_inference_and_deterministic_modes_change_nothing(backend, case):
    arguments = inputs(40, backend.device)
    expected = with_gradient(case, ops, *arguments)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(backend.device.type, dtype=torch.bfloat16):
            assert_same(with_gradient(case, ops, *arguments), expected)
    finally:
        torch.use_deterministic_algorithms(False)
    with torch.inference_mode():
        results = tree_leaves(case(ops, *arguments))
    assert_same(results, expected[: len(results)])


@each_case
def test_python_threads_get_the_same_bits(backend, case):
    batches = [inputs(count, backend.device) for count in (60, 300)]
    expected = [with_gradient(case, ops, *arguments) for arguments in batches]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arguments: with_gradient(case, ops, *arguments), batches * 2))
    assert_same(results, expected * 2)


@each_case
def test_any_number_of_cpu_threads_gives_the_same_bits(case):
    arguments, before, results = inputs(90_001), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(with_gradient(case, ops, *arguments))
    finally:
        torch.set_num_threads(before)
    assert_same(*results)


@each_case
def test_the_order_of_emulated_threads_does_not_matter(emulator, case):
    arguments, results = inputs(600), []
    for seed in (1, 2):
        emulator.reset(seed)
        results.append(with_gradient(case, ops, *arguments))
    assert_same(*results)


def test_a_threaded_scan_of_one_image_matches_the_reference():
    boxes, scores, before = (
        clustered_boxes(1, 30_000),
        torch.rand(1, 30_000, 10).round(decimals=3),
        torch.get_num_threads(),
    )
    options = {"score_threshold": 0.5, "iou_threshold": 0.1, "max_detections": 100, "top_k": 300}
    torch.set_num_threads(3)
    try:
        results = ops.multiclass_nms(boxes, scores, **options)
    finally:
        torch.set_num_threads(before)
    assert_same(results, reference.multiclass_nms(boxes, scores, **options))
