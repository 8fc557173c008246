"""Trains a fastdet model and a peer side by side, each on its own gradients, and measures how far they drift apart."""

from typing import NamedTuple

import torch

import fastdet
from harness.inputs import generated_image

CLASSES = 3


class Drift(NamedTuple):
    first_losses: dict[str, float]  # each term's relative difference while the weights are still the same
    losses: dict[str, float]  # each term's largest difference in any step, over the term's mean
    weights: dict[str, float]  # each tensor's final distance from the peer's, over the distance that the peer's moved

    def check(self, **tolerances):
        beyond = {
            f"{kind}: {name}": value
            for kind, values in self._asdict().items()
            for name, value in values.items()
            if not value <= tolerances[kind]  # nor does NaN pass
        }
        assert not beyond, f"{len(beyond)} beyond {tolerances}, such as {list(beyond.items())[:8]}"


def scene(height, width, objects):
    """An image in 0 to 1 and its target. Each object, of 8% to 90% of a side, brightens the channel of its class."""
    limits = torch.tensor([width, height])
    sizes = limits * 0.6 * 0.2 ** torch.rand(objects, 1) * 1.5 ** torch.empty(objects, 2).uniform_(-1, 1)
    corners = (limits - sizes) * torch.rand(objects, 2)
    boxes, labels = torch.cat([corners, corners + sizes], 1), torch.randint(CLASSES, (objects,))
    image = generated_image(height, width) / 510
    for (x1, y1, x2, y2), label in zip(boxes.long().tolist(), labels, strict=True):
        image[label, y1:y2, x1:x2] += 0.4
    return image.clamp(max=1), {"boxes": boxes, "labels": labels}


def train_both(model, peer, losses, steps, lr, folder):
    """`losses(step)` gives fastdet's terms and the peer's, both under fastdet's names."""
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizers = [torch.optim.SGD(each.parameters(), lr, momentum=0.9) for each in (model, peer.model)]
    history = []
    for step in range(steps):
        ours, theirs = losses(step)
        assert ours.keys() == theirs.keys()
        history.append([[terms[name].item() for name in ours] for terms in (ours, theirs)])
        for terms, optimizer in zip((ours, theirs), optimizers, strict=True):
            sum(terms.values()).backward()
            optimizer.step()
            optimizer.zero_grad()

    found, expected = torch.tensor(history, dtype=torch.float64).unbind(1)
    gaps = (found - expected).abs()
    peer.save(folder / "trained.pth")
    trained = fastdet.load(folder / "trained.pth").state_dict()
    return Drift(
        dict(zip(ours, (gaps[0] / expected[0]).tolist(), strict=True)),
        dict(zip(ours, (gaps.amax(0) / expected.mean(0)).tolist(), strict=True)),
        {name: _share(tensor, trained[name], start[name]) for name, tensor in model.state_dict().items()},
    )


def _share(ours, theirs, start):
    """Infinite if only ours has moved."""
    return 0.0 if torch.equal(ours, theirs) else float((ours - theirs).norm() / (theirs - start).norm())
