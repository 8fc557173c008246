"""MMDetection's models, patched against unpatched on compiled mmcv."""

import pytest
import torch

from baselines.mmdetection import MmdetModel
from harness.checks import check_close
from harness.inputs import generated_image
from tests.interop.peers import needs_mmdet
from tests.patching.training import SIDE, assert_same_steps, assert_same_training, batches
from tests.patching.watching import both_ways

pytestmark = needs_mmdet


def under(prefix, **values):
    return {f"{prefix}.{key}": value for key, value in values.items()}


RESNET = under("backbone", depth=18, stem_channels=4, base_channels=4)
FPN = RESNET | under("neck", in_channels=[4, 8, 16, 32], out_channels=8)
DETR_LAYER = {
    "self_attn_cfg.embed_dims": 32,
    "ffn_cfg.embed_dims": 32,
    "ffn_cfg.feedforward_channels": 32,
}
NARROW = {
    "mask-rcnn": FPN
    | under("rpn_head", in_channels=8, feat_channels=8)
    | {"roi_head.bbox_roi_extractor.out_channels": 8, "roi_head.mask_roi_extractor.out_channels": 8}
    | under("roi_head.bbox_head", in_channels=8, fc_out_channels=32)
    | under("roi_head.mask_head", in_channels=8, conv_out_channels=8)
    | {"train_cfg.rcnn.sampler.num": 2000},  # all proposals, so that the order of ties does not matter
    "retinanet": FPN | under("bbox_head", in_channels=8, feat_channels=8),
    "rtmdet": under("backbone", widen_factor=0.125)
    | under("neck", in_channels=[32, 64, 128], out_channels=16)
    | under("bbox_head", in_channels=16, feat_channels=16),
    "deformable-detr": RESNET
    | under("neck", in_channels=[8, 16, 32], out_channels=32, norm_cfg={"num_groups": 4})
    | under("encoder", num_layers=2, **under("layer_cfg", **DETR_LAYER))
    | under("decoder", num_layers=2, **under("layer_cfg", **DETR_LAYER, **{"cross_attn_cfg.embed_dims": 32}))
    | {"positional_encoding.num_feats": 16, "bbox_head.embed_dims": 32, "num_queries": 30},
}
# Above 10,000 candidates mmcv suppresses each class by itself.
CANDIDATES = {"mask-rcnn": 1000, "retinanet": 1000, "rtmdet": 12_000, "deformable-detr": 0}
INFERENCE_OPS = {
    "mask-rcnn": ["batched_nms", "multiscale_roi_align", "multiclass_nms"],
    "retinanet": ["batched_nms"],
    "rtmdet": ["batched_nms"],
    "deformable-detr": ["deformable_attention"],
}
TRAINING_OPS = {
    "mask-rcnn": ["batched_nms", "multiscale_roi_align", "roi_align", "box_iou", "match_priors"],
    "retinanet": ["sigmoid_focal_loss", "box_iou", "match_priors"],
    "rtmdet": ["dynamic_k_assign"],
    "deformable-detr": ["deformable_attention", "sigmoid_focal_loss", "linear_assignment"],
}


@pytest.fixture(scope="module", params=NARROW)
def model(request):
    torch.manual_seed(0)
    name = request.param
    return name, MmdetModel(name, generated_image(192, 256), CANDIDATES[name], NARROW[name])


def test_detections_equal_the_librarys(model):
    name, model = model
    found, expected = both_ways("mmdet", model.predict, INFERENCE_OPS[name])
    assert len(expected["scores"]) >= 100
    if "masks" in expected:
        assert expected["masks"].any()
        assert (found.pop("masks") != expected.pop("masks")).float().mean() < 1e-5
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_losses_and_gradients_equal_the_librarys(model):
    name, model = model
    (losses, gradients), (expected_losses, expected_gradients) = both_ways("mmdet", model.train, TRAINING_OPS[name])
    torch.testing.assert_close(losses, expected_losses, rtol=1e-5, atol=1e-6)
    assert sum(bool(each.any()) for each in expected_gradients) > 0.9 * len(gradients)
    pairs = [(ours, theirs) for ours, theirs in zip(gradients, expected_gradients, strict=True) if theirs.any()]
    check_close(*zip(*pairs, strict=True), tolerance=1e-3)


@pytest.mark.parametrize(
    "name", ["retinanet", *(pytest.param(name, marks=pytest.mark.slow) for name in ("rtmdet", "deformable-detr"))]
)
def test_training_on_real_images_follows_the_same_curve(shared_data, name):
    model = MmdetModel(name, generated_image(192, 256), CANDIDATES[name] // 10, NARROW[name]).model
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    def loss(model, images, truth):
        sizes = dict.fromkeys(("img_shape", "pad_shape", "batch_input_shape"), (SIDE, SIDE))
        objects = [InstanceData(bboxes=own["boxes"], labels=own["labels"]) for own in truth]
        samples = [DetDataSample(metainfo=sizes, gt_instances=own) for own in objects]
        return model.parse_losses(model(images, samples, mode="loss"))[0]

    compare = assert_same_steps if name == "rtmdet" else assert_same_training
    compare("mmdet", "assign", model, loss, batches(shared_data))
