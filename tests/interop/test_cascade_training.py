"""A narrow HR-Cascade R-CNN trains as MMDetection's does. docs/interop.md explains the tolerances."""

from unittest import mock

import torch
import torch.nn.functional as F

import fastdet
from baselines.shipped import MmdetCascade
from fastdet import ops
from fastdet.nn import cascade, rpn
from fastdet.nn.boxes import Targets
from harness.weights import rescale_layers
from tests.interop.lockstep import CLASSES, scene, train_both
from tests.interop.peers import needs_mmdet

pytestmark = needs_mmdet

SIDE, NECK, HEAD = 128, 16, 64
OPTIONS = {"train_proposals": 100, "rpn_samples": 64, "roi_samples": 32}  # so few that the samplers must choose
OVERRIDES = {
    "model.neck.out_channels": NECK,
    "model.rpn_head.in_channels": NECK,
    "model.rpn_head.feat_channels": NECK,
    "model.rpn_head.anchor_generator.scales": [1.5],  # every level then has anchors inside so small an image
    "model.roi_head.bbox_roi_extractor.out_channels": NECK,
    "model.train_cfg.rpn.sampler.num": OPTIONS["rpn_samples"],
    "model.train_cfg.rpn_proposal.nms_pre": OPTIONS["train_proposals"],
    "model.train_cfg.rpn_proposal.max_per_img": OPTIONS["train_proposals"],
    "model.test_cfg.rpn.max_per_img": 100,
}
TERMS = {"rpn_class": "loss_rpn_cls", "rpn_box": "loss_rpn_bbox"}
for index in range(3):
    head = {"in_channels": NECK, "fc_out_channels": HEAD, "num_classes": CLASSES}
    OVERRIDES |= {f"model.roi_head.bbox_head.{index}.{key}": value for key, value in head.items()}
    OVERRIDES[f"model.train_cfg.rcnn.{index}.sampler.num"] = OPTIONS["roi_samples"]
    TERMS |= {f"stage{index + 1}_class": f"s{index}.loss_cls", f"stage{index + 1}_box": f"s{index}.loss_bbox"}


def our_losses(model, scenes):
    """Also, for the RPN and each stage, the candidate boxes `[B, N, 4]` and the random keys `[N]` that rank them."""
    images, targets = zip(*scenes, strict=True)
    batch = torch.stack([F.pad(x, (0, SIDE - x.shape[2], 0, SIDE - x.shape[1])) for x in images])
    with (
        mock.patch.object(ops, "match_priors", wraps=ops.match_priors) as match,
        mock.patch.object(rpn, "sample", wraps=rpn.sample) as sample,
        mock.patch.object(cascade, "sample", sample),
    ):
        losses = model.loss(batch, Targets.pad(targets), torch.tensor([image.shape[1:] for image in images]))
    calls = zip(match.call_args_list, sample.call_args_list, strict=True)
    return losses, [(matched.args[0], sampled.args[1]) for matched, sampled in calls]


def their_losses(model, scenes, draws, gaps):
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    samples = [DetDataSample(metainfo={"img_shape": tuple(image.shape[1:])}) for image, _ in scenes]
    for sample, (_, target) in zip(samples, scenes, strict=True):
        sample.gt_instances = InstanceData(bboxes=target["boxes"], labels=target["labels"])
    for sampler, draw in zip([model.rpn_head.sampler, *model.roi_head.bbox_sampler], draws, strict=True):
        lend_keys(sampler, *draw)
    truths = max(len(target["labels"]) for _, target in scenes)  # fastdet lists the true boxes first
    sources = [(model.rpn_head, "predict_by_feat"), *((head, "refine_bboxes") for head in model.roi_head.bbox_head[:2])]
    for (module, method), (boxes, _), stage_gaps in zip(sources, draws[1:], gaps, strict=True):
        lend_boxes(module, method, boxes[:, truths:], stage_gaps)
    batch = model.data_preprocessor({"inputs": [x.flip(0) * 255 for x, _ in scenes], "data_samples": samples}, True)
    losses = model.loss(batch["inputs"], batch["data_samples"])
    terms = {name: value for name, value in losses.items() if "loss" in name}
    assert terms.keys() == set(TERMS.values())
    return {ours: sum(terms[name]) if "rpn" in name else terms[name] for ours, name in TERMS.items()}


def lend_keys(sampler, our_boxes, keys):
    """Replaces only the sampler's shuffle: each of its own candidates is ranked by the key of fastdet's nearest."""
    images = iter(our_boxes)

    def sample(assigned, candidates, truth, **options):
        boxes = torch.cat([truth.bboxes, candidates.priors]) if sampler.add_gt_as_proposals else candidates.priors
        ranks = keys[torch.cdist(boxes.double(), next(images).double()).argmin(1)]
        sampler.random_choice = lambda rows, count: rows[ranks[rows].topk(count).indices]
        return type(sampler).sample(sampler, assigned, candidates, truth, **options)

    sampler.sample = sample


def lend_boxes(module, method, our_boxes, gaps):
    """Notes how far each box that `method` gives is from fastdet's nearest, and the reverse. Then hands on fastdet's.

    Otherwise rounding sooner or later tips a box over a threshold, and the two train on different samples.
    """

    def replaced(*arguments, **options):
        results = []
        for theirs, padded in zip(getattr(type(module), method)(module, *arguments, **options), our_boxes, strict=True):
            ours = padded[padded.any(1)]
            distances = torch.cdist(ours, theirs.bboxes, p=torch.inf)
            gaps.extend([distances.amin(0), distances.amin(1)])
            results.append(type(theirs)(bboxes=ours))
        return results

    setattr(module, method, replaced)


def calm(peer, image):
    """Weakens the side branches and the predictors, as at the start of real training. SGD diverges otherwise."""
    for name, layer in peer.model.backbone.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d) and (".fuse_layers." in name or name.endswith((".bn2", ".bn3"))):
            layer.weight *= 0.1
    rescale_layers(peer.model, lambda: peer([image]), {})
    for name, parameter in peer.model.named_parameters():
        if name.split(".")[-2] in ("rpn_cls", "rpn_reg", "fc_cls", "fc_reg"):
            parameter *= 0.1


def test_twenty_steps_follow_mmdetection(tmp_path):
    batches = [[scene(SIDE, 115, 3 + index), scene(119, SIDE, 9 - index)] for index in range(5)]
    peer = MmdetCascade("hr-cascade-rcnn-w18", batches[0][0][0], 100, OVERRIDES)
    calm(peer, batches[0][0][0])
    peer.save(tmp_path / "start.pth")
    peer.model.requires_grad_().train()
    model = fastdet.load(tmp_path / "start.pth").with_options(**OPTIONS).train()
    gaps = [], [], []  # in pixels, of the boxes that enter each stage

    def losses(step):
        scenes = batches[step % len(batches)]
        ours, draws = our_losses(model, scenes)
        return ours, their_losses(peer.model, scenes, draws, gaps)

    drift = train_both(model, peer, losses, steps=20, lr=2e-4, folder=tmp_path)
    drift.check(first_losses=1e-5, losses=3e-3, weights=0.05)
    paired = [(torch.cat(stage) < 0.05).float().mean().item() for stage in gaps]
    assert min(paired) >= 0.99, paired
