"""`ssd300` trains as torchvision's SSD does. docs/interop.md explains the tolerances."""

from unittest import mock

import pytest
import torch
from torchvision.ops import box_iou

import fastdet
from baselines.shipped import TorchvisionSsd
from fastdet.nn.boxes import Targets
from tests.interop.lockstep import CLASSES, scene, train_both

TERMS = {"class": "classification", "box": "bbox_regression"}


def uncontested(target, priors):
    """Without the boxes that share their best prior with another, which the libraries settle differently."""
    overlaps = box_iou(target["boxes"], priors)
    best = overlaps > overlaps.amax(1, keepdim=True) - 1e-5
    alone = ~(best & (best.sum(0) > 1)).any(1)
    return {key: value[alone] for key, value in target.items()}


@pytest.mark.parametrize(("steps", "frozen"), [(20, True), (2, False), pytest.param(20, False, marks=pytest.mark.slow)])
def test_steps_follow_torchvision(steps, frozen, tmp_path):
    """With `frozen`, the layers up to conv4_3 do not train, and each library runs them only once on a batch."""
    batches = [[scene(300, 300, 3 + index), scene(300, 300, 9 - index)] for index in range(min(steps, 3))]
    peer = TorchvisionSsd(batches[0][0][0], CLASSES)
    for parameter in peer.model.head.parameters():
        parameter *= 0.1  # confident random predictions make SGD diverge
    options = {"frozen_stages": 4}
    if not frozen:  # on pixels of 0 to 255, the first layer's weights are so small that each step upsets them
        options = {"std": (0.25,) * 3}
        peer.model.transform.image_std = options["std"]
        peer.model.backbone.features[0].weight *= 255 / 4
    peer.save(tmp_path / "start.pth")
    early = peer.model.requires_grad_().train().backbone.features.requires_grad_(not frozen)
    model = fastdet.load(tmp_path / "start.pth").with_options(**options).train()
    our_maps, their_maps = {}, {}

    def losses(step):
        index = step % len(batches)
        images, targets = zip(*batches[index], strict=True)
        targets = [uncontested(target, model.priors.value) for target in targets]
        if not frozen or index not in our_maps:
            our_maps[index] = model.run_frozen(torch.stack(images))
            their_maps[index] = early(peer.model.transform(images)[0].tensors)
        with mock.patch.object(early, "forward", return_value=their_maps[index]):
            theirs = peer.model(images, [target | {"labels": target["labels"] + 1} for target in targets])
        assert theirs.keys() == set(TERMS.values())
        return model.loss(our_maps[index], Targets.pad(targets)), {name: theirs[key] for name, key in TERMS.items()}

    drift = train_both(model, peer, losses, steps, lr=1e-4 if frozen else 2e-5, folder=tmp_path)
    drift.check(first_losses=1e-5, losses=3e-3, weights=0.05)
