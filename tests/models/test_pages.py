"""Holds the sizes that each detector's page gives to the models themselves."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastdet import models
from fastdet.nn import DilatedConvChain
from fastdet.training.plan import split_overrides

PAGES = [Path(__file__).parents[2] / f"docs/models/{name}.md" for name in ("afe-ssd", "rmfe-ssd", "hr-cascade-rcnn")]
ROW = re.compile(r"^\| `([a-z0-9-]+)((?: --set \S+)*)` \| ([\d.]+) M \| ([\d.]+) G \|", re.MULTILINE)


def size_of(name, settings):
    """Millions of parameters, and billions of multiply-adds in convolutions and linear layers."""
    _, options = split_overrides(name, dict(setting.split("=") for setting in settings.split()[1::2]))
    with torch.device("meta"):
        model = models.create(name, **options).eval()
        batch = torch.empty(1, 3, *model.input_size(800, 1333))
    for layer in model.modules():
        if isinstance(layer, DilatedConvChain):
            layer.implementation = "reference"
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.network(batch)
    return sum(p.numel() for p in model.parameters()) / 1e6, counter.get_total_flops() / 2e9


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_parameters_and_multiply_adds(page):
    rows = ROW.findall(page.read_text(encoding="utf-8"))
    assert rows
    for name, settings, *stated in rows:
        assert [f"{value:.1f}" for value in size_of(name, settings)] == stated, name + settings
