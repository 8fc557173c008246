"""These need compiled mmcv. Its kernels that exist only for a GPU are played by the libraries' own PyTorch formulas."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fastdet
from baselines.mmdetection import import_mmdet
from fastdet.patching.mmdet import stand_in
from tests.patching.differential import Call
from tests.patching.draws import owner_of, target_of

import_mmdet()
from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch  # noqa: E402
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss  # noqa: E402
from mmengine.registry import DefaultScope  # noqa: E402
from mmengine.structures import InstanceData  # noqa: E402

ATTENTION = multi_scale_deformable_attn_pytorch.__code__  # as it is unpatched
# On a CPU, mmcv's RoIAlign and convolutions read their arguments as if they were contiguous, and check no shape.
UNCHECKED = ("strides", "shape")


def _in_kernel(function):
    """Like a CUDA kernel of mmcv's, `function` takes no bf16, ignores autocast and is invisible to the comparison."""

    def kernel(first, *args, **kwargs):
        if first.dtype not in (torch.float16, torch.float32, torch.float64):
            raise RuntimeError(f"not implemented for {first.dtype}")
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            with torch.autocast("cpu", enabled=False), torch.enable_grad():
                return function(first, *args, **kwargs)
        finally:
            sys.setprofile(profile)

    return kernel


def _focal(input, target, gamma, alpha):
    logits = input.detach().double().requires_grad_()
    one_hot = target[:, None] == torch.arange(input.shape[1])
    return logits, py_sigmoid_focal_loss(logits, one_hot, None, gamma, alpha, "none")


def _focal_forward(input, target, weight, output, gamma, alpha):
    output.copy_(_focal(input, target, gamma, alpha)[1].detach())


def _focal_backward(input, target, weight, grad, gamma, alpha):
    logits, loss = _focal(input, target, gamma, alpha)
    grad.copy_(torch.autograd.grad(loss.sum(), logits)[0])


def _attend(value, shapes, locations, weights, step):
    if len(value) % min(len(value), step):
        raise RuntimeError("batch must divide im2col_step")
    leaves = [each.detach().double().requires_grad_() for each in (value, locations, weights)]
    formula = type(_attend)(ATTENTION, multi_scale_deformable_attn_pytorch.__globals__)
    return leaves, formula(leaves[0], shapes, *leaves[1:])


def _attention_forward(value, shapes, starts, locations, weights, im2col_step):
    return _attend(value, shapes, locations, weights, im2col_step)[1].detach().to(value.dtype)


def _attention_backward(value, shapes, starts, locations, weights, grad_output, *grads, im2col_step):
    leaves, output = _attend(value, shapes, locations, weights, im2col_step)
    for grad, found in zip(grads, torch.autograd.grad(output, leaves, grad_output.double()), strict=True):
        grad.copy_(found)


def _gather_columns(features, rows, columns, gathered, kernel_h, kernel_w, pad_h, pad_w):
    patches = F.unfold(features, (kernel_h, kernel_w), padding=(pad_h, pad_w))[0]
    gathered.copy_(patches[:, rows * features.shape[3] + columns])


def _scatter_columns(values, rows, columns, output, **sizes):
    output[0, :, rows, columns] = values.to(output.dtype)


GPU_KERNELS = {
    "focal_loss": {"sigmoid_focal_loss_forward": _focal_forward, "sigmoid_focal_loss_backward": _focal_backward},
    "multi_scale_deform_attn": {
        "ms_deform_attn_forward": _attention_forward,
        "ms_deform_attn_backward": _attention_backward,
    },
}


@contextlib.contextmanager
def setting(route):
    kernels = {module: {name: _in_kernel(each) for name, each in own.items()} for module, own in GPU_KERNELS.items()}
    kernels["masked_conv"] = {"masked_im2col_forward": _gather_columns, "masked_col2im_forward": _scatter_columns}
    with contextlib.ExitStack() as stack:
        if route.name.startswith("mmengine"):  # pip carries a copy of what setuptools has dropped
            stack.enter_context(
                mock.patch.dict(sys.modules, pkg_resources=pytest.importorskip("pip._vendor.pkg_resources"))
            )
            stack.enter_context(mock.patch("importlib.reload"))  # which would scan every package anew for each call
        for module, own in kernels.items():
            stack.enter_context(
                mock.patch.object(sys.modules[f"mmcv.ops.{module}"], "ext_module", SimpleNamespace(**own))
            )
        yield


@contextlib.contextmanager
def patched(route):
    """The routes that only mmcv-lite or a missing `pkg_resources` needs are compared where the original can run."""
    with contextlib.ExitStack() as stack:
        if "Conv2d" in route.name:
            stack.enter_context(mock.patch.object(sys.modules["mmcv.ops.nms"], "ext_module", stand_in))
        if route.name.startswith("mmengine"):
            stack.enter_context(mock.patch.object(route, "is_needed", lambda: True))
        yield stack.enter_context(fastdet.patch("mmdet"))


def applied(route, arguments, gradients, **options):
    return Call(owner_of(route).apply, arguments, gradients, signature=owner_of(route).forward, **options)


def candidates(draw):
    count = draw.size(30)
    return {"boxes": draw.boxes(count), "scores": draw.scores(count)}


def config(draw):
    hard, soft = {"type": "nms", "iou_threshold": 0.2345}, {"type": "soft_nms", "iou_threshold": 0.2345}
    others = [hard | {"max_num": 5}, hard | {"class_agnostic": True}, {"type": "nms"}, soft | {"method": "other"}, None]
    gaussian = {"type": "soft_nms", "method": "gaussian", "sigma": 0.3}
    return draw.choice(
        [hard, hard, hard | {"split_thr": 9}, soft, gaussian, {"iou_threshold": 0.5}, draw.choice(others)]
    )


def nms(draw, route):
    options = draw.optional(offset=[0, 1], score_threshold=[0, 0.3], max_num=[-1, 4])
    arguments = candidates(draw) | {"iou_threshold": 0.2345} | options
    if draw.random() < 0.2:
        arguments |= {name: arguments[name].numpy() for name in ("boxes", "scores")}
    return Call(sys.modules["mmcv.ops.nms"].nms, arguments, ("boxes", "scores"))


def soft_nms(draw, route):
    options = draw.optional(
        iou_threshold=[0.2345], sigma=[0.3], method=["naive", "linear", "gaussian", "x"], offset=[0, 1]
    )
    arguments = candidates(draw) | options
    if draw.random() < 0.2:
        arguments |= {name: arguments[name].numpy() for name in ("boxes", "scores")}
    return Call(target_of(route), arguments)


def batched_nms(draw, route):
    arguments = candidates(draw)
    arguments |= {"idxs": torch.randint(3, arguments["scores"].shape), "nms_cfg": config(draw)}
    gradients = () if "soft" in str(arguments["nms_cfg"]) else ("boxes", "scores")
    return Call(target_of(route), arguments | draw.optional(class_agnostic=[False, False, True]), gradients)


def multiclass_nms(draw, route):
    count, classes = draw.size(20), draw.randint(1, 3)
    arguments = {
        "multi_bboxes": draw.boxes(count, draw.choice([1, classes])).flatten(1),
        "multi_scores": draw.scores(count, classes + 1),
        "score_thr": draw.choice([0.3, 0.3, 0.05, 1]),
        "nms_cfg": config(draw),
        "max_num": draw.choice([5, 100, 100, -1]),
    }
    return Call(target_of(route), arguments | draw.choice([{}] * 8 + [{"return_inds": True}]))


def roi_align(draw, route):
    arguments = {"input": draw.values(2, draw.randint(1, 4), 12, 10), "rois": draw.rois(2)}
    arguments |= {
        "output_size": draw.choice([1, 2, (2, 4)]),
        "spatial_scale": 0.25,
        "sampling_ratio": draw.choice([0, 2]),
    }
    arguments |= {"pool_mode": draw.choice(["avg", "avg", "avg", "max"]), "aligned": draw.random() < 0.7}
    return applied(route, arguments, ("input",), without=UNCHECKED, fixed=("output_size", "spatial_scale"))


def rotated_overlaps(draw, route):
    options = draw.optional(mode=["iou", "iof", "other"], aligned=[False, True], clockwise=[False, True])
    boxes = draw.rotated_boxes(2 * draw.size(8))
    boxes[:1, 2] *= draw.choice([1, 1, 0, -1])
    arguments = {"bboxes1": boxes[::2], "bboxes2": boxes[1::2], **options}
    return Call(target_of(route), arguments, ("bboxes1",), without=("shape",))


def rotated_nms(draw, route):
    count = draw.size(20)
    arguments = {"dets": draw.rotated_boxes(count), "scores": draw.scores(count), "iou_threshold": 0.2345}
    arguments |= draw.optional(labels=[None, torch.randint(2, (count,))], clockwise=[False, True])
    return Call(target_of(route), arguments, ("dets", "scores"), without=("shape",))


def rotated_roi_align(draw, route):
    count = draw.size(6)
    rois = torch.cat([torch.randint(2, (count, 1)), draw.rotated_boxes(count)], 1)
    arguments = {"input": draw.values(2, draw.randint(1, 4), 12, 10), "rois": rois}
    arguments |= {
        "output_size": draw.choice([1, 2, (2, 4)]),
        "spatial_scale": 0.25,
        "sampling_ratio": draw.choice([0, 2]),
    }
    arguments |= {"aligned": draw.random() < 0.7, "clockwise": draw.random() < 0.5}
    # In half precision mmcv's kernel rounds the samples' places, so that those near the map's edge count or not.
    fixed, without = ("output_size", "spatial_scale"), (*UNCHECKED, "all dtypes")
    return applied(route, arguments, ("input",), without=without, fixed=fixed)


def extractor(draw, route):
    layer = {"type": "RoIAlign", "output_size": (3, 2)}
    layer |= draw.choice(
        [{}] * 4 + [{"aligned": False, "sampling_ratio": 2}, {"pool_mode": "max"}, {"use_torchvision": True}]
    )
    model = owner_of(route)(layer, draw.choice([3] * 8 + [2]), [2, 4, 8], 7)
    maps = [draw.values(2, 3, side, side) for side in (24, 12, 6)[: draw.randint(1, 3)]]
    arguments = {"feats": maps, "rois": draw.rois(2)} | draw.choice([{}] * 6 + [{"roi_scale_factor": 1.25}])
    return Call(model.forward, arguments, ("feats",), without=UNCHECKED, fixed=("roi_scale_factor",))


def mask_head(draw, route):
    upsampling = draw.choice([{"type": "deconv", "scale_factor": 2}] * 5 + [{"type": "nearest", "scale_factor": 2}])
    model = owner_of(route)(2, in_channels=4, conv_out_channels=4, num_classes=3, upsample_cfg=upsampling)
    context = draw.choice([torch.no_grad, torch.no_grad, torch.enable_grad])
    return Call(model.train(draw.random() < 0.1).forward, {"x": draw.values(draw.size(3), 4, 5, 6)}, context=context)


def focal_function(draw, route):
    count = draw.size(9)
    arguments = {
        "input": draw.values(count, 3),
        "target": torch.randint(-1, 5, (count,)),
        "gamma": draw.choice([1.5, 2]),
    }
    arguments |= {"alpha": 0.4, "weight": None, "reduction": draw.choice(["none", "mean", "sum", "sum", "other"])}
    return applied(route, arguments, ("input",))


def focal_layer(draw, route):
    count = draw.size(9)
    gamma, alpha = draw.choice([(1.5, 0.4)] * 6 + [(torch.tensor(2.0, requires_grad=True), 0.4), (2, torch.rand(3))])
    model = owner_of(route)(gamma=gamma, alpha=alpha, loss_weight=2.0, activated=draw.random() < 0.05)
    arguments = {"pred": draw.values(count, 3), "target": torch.randint(draw.choice([4] * 8 + [5]), (count,))}
    arguments["weight"] = draw.choice([None, draw.scores(count), draw.scores(count), draw.scores(count, 3)])
    arguments["avg_factor"] = draw.choice([7, 0.5, torch.tensor(3.0), torch.tensor([3.0]), None])
    arguments |= draw.choice([{}] * 8 + [{"reduction_override": "none"}, {"reduction_override": ""}])
    return Call(model.forward, arguments, ("pred",), state={"gamma": gamma} if torch.is_tensor(gamma) else {})


def overlaps(draw, route):
    batch = draw.choice([(), (), (2,)])
    arguments = {"bboxes1": draw.boxes(*batch, draw.size(9)), "bboxes2": draw.boxes(*batch, draw.size(9)) + 0.25}
    options = draw.choice([{}] * 5 + [{"mode": "giou"}, {"mode": "iof"}, {"is_aligned": True}, {"eps": 500.0}])
    return Call(target_of(route), arguments | options, ("bboxes1", "bboxes2"))


def attention(draw, route):
    value, shapes, locations, weights = draw.attention()
    arguments = {"value": value, "value_spatial_shapes": torch.tensor(shapes)}
    arguments |= {"sampling_locations": locations, "attention_weights": weights}
    gradients = ("value", "sampling_locations", "attention_weights")
    if route.name.endswith("pytorch"):
        return Call(target_of(route), arguments, gradients)
    starts = F.pad(torch.tensor(shapes).prod(1).cumsum(0), (1, -1))
    return applied(route, {**arguments, "value_level_start_index": starts, "im2col_step": 64}, gradients)


def convolution(draw, route):
    """The output is 4 by 5. DyHead passes larger offsets."""
    groups, deform_groups, is_modulated = draw.randint(1, 2), draw.randint(1, 2), "Modulated" in route.name
    size = draw.choice([(4, 5), (8, 9)]) if is_modulated else (4, 5)
    arguments = {"input": draw.values(2, 4, 9, 10)}
    arguments["offset"] = (torch.randint(-16, 16, (2, 12 * deform_groups, *size)) * 2 + 1) / 16
    arguments |= {"weight": draw.values(6, 4 // groups, 3, 2), "stride": 2, "padding": 1, "dilation": (2, 2)}
    arguments |= {"groups": groups, "deform_groups": deform_groups}
    gradients = ("input", "offset", "weight")
    if is_modulated:
        arguments |= {"mask": draw.values(2, 6 * deform_groups, *size), "bias": draw.choice([None, draw.values(6)])}
        gradients += ("mask", "bias")
    else:
        arguments |= {"bias": draw.random() < 0.1, "im2col_step": 32}
    return applied(route, arguments, gradients, without=(*UNCHECKED, "number", "all dtypes", "one dtype"))


def masked_convolution(draw, route):
    arguments = {"features": draw.values(draw.choice([1, 1, 1, 2]), 2, 4, 5), "mask": draw.values(1, 4, 5)}
    arguments |= {"weight": draw.values(3, 2, 3, 3), "bias": draw.values(3), "padding": 1}
    arguments["stride"] = draw.choice([1, 1, 1, 2])
    return applied(route, arguments, (), without=("one dtype", "all dtypes", "strides"))


def assigner(draw, route):
    kind, count, points = owner_of(route), draw.size(4), draw.size(30)
    truth = {"bboxes": draw.boxes(count) + torch.rand(count, 1), "labels": torch.randint(3, (count,))}
    found = {"bboxes": draw.boxes(points) + torch.rand(points, 1), "scores": draw.scores(points, 3)}
    found["priors"] = torch.cat([torch.rand(points, 2) * 40, torch.full((points, 2), draw.choice([8.0, 16.0]))], 1)
    options, more = {}, {}
    if "MaxIoU" in route.name:
        found["priors"] = found["bboxes"]
        options = {"pos_iou_thr": 0.5, "neg_iou_thr": draw.choice([0.3, 0.3, 0.5, (0.1, 0.3)])}
        options |= draw.optional(min_pos_iou=[0, 0.2], match_low_quality=[False, True], gt_max_assign_all=[True, False])
    elif "Hungarian" in route.name:
        costs = sys.modules["mmdet.models.task_modules.assigners.match_cost"]
        options = {"match_costs": [{"type": costs.FocalLossCost}, {"type": costs.IoUCost}]}
        more = {"img_meta": {"img_shape": (48, 48)}}
    elif "SimOTA" in route.name:
        options = draw.optional(center_radius=[1.5], candidate_topk=[3, 40], iou_weight=[2], cls_weight=[0.5])
    else:
        options = draw.optional(soft_center_radius=[1.5], topk=[3, 40], iou_weight=[2])
    if draw.random() < 0.2:
        spoilt, value = draw.choice([(truth["labels"], 3), (found["bboxes"], torch.nan), (found["scores"], torch.nan)])
        spoilt[:1] = value
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = kind(**options)

    def assign(found, truth):
        result = model.assign(InstanceData(**found), InstanceData(**truth), **more)
        overlaps = result.max_overlaps  # the background's is a huge number, which would hide an error in the others
        return result.num_gts, result.gt_inds, result.labels, None if overlaps is None else overlaps.clamp(min=-1)

    return Call(assign, {"found": found, "truth": truth})


def package(draw, route):
    names = ["numpy", "torch", "json", *["no_such_package"] * route.name.endswith("is_installed")]
    return Call(target_of(route), {"package": draw.choice(names)})


DRAWS = {
    "NMSop": nms,
    "soft_nms": soft_nms,
    "batched_nms": batched_nms,
    "multiclass_nms": multiclass_nms,
    "RoIAlignFunction": roi_align,
    "box_iou_rotated": rotated_overlaps,
    "nms_rotated": rotated_nms,
    "RoIAlignRotatedFunction": rotated_roi_align,
    "SingleRoIExtractor": extractor,
    "FCNMaskHead": mask_head,
    "SigmoidFocalLossFunction": focal_function,
    "FocalLoss": focal_layer,
    "bbox_overlaps": overlaps,
    "MultiScaleDeformableAttnFunction": attention,
    "multi_scale_deformable_attn_pytorch": attention,
    "DeformConv2dFunction": convolution,
    "ModulatedDeformConv2dFunction": convolution,
    "MaskedConv2dFunction": masked_convolution,
    "assign": assigner,
    "is_installed": package,
    "get_installed_path": package,
}
