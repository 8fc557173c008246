"""Any of timm's networks as a backbone."""

from typing import Any

import torch
from torch import Tensor, nn

from fastdet.errors import FastdetError
from fastdet.nn.backbones import Backbone, from_timm

STRIDES = (4, 8, 16, 32)
_PROBE = (64, 96)


def statistics_of(name: str) -> dict[str, Any]:
    """The `mean` and `std` that the network's weights expect. Only names that timm itself holds pass: no hub's."""
    import timm

    try:
        described = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError as error:  # an unknown tag
        raise FastdetError(f"backbone {name!r}: {error}") from None
    if not timm.is_model(name):
        raise FastdetError(f"backbone must be the name of a timm model, got {name!r}; timm.list_models() has them")
    return {"mean": described.mean, "std": described.std} if described else {}


class TimmFeatures(Backbone):
    """Returns the network's last map at each of `STRIDES`. It runs as one stage, in timm's own layers."""

    stage_layers = (("network",),)

    def __init__(self, name: str, pretrained: bool = False) -> None:
        super().__init__()
        statistics_of(name)
        any_size = {"strict_img_size": False} if name.startswith("swin") else {}
        try:
            self.network = from_timm(name, pretrained, features_only=True, **any_size)
            self._levels, self.channels, self._feeding = self._probe()
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            raise FastdetError(
                f"backbone {name!r} does not give maps at strides {STRIDES} of an image of any size: {error}"
            ) from error
        self._frozen: set[str] = set()

    def run_stage(self, index: int, maps: list[Tensor]) -> list[Tensor]:
        outputs = self.network(maps[0])
        return [outputs[level].permute(order) for level, order in self._levels]

    def freeze(self, stages: int, batch_norm: bool = False) -> None:
        """Fixes what the first `stages` maps are made from, and what no map needs, on which DDP would wait."""
        self.frozen_bn, self._frozen = batch_norm, set().union(*self._feeding[:stages])
        used = set().union(*self._feeding)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in used and name not in self._frozen)
        self.train(self.training)

    def _frozen_layers(self) -> list[nn.Module]:
        owners = (self.get_submodule(name.rpartition(".")[0]) for name in self._frozen)
        return [layer for layer in owners if hasattr(layer, "running_mean")]

    def _probe(self) -> tuple[list[tuple[int, tuple[int, ...]]], tuple[int, ...], list[set[str]]]:
        """For each stride: which output it is and in what order, its channels, and the parameters behind it."""
        info = self.network.feature_info
        parameters = dict(self.named_parameters())
        with torch.enable_grad():
            outputs = self.network.eval()(next(self.parameters()).new_zeros(1, 3, *_PROBE))
        self.network.train()
        levels, feeding = [], []
        for stride in STRIDES:
            if stride not in info.reduction():
                raise ValueError(f"its strides are {info.reduction()}")
            level = max(index for index, reduction in enumerate(info.reduction()) if reduction == stride)
            shape = 1, info.channels()[level], _PROBE[0] // stride, _PROBE[1] // stride
            order: tuple[int, ...] = (0, 1, 2, 3) if outputs[level].shape == shape else (0, 3, 1, 2)
            if outputs[level].permute(order).shape != shape:
                raise ValueError(f"at stride {stride} it makes {list(outputs[level].shape)} of {_PROBE} pixels")
            reached = _leaves_of(outputs[level])
            levels.append((level, order))
            feeding.append({name for name, parameter in parameters.items() if parameter in reached})
        return levels, tuple(info.channels()[level] for level, _ in levels), feeding


def _leaves_of(tensor: Tensor) -> set[Tensor]:
    nodes, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}
