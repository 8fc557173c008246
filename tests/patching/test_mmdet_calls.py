"""Each routed call of mmcv and MMDetection against its original on compiled mmcv, options and leftovers included."""

import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastdet
from baselines.mmdetection import import_mmdet
from harness.inputs import clustered_boxes, distinct_scores, object_boxes
from tests.interop.peers import needs_mmdet
from tests.patching.watching import OpNames, both_ways, calls

pytestmark = needs_mmdet

HARD = {"type": "nms", "iou_threshold": 0.5}
SOFT = {"type": "soft_nms", "iou_threshold": 0.5, "min_score": 0.04}


@pytest.fixture
def mmcv_ops():
    import_mmdet()
    torch.manual_seed(0)
    return sys.modules["mmcv.ops"]


@pytest.fixture
def models(mmcv_ops):
    return sys.modules["mmdet.models"]


def same(work, *ran):
    torch.testing.assert_close(*both_ways("mmdet", work, ran), rtol=1e-4, atol=1e-4)


def with_gradients(function, *inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    result = function(*inputs)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    return result, torch.autograd.grad(result, inputs, weights)


def candidates():
    boxes, owners = clustered_boxes(300, 100, 100, objects=6)
    return boxes, distinct_scores(300), owners % 3


@pytest.mark.parametrize("options", [{}, {"offset": 1}, {"score_threshold": 0.5, "max_num": 20}])
def test_nms(mmcv_ops, options):
    boxes, scores, _ = candidates()
    same(lambda: mmcv_ops.nms(boxes, scores, 0.5, **options), "nms")
    same(lambda: mmcv_ops.nms(boxes.numpy(), scores.numpy(), 0.5, **options), "nms")


def test_soft_nms(mmcv_ops):
    boxes, scores, _ = candidates()
    same(lambda: mmcv_ops.soft_nms(boxes, scores, iou_threshold=0.4, method="gaussian"), "soft_nms")


@pytest.mark.parametrize(
    ("config", "ran"),
    [
        (HARD, ["batched_nms"]),
        (HARD | {"split_thr": 100}, ["batched_nms"]),
        (SOFT, ["soft_nms"]),
        ({"type": "soft_nms", "method": "gaussian", "sigma": 0.3}, ["soft_nms"]),
        (HARD | {"max_num": 10}, ["nms"]),
        (HARD | {"class_agnostic": True}, ["nms"]),
        (HARD | {"class_agnostic": True, "split_thr": 100}, ["nms"]),
        (None, []),
    ],
)
def test_batched_nms(mmcv_ops, config, ran):
    inputs = candidates()
    same(lambda: mmcv_ops.batched_nms(*inputs, config), *ran)


def test_batched_nms_takes_the_function_for_its_name(mmcv_ops):
    inputs = candidates()
    same(lambda: mmcv_ops.batched_nms(*inputs, HARD | {"type": mmcv_ops.nms}), "batched_nms")


def test_batched_nms_passes_gradients_on(mmcv_ops):
    boxes, scores, labels = candidates()
    same(lambda: with_gradients(lambda *x: mmcv_ops.batched_nms(*x, labels, HARD)[0], boxes, scores), "batched_nms")


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ({}, "multiclass_nms"),
        ({"nms_cfg": SOFT}, "multiclass_nms"),
        ({"score_thr": 1.0}, "multiclass_nms"),
        ({"max_num": -1}, "batched_nms"),
        ({"return_inds": True}, "batched_nms"),
        ({"score_factors": torch.linspace(0.5, 1, 100)}, "batched_nms"),
    ],
)
@pytest.mark.parametrize("columns", [4, 12])
def test_multiclass_nms(models, options, ran, columns):
    boxes, scores = candidates()[0].view(100, 12)[:, :columns].contiguous(), distinct_scores(400).view(100, 4)
    options = {"score_thr": 0.3, "nms_cfg": HARD, "max_num": 50} | options
    same(lambda: models.layers.multiclass_nms(boxes, scores, **options), ran)


@pytest.mark.parametrize(
    ("layer", "levels", "scale", "ran"),
    [
        ({}, 3, None, ["multiscale_roi_align"]),
        ({"aligned": False, "sampling_ratio": 2}, 2, None, ["multiscale_roi_align"]),
        ({}, 1, None, ["multiscale_roi_align"]),
        ({}, 3, 1.3, ["roi_align"]),
        ({"pool_mode": "max"}, 3, None, []),
    ],
)
def test_single_roi_extractor(models, layer, levels, scale, ran):
    extractor = models.SingleRoIExtractor({"type": "RoIAlign", "output_size": (3, 2), **layer}, 5, [2, 4, 8], 8)
    maps = [torch.randn(2, 5, side, side) for side in (64, 32, 16)[:levels]]
    rois = torch.cat([torch.randint(2, (40, 1)), object_boxes(40, 128, 128)], 1)
    same(lambda: with_gradients(lambda *maps: extractor(maps, rois, scale), *maps), *ran)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_the_mask_head_gives_the_librarys_logits_and_layout(models, count):
    head, pooled = models.FCNMaskHead(in_channels=4, conv_out_channels=4).eval(), torch.randn(count, 4, 14, 14)
    with torch.no_grad():
        expected = head(pooled)
        with fastdet.patch("mmdet") as patch:
            torch.testing.assert_close(head(pooled), expected, check_stride=count > 1)
    assert calls(patch, "FCNMaskHead.forward") == (count > 0)


def test_an_extractor_with_levels_of_its_own_keeps_them(models):
    class Coarsest(models.SingleRoIExtractor):
        def map_roi_levels(self, rois, num_levels):
            return torch.full((len(rois),), num_levels - 1)

    extractor = Coarsest({"type": "RoIAlign", "output_size": 2}, 1, [1, 2])
    maps = [torch.randn(1, 1, 8, 8), torch.randn(1, 1, 4, 4)]
    with pytest.warns(UserWarning, match=r"Coarsest\.map_roi_levels has code of its own"):
        same(lambda: extractor(maps, torch.tensor([[0.0, 1, 1, 5, 5]])), "roi_align")


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ({"weight": torch.linspace(0, 1, 50), "avg_factor": 7}, ["sigmoid_focal_loss"]),
        ({"avg_factor": torch.tensor(0.5)}, ["sigmoid_focal_loss"]),
        ({"weight": torch.linspace(0, 1, 200), "avg_factor": 7}, []),
        ({"reduction_override": "none", "avg_factor": 7}, []),
    ],
)
def test_focal_loss(models, options, ran):
    loss = models.FocalLoss(gamma=1.5, alpha=0.4, loss_weight=2.0)
    logits, labels = torch.randn(50, 4) * 3, torch.randint(5, (50,))
    same(lambda: with_gradients(lambda x: loss(x, labels, **options), logits), *ran)


def test_a_label_beyond_the_classes_stays_an_error(models):
    with fastdet.patch("mmdet"), pytest.raises(RuntimeError, match="Class values must be smaller"):
        models.FocalLoss()(torch.zeros(1, 4), torch.tensor([5]), avg_factor=1)


@pytest.mark.parametrize(("reduction", "divisor"), [("sum", 1), ("mean", 50)])
def test_the_focal_loss_that_a_gpu_calls(mmcv_ops, models, reduction, divisor):
    logits, labels = torch.randn(50, 4) * 3, torch.randint(-1, 6, (50,))
    one_hot = labels[:, None] == torch.arange(4)
    formula = models.losses.focal_loss.py_sigmoid_focal_loss
    expected = with_gradients(lambda x: formula(x, one_hot, None, 1.5, 0.4, "sum") / divisor, logits)
    with fastdet.patch("mmdet"):
        found = with_gradients(lambda x: mmcv_ops.SigmoidFocalLoss(1.5, 0.4, reduction=reduction)(x, labels), logits)
    torch.testing.assert_close(found, expected)


def test_the_attention_that_a_gpu_calls(mmcv_ops):
    attention, shapes = mmcv_ops.multi_scale_deform_attn, torch.tensor([[4, 5], [2, 3]])
    inputs = torch.randn(2, 26, 2, 8), torch.rand(2, 7, 2, 2, 3, 2) * 1.2 - 0.1, torch.rand(2, 7, 2, 2, 3)
    expected = with_gradients(lambda v, *x: attention.multi_scale_deformable_attn_pytorch(v, shapes, *x), *inputs)
    function, starts = attention.MultiScaleDeformableAttnFunction, torch.tensor([0, 20])
    with fastdet.patch("mmdet"):
        found = with_gradients(lambda v, *x: function.apply(v, shapes, starts, *x, 64), *inputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("modulated", "size"), [(False, (4, 5)), (True, (4, 5)), (True, (8, 9))])
def test_torchvisions_deformable_convolution_equals_the_compiled_one(mmcv_ops, monkeypatch, modulated, size):
    """The output is 4 by 5. DyHead passes larger offsets."""
    from fastdet.patching.mmdet import stand_in

    kind = mmcv_ops.ModulatedDeformConv2d if modulated else mmcv_ops.DeformConv2d
    layer = kind(8, 6, (3, 2), stride=2, padding=1, dilation=2, groups=2, deform_groups=4)
    inputs = [torch.randn(2, 8, 9, 10), torch.randn(2, 48, *size), *[torch.rand(2, 24, *size)] * modulated]
    parameters = {name: torch.randn_like(value) for name, value in layer.named_parameters()}

    def convolve(*values):
        own = dict(zip(parameters, values[len(inputs) :], strict=True))
        return torch.func.functional_call(layer, own, values[: len(inputs)])

    expected = with_gradients(convolve, *inputs, *parameters.values())
    monkeypatch.setattr(sys.modules["mmcv.ops.nms"], "ext_module", stand_in)  # as with mmcv-lite
    with fastdet.patch("mmdet"), OpNames() as watched:
        found = with_gradients(convolve, *inputs, *parameters.values())
    assert "torchvision::deform_conv2d" in watched.names
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_ssd_predicts_only_when_patched(models):
    anchors = {"type": "AnchorGenerator", "strides": [8], "ratios": [1], "scales": [1]}
    config = sys.modules["mmengine"].ConfigDict(nms=HARD, max_per_img=3)
    head = models.SSDHead(2, [4], anchor_generator=anchors, test_cfg=config)
    outputs = head([torch.randn(1, 4, 3, 3)])
    with pytest.raises(AttributeError, match="loss_cls"):
        head.predict_by_feat(*outputs, batch_img_metas=[{"img_shape": (24, 24)}])
    with fastdet.patch("mmdet"):
        assert len(head.predict_by_feat(*outputs, batch_img_metas=[{"img_shape": (24, 24)}])[0]) == 3


def test_a_name_imported_earlier_follows_the_patch_and_backward_may_come_after_its_undoing(mmcv_ops):
    roi_align, maps, rois = (
        mmcv_ops.roi_align,
        torch.randn(1, 2, 6, 6, requires_grad=True),
        torch.tensor([[0.0, 1, 1, 4, 5]]),
    )
    expected = torch.autograd.grad(roi_align(maps, rois, 2).sum(), maps)
    with fastdet.patch("mmdet") as patch:
        pooled = roi_align(maps, rois, 2)
    assert calls(patch, "RoIAlignFunction.forward") == 1 and mmcv_ops.roi_align is roi_align
    torch.testing.assert_close(torch.autograd.grad(pooled.sum(), maps), expected)


def test_keywords_get_what_they_get_unpatched(mmcv_ops):
    maps, rois = torch.randn(1, 2, 6, 6), torch.tensor([[0.0, 1, 1, 4, 5]])

    def work():
        try:
            return mmcv_ops.roi_align(maps, rois, output_size=2, spatial_scale=0.5).shape
        except TypeError as error:  # older torch takes no keywords in `apply`
            return str(error)

    expected = work()
    with fastdet.patch("mmdet"):
        assert work() == expected


def test_roi_align_through_torchvision_stays_aligned_and_leaves_the_rois_alone(mmcv_ops):
    layer, maps, rois = (
        mmcv_ops.RoIAlign(2, use_torchvision=True),
        torch.randn(1, 2, 6, 6),
        torch.tensor([[0.0, 1, 1, 4, 5]]),
    )
    expected = layer(maps, rois)
    with fastdet.patch("mmdet", "torchvision") as patch:
        torch.testing.assert_close(layer(maps, rois), expected)
    assert rois.tolist() == [[0, 1, 1, 4, 5]] and calls(patch, "ops.roi_align") == 1


def test_a_half_precision_focal_loss_with_fp32_weights_stays_finite(models):
    arguments = torch.zeros(7000, 80).half(), torch.full((7000,), 80), torch.ones(7000), 50
    found, expected = both_ways("mmdet", lambda: models.FocalLoss()(*arguments), [])
    assert found.dtype == torch.float32 and found == expected == pytest.approx(1456.05, abs=0.01)


def test_a_layer_with_its_own_forward_keeps_it(models):
    extractor = models.SingleRoIExtractor({"type": "RoIAlign", "output_size": 2}, 1, [1])
    extractor.roi_layers[0].forward = lambda *args, forward=extractor.roi_layers[0].forward: -forward(*args)
    maps = [torch.randn(1, 1, 8, 8)]
    with pytest.warns(UserWarning, match=r"RoIAlign\.forward has code of its own"):
        same(lambda: extractor(maps, torch.tensor([[0.0, 1, 1, 5, 5]])), "roi_align")


def test_a_routed_function_compiles(mmcv_ops):
    layer, maps, rois = mmcv_ops.RoIAlign(2), torch.randn(1, 2, 6, 6), torch.tensor([[0.0, 1, 1, 4, 5]])
    expected = with_gradients(lambda x: layer(x, rois), maps)
    with fastdet.patch("mmdet"):
        compiled = torch.compile(layer, backend="aot_eager")
        torch.testing.assert_close(with_gradients(lambda x: compiled(x, rois), maps), expected)


def test_a_subclass_of_a_function_keeps_its_forward(mmcv_ops):
    class Doubled(sys.modules["mmcv.ops.roi_align"].RoIAlignFunction):
        @staticmethod
        def forward(ctx, input):
            return input * 2

    same(lambda: Doubled.apply(torch.ones(1)))


def test_verification_compares_a_backward_pass_under_activation_checkpointing(mmcv_ops):
    maps, rois = torch.randn(1, 4, 8, 8), torch.tensor([[0.0, 1, 1, 6, 6]])

    def pool(maps):
        return checkpoint(lambda maps: mmcv_ops.roi_align(maps, rois, 2).sin(), maps, use_reentrant=False)

    expected = with_gradients(pool, maps)
    with fastdet.patch("mmdet", verify=True) as patch:
        torch.testing.assert_close(with_gradients(pool, maps), expected, rtol=0, atol=0)
    (row,) = [row for row in patch.usage if row.name.endswith("RoIAlignFunction.backward") and row.calls]
    assert row.kind == "compared" and row.difference < 1e-5
