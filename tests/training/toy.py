"""An SSD so small that a whole run takes a fraction of a second, and data for it."""

from dataclasses import dataclass

import safetensors.torch
import torch
from torch import nn

from fastdet import models, training
from fastdet.data import open_dataset
from fastdet.models import Detector
from fastdet.models.ssd import SSD, SSDConfig, SSDRecipes
from fastdet.nn.backbones import Backbone
from fastdet.nn.constant import Constant
from fastdet.nn.heads import MultiboxHead
from fastdet.nn.priors import centred_boxes, tile_boxes

NAME = "ssd-toy"


@dataclass(frozen=True, kw_only=True)
class ToyConfig(SSDConfig):
    frozen_bn: bool = False

    def input_size(self, height, width):
        return 48, 48


class ToyBackbone(Backbone):
    stage_layers = (("first",), ("second",), ("third",))

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (
            nn.Sequential(nn.Conv2d(inputs, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
            for inputs in (3, 16, 16)
        )

    def run_stage(self, index, maps):
        return [getattr(self, self.stage_layers[index][0])(maps[-1])]


class Toy(SSD):
    def __init__(self, name, config, pretrained_backbone=False):
        Detector.__init__(self, name, config)
        self.backbone = ToyBackbone()
        self.backbone.freeze(min(config.frozen_stages, 1), config.frozen_bn)
        self.head = MultiboxHead([16], [2], config.num_classes)
        self.priors = Constant(tile_boxes(torch.tensor(centred_boxes([(8, 10), (14, 17)], 4)), 6, 6, 8))

    def pyramid(self, maps):
        return maps

    def fit_pixels(self, pixels):
        return pixels

    def _priors_for(self, size):
        return self.priors.value


def register():
    models.register(NAME, Toy, ToyConfig(), SSDRecipes())


def sets(train=6, val=3):
    return open_dataset("demo", "train", subset=train), open_dataset("demo", "val", subset=val)


def train(out, data=None, *, overrides=None, model=NAME, **arguments):
    """Six steps of the quick recipe, validated after the third and the sixth."""
    overrides = {"steps": 6, "workers": 0, **(overrides or {})}
    return training.train(model, *(data or sets()), out, overrides=overrides, device="cpu", **arguments)


def outcome(folder):
    """All that a run leaves, in a form that is equal only if every bit is."""
    files = {name: safetensors.torch.load_file(folder / f"{name}.safetensors") for name in ("last", "best")}
    weights = {(name, key): value.numpy().tobytes() for name, file in files.items() for key, value in file.items()}
    return weights, (folder / "validation.json").read_text()


class At(training.Reporter):
    """Calls `action` once the given step is done."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def stepped(self, step, losses):
        if step == self.step:
            self.action()
