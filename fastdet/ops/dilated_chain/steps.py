"""The compiled steps of the dilated chain. csrc/dilated_chain/dilated_chain.h describes their flat arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.ops._library import define

TABLE_ROWS, MEAN_ROW, VARIANCE_ROW = 5, 0, 4


class Plan(NamedTuple):
    """The last arguments of the chain's ops. `training` and `eps` have an entry per norm."""

    growth: int
    bottleneck: int
    dilations: list[int]
    training: list[int]
    eps: list[float]

    def sizes(self, channels: int) -> tuple[int, int]:
        """The channels of all norms, and the length of `parameters`, for an input of `channels`."""
        layers = len(self.dilations)
        inputs = sum(channels + layer * self.growth for layer in range(layers))
        normed = inputs + layers * self.bottleneck
        return normed, 2 * normed + (inputs + layers * 9 * self.growth) * self.bottleneck


PLAN = "int growth, int bottleneck, int[] dilations, int[] training, float[] eps"
define(f"_chain_fold(Tensor input, Tensor parameters, Tensor running, {PLAN}) -> Tensor")
define(f"_chain_shares(Tensor input, Tensor parameters, Tensor table, {PLAN}) -> Tensor")
define(
    "_chain_grow(Tensor input, Tensor parameters, Tensor(a!) table, Tensor(b!) hidden, Tensor(c!) padded, "
    f"{PLAN}) -> Tensor"
)
define(
    "_chain_grow_backward(Tensor input, Tensor parameters, Tensor table, Tensor hidden, Tensor grown, "
    f"Tensor(a!) grad_grown, Tensor(b!) grad_parameters, {PLAN}) -> Tensor"
)
define(
    "_chain_shares_backward(Tensor input, Tensor parameters, Tensor table, Tensor grad_hidden, "
    f"Tensor(a!) grad_input, Tensor(b!) grad_parameters, {PLAN}) -> ()"
)


def padded_width(grown: int) -> int:
    """The grown channels, then ones up to the next multiple of 8, which tensor cores need."""
    return grown // 8 * 8 + 8


def empty_table(input: Tensor, parameters: Tensor, running: Tensor, *plan: Any) -> Tensor:
    return parameters.new_empty(TABLE_ROWS, running.shape[0] // 2)


def empty_hidden(input: Tensor, parameters: Tensor, table: Tensor, *rest: Any) -> Tensor:
    plan = Plan(*rest)
    return parameters.new_empty(len(plan.dilations), input.shape[0] * input.shape[2] * input.shape[3], plan.bottleneck)


def empty_grown(input: Tensor, parameters: Tensor, table: Tensor, hidden: Tensor, *rest: Any) -> Tensor:
    return parameters.new_empty(hidden.shape[1], hidden.shape[0] * Plan(*rest[-len(Plan._fields) :]).growth)


def empty_padded(input: Tensor, dtype: torch.dtype, plan: Plan) -> Tensor:
    pixels = input.shape[0] * input.shape[2] * input.shape[3]
    return input.new_empty(pixels, padded_width(len(plan.dilations) * plan.growth), dtype=dtype)


def _empty_grad_hidden(input: Tensor, parameters: Tensor, table: Tensor, hidden: Tensor, *rest: Any) -> Tensor:
    return hidden.new_empty(hidden.shape)


torch.library.register_fake("fastdet::_chain_fold", empty_table)
torch.library.register_fake("fastdet::_chain_shares", empty_hidden)
torch.library.register_fake("fastdet::_chain_grow", empty_grown)
torch.library.register_fake("fastdet::_chain_grow_backward", _empty_grad_hidden)
torch.library.register_fake("fastdet::_chain_shares_backward", lambda *arguments: None)
