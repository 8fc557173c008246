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


PLAN = "int growth, int bottleneck, int[] dilations, int[] training, float[] eps"
define(f"_chain_fold(Tensor input, Tensor parameters, Tensor running, {PLAN}) -> Tensor")
define(f"_chain_shares(Tensor input, Tensor parameters, Tensor table, {PLAN}) -> Tensor")
define(f"_chain_grow(Tensor input, Tensor parameters, Tensor(a!) table, Tensor(b!) hidden, {PLAN}) -> Tensor")
define(
    "_chain_backward(Tensor input, Tensor parameters, Tensor table, Tensor hidden, Tensor grown, "
    f"Tensor(a!) grad_input, Tensor(b!) grad_grown, {PLAN}) -> Tensor"
)


def empty_table(input: Tensor, parameters: Tensor, running: Tensor, *plan: Any) -> Tensor:
    return parameters.new_empty(TABLE_ROWS, running.shape[0] // 2)


def empty_hidden(input: Tensor, parameters: Tensor, table: Tensor, *rest: Any) -> Tensor:
    plan = Plan(*rest)
    return parameters.new_empty(len(plan.dilations), input.shape[0] * input.shape[2] * input.shape[3], plan.bottleneck)


def empty_grown(input: Tensor, parameters: Tensor, table: Tensor, hidden: Tensor, *rest: Any) -> Tensor:
    return parameters.new_empty(hidden.shape[1], hidden.shape[0] * Plan(*rest).growth)


def empty_grad_parameters(input: Tensor, parameters: Tensor, *rest: Any) -> Tensor:
    return parameters.new_empty(parameters.shape)


torch.library.register_fake("fastdet::_chain_fold", empty_table)
torch.library.register_fake("fastdet::_chain_shares", empty_hidden)
torch.library.register_fake("fastdet::_chain_grow", empty_grown)
torch.library.register_fake("fastdet::_chain_backward", empty_grad_parameters)
