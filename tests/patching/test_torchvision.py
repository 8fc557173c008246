"""torchvision's six detectors and its ops give the same results patched and unpatched."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torchvision import ops
from torchvision.models import detection, mobilenet_v3_small, resnet
from torchvision.models.detection.anchor_utils import AnchorGenerator

import fastdet
from fastdet.ops import _native
from harness.inputs import object_boxes
from libraries import first_draws
from tests.ops.test_torchvision_detectors import CLASSES, FEW_ROIS, Pyramid, small_faster_rcnn, small_ssd
from tests.patching.training import SIDE, assert_same_training, batches
from tests.patching.watching import OpNames, both_ways, calls, gradients
from tests.torchscript import HAS_TORCHSCRIPT, needs_torchscript

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*quantized"),
    pytest.mark.usefixtures("known_torchvision"),
]
SIZES = [[24], [48], [96], [192]]
MATCHING = {"box_iou", "match_priors", "encode_boxes"}
RCNN = {"batched_nms", "multiclass_nms", "multiscale_roi_align", "sample_matches", *MATCHING}


def rcnn(kind, **heads):
    anchors = AnchorGenerator(SIZES, [[0.5, 1, 2]] * 4)
    boxes = detection.faster_rcnn.FastRCNNPredictor(1024, CLASSES)
    return kind(Pyramid(8), None, 160, 192, rpn_anchor_generator=anchors, box_predictor=boxes, **FEW_ROIS, **heads)


def small_rcnn_at(side):
    head, predictor = detection.faster_rcnn.TwoMLPHead(8 * 49, 16), detection.faster_rcnn.FastRCNNPredictor(16, CLASSES)
    anchors = AnchorGenerator([[6], [12], [24], [48]], [[1]] * 4)
    parts = {"rpn_anchor_generator": anchors, "box_head": head, "box_predictor": predictor}
    return detection.FasterRCNN(Pyramid(8), None, side, side, **parts, **FEW_ROIS)


def mask_rcnn():
    head, predictor = detection.mask_rcnn.MaskRCNNHeads(8, [8], 1), detection.mask_rcnn.MaskRCNNPredictor(8, 8, CLASSES)
    return rcnn(detection.MaskRCNN, mask_head=head, mask_predictor=predictor, box_detections_per_img=10)


def keypoint_rcnn():
    head = detection.keypoint_rcnn.KeypointRCNNHeads(8, [8])
    predictor = detection.keypoint_rcnn.KeypointRCNNPredictor(8, 2)
    return rcnn(detection.KeypointRCNN, keypoint_head=head, keypoint_predictor=predictor, box_detections_per_img=10)


def dense(kind, ratios):
    anchors = AnchorGenerator(SIZES, [ratios] * 4)
    model = kind(Pyramid(32, 32), CLASSES, 96, 128, anchor_generator=anchors, score_thresh=0.001, detections_per_img=20)
    for weight in model.head.classification_head.parameters():
        if weight.dim() == 4:  # with torchvision's small initial weights, some scores would be tied
            torch.nn.init.kaiming_normal_(weight)
    return model


def scene(device):
    images = [torch.rand(3, 160, 192).to(device), torch.rand(3, 160, 170).to(device)]
    boxes = torch.tensor([[8.3, 11.2, 47.9, 60.1], [55.4, 20.7, 166.2, 151.6]])
    truth = {
        "boxes": boxes,
        "labels": torch.tensor([1, 3]),
        "keypoints": torch.cat([boxes.view(2, 2, 2).lerp(boxes.view(2, 2, 2).flip(1), 0.3), torch.ones(2, 2, 1)], 2),
    }
    masks = [(torch.rand(2, *image.shape[1:]) > 0.5).byte() for image in images]
    return images, [{key: value.to(device) for key, value in (truth | {"masks": own}).items()} for own in masks]


@pytest.mark.parametrize(
    ("build", "ran"),
    [
        (small_faster_rcnn, RCNN),
        (mask_rcnn, RCNN | {"roi_align"}),
        (keypoint_rcnn, RCNN),
        (lambda: dense(detection.RetinaNet, [0.5, 1, 2]), {"batched_nms", "sigmoid_focal_loss", *MATCHING}),
        (lambda: dense(detection.FCOS, [1]), {"batched_nms", "sigmoid_focal_loss", "generalized_box_iou_loss"}),
        (small_ssd, {"multiclass_nms", "hard_negative_mask", *MATCHING}),
    ],
    ids=["faster", "mask", "keypoint", "retinanet", "fcos", "ssd"],
)
def test_detections_losses_and_gradients(backend, monkeypatch, build, ran):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = build().to(backend.device)  # before the patch
    images, targets = scene(backend.device)

    def work():
        with torch.no_grad():
            detections = model.eval()(images)
        assert all(len(found["boxes"]) > 5 for found in detections)
        losses = model.train()(images, targets)
        return detections, losses, gradients(model, sum(losses.values()))

    with first_draws():
        assert_close(*both_ways("torchvision", work, ran), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("build", "route", "rate"),
    [
        (lambda: small_rcnn_at(SIDE), "select_training_samples", 0.02),
        pytest.param(lambda: dense(detection.RetinaNet, [0.5, 1, 2]), "compute_loss", 0.002, marks=pytest.mark.slow),
        pytest.param(lambda: dense(detection.FCOS, [1]), "compute_loss", 0.02, marks=pytest.mark.slow),
        pytest.param(small_ssd, "compute_loss", 0.02, marks=pytest.mark.slow),
    ],
    ids=["faster", "retinanet", "fcos", "ssd"],
)
def test_training_on_real_images_follows_the_same_curve(shared_data, build, route, rate):
    def loss(model, images, truth):
        return sum(model(list(images), [own | {"labels": own["labels"] + 1} for own in truth]).values())

    with first_draws():
        assert_same_training("torchvision", route, build(), loss, batches(shared_data), rate)


def test_ssds_detections_keep_their_gradient():
    model, (images, _) = small_ssd().eval(), scene("cpu")
    assert_close(*both_ways("torchvision", lambda: gradients(model, model(images)[0]["scores"].sum()), ["batched_nms"]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("name", ["", "generalized_", "distance_", "complete_"])
def test_overlaps_and_their_losses_keep_the_librarys_dtype(name, dtype):
    first, second = (object_boxes(9, 100, 100).round().to(dtype) for _ in range(2))
    overlap = getattr(ops, f"{name}box_iou")
    expected = overlap(first, second[:4])
    with fastdet.patch("torchvision") as patch:
        assert_close(overlap(first, second[:4]), expected)
    assert calls(patch, f"{name}box_iou") == (dtype in (torch.float32, torch.float64))
    if name:
        loss = getattr(ops, f"{name}box_iou_loss")
        assert_close(*both_ways("torchvision", lambda: loss(first, second), [f"{name}box_iou_loss"]))


@pytest.mark.parametrize(
    "pool", [ops.RoIAlign(3, 0.5, 2), ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=60)]
)
def test_pooled_maps_can_be_viewed_flat(pool):
    maps = {str(i): torch.rand(1, 4, 32 >> i, 32 >> i).to(memory_format=torch.channels_last) for i in range(2)}
    boxes, single = [object_boxes(30, 64, 64)], isinstance(pool, ops.RoIAlign)
    arguments = (maps["0"], boxes) if single else (maps, boxes, [(64, 64)])
    ran = ["roi_align" if single else "multiscale_roi_align"]
    assert_close(*both_ways("torchvision", lambda: pool(*arguments).view(30, -1), ran))


def test_what_fastdet_lacks_goes_to_torchvision():
    boxes, scores = object_boxes(9, 100, 100), torch.rand(9)
    quantized = (
        torch.quantize_per_tensor(boxes, 1, 0, torch.quint8),
        torch.quantize_per_tensor(scores, 0.01, 0, torch.quint8),
    )
    expected = ops.nms(*quantized, 0.1)
    with fastdet.patch("torchvision"), OpNames() as seen:
        assert_close(ops.nms(*quantized, 0.1), expected)
    assert seen.names and not any(name.startswith("fastdet") for name in seen.names)


@pytest.mark.skipif(not hasattr(torch.ops.torchvision, "box_iou_rotated"), reason="this release has no rotated IoU")
def test_rotated_overlaps():
    boxes = torch.cat([object_boxes(9, 100, 100), torch.rand(9, 1) * 90], 1)
    assert_close(*both_ways("torchvision", lambda: ops.box_iou(boxes, boxes, fmt="cxcywhr"), ["box_iou_rotated"]))


@needs_torchscript
@pytest.mark.parametrize("build", [mask_rcnn, small_ssd])
def test_a_model_scripted_under_the_patch_needs_no_fastdet(build):
    model, (images, _) = build().eval(), scene("cpu")
    with fastdet.patch("torchvision"), torch.no_grad():
        scripted = torch.jit.script(model)
        assert "fastdet::" not in str(scripted.inlined_graph)
        assert_close(scripted(images)[1], model(images), rtol=1e-3, atol=1e-5)


def test_traced_and_exported_graphs_keep_torchvisions_ops_and_compiled_ones_get_ours():
    pool, arguments = ops.RoIAlign(3, 1.0, 2), (torch.rand(1, 2, 9, 9), torch.tensor([[0.0, 1, 1, 7, 8]]))
    graphs = []
    with fastdet.patch("torchvision"):
        assert not HAS_TORCHSCRIPT or "torchvision::roi_align" in str(torch.jit.trace(pool, arguments).inlined_graph)
        for strict in (False, True):
            assert "torchvision.roi_align" in torch.export.export(pool, arguments, strict=strict).graph_module.code
        torch.compile(pool, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(*arguments)
    assert "fastdet.roi_align" in graphs[0].code


@pytest.mark.parametrize("name", ["gamma", "alpha"])
@pytest.mark.parametrize("value", [0.5, [0.25, 0.5, 0.75]], ids=["learned", "per class"])
def test_focal_loss_with_a_tensor_for_a_number(name, value):
    logits, number = torch.randn(5, 3, requires_grad=True), torch.tensor(value, requires_grad=True)

    def work():
        try:
            loss = ops.sigmoid_focal_loss(logits, torch.eye(5, 3), reduction="sum", **{name: number})
        except RuntimeError as error:  # torchvision takes no alpha for each class
            return str(error)
        return [each.tolist() for each in torch.autograd.grad(loss, [logits, number])]

    found, expected = both_ways("torchvision", work, [])
    assert found == expected and (name == "alpha" or not isinstance(found, str))


def test_focal_loss_keeps_channels_last():
    logits = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    found, expected = both_ways("torchvision", lambda: ops.sigmoid_focal_loss(logits, torch.ones_like(logits)), [])
    assert_close(found, expected, check_stride=True)


def test_the_loss_of_a_tiny_box_keeps_torchvisions_eps():
    box = torch.tensor([[0, 0, 1, 1]]) / 1024
    found, expected = both_ways("torchvision", lambda: ops.generalized_box_iou_loss(box, box), [])
    assert found == expected > 0.09


def test_a_classifier_runs():
    model, image = mobilenet_v3_small().eval(), torch.rand(1, 3, 32, 32)
    assert_close(*both_ways("torchvision", torch.no_grad()(lambda: model(image)), []))


def patched_and_not(work):
    """Without `OpNames`, under which the convolutions stay torch's."""
    with torch.no_grad():
        expected = work()
        with fastdet.patch("torchvision") as patch:
            assert_close(work(), expected, rtol=1e-4, atol=1e-4, check_stride=True)
    return patch


@pytest.fixture
def wide_block():
    if _native.instruction_set == "portable":
        pytest.skip("the kernel needs AVX2")
    return ops.Conv2dNormActivation(128, 128).eval(), torch.rand(1, 128, 17, 16)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_wide_convolution_blocks_keep_their_values_and_layout(wide_block, layout):
    block, maps = wide_block[0], wide_block[1].to(memory_format=layout)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        patched_and_not(lambda: block(maps))
    assert [event.name for event in profile.events()].count("fastdet::winograd") == 1
    with torch.no_grad():
        expected = block(maps)
        with fastdet.patch("torchvision"):
            graphs = [torch.fx.symbolic_trace(block), *([torch.jit.script(block)] if HAS_TORCHSCRIPT else [])]
            assert_close([graph(maps) for graph in graphs], [expected] * len(graphs), rtol=0, atol=0)
    assert "forward" not in vars(ops.Conv2dNormActivation)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 2 if func is torch.conv2d else result


def test_a_convolutions_own_code_always_runs(wide_block, monkeypatch):
    block, maps = wide_block

    def work():
        return block(maps)

    with Doubling():
        assert "a TorchFunctionMode is active" in patched_and_not(work).report()
    with block[0].register_forward_hook(lambda _, __, output: -output):
        assert "a layer has hooks" in patched_and_not(work).report()
    with monkeypatch.context() as edits:
        convolve = torch.nn.Conv2d._conv_forward
        edits.setattr(torch.nn.Conv2d, "_conv_forward", lambda *args: convolve(*args) + 1)
        assert calls(patched_and_not(work), "Conv2dNormActivation.forward") == 1
    block[0].forward = lambda x, forward=block[0].forward: forward(x) + x
    with pytest.warns(UserWarning, match=r"Conv2d\.forward has code of its own"):
        patched_and_not(work)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_stock_backbone_and_mask_head_hide_their_layout(layout):
    body = resnet.ResNet(resnet.BasicBlock, [1] * 4, norm_layer=ops.FrozenBatchNorm2d)
    backbone = detection.backbone_utils.BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [64, 128], 8)
    head, image, seen = detection.mask_rcnn.MaskRCNNHeads(8, [8, 8], 1), torch.rand(1, 3, 64, 64), []
    torch.nn.ModuleList([backbone, head]).to(memory_format=layout).eval()

    def work():
        levels = backbone(image)
        return levels["0"], levels["1"], head(levels["0"])

    patch, is_nchw = patched_and_not(work), layout == torch.contiguous_format
    assert calls(patch, "BackboneWithFPN.forward") == calls(patch, "MaskRCNNHeads.forward") == is_nchw
    for layer in (backbone.body["layer1"], head[0]):
        layer.register_forward_hook(lambda _, __, output: seen.append(output.is_contiguous(memory_format=layout)))
    patched_and_not(work)
    assert seen == [True] * 4
