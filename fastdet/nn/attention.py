"""RMFE-SSD's double attention, and the attentions that it is compared with."""

from typing import Literal

from torch import Tensor, nn

from fastdet.nn.conv import Conv, ConvSequence, conv_block

Attention = Literal["dab", "se", "eca", "cbam", "coordinate", "none"]


class DoubleAttention(nn.Module):
    """The DAB: the sum of the input reweighted by position and the input reweighted by channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        narrow = channels // 8
        score = Conv(narrow, 1, 3, padding=1)
        nn.init.xavier_uniform_(score.weight, gain=0.1)  # starts every position at a weight near one half
        self.spatial = ConvSequence(Conv(channels, narrow, 1), *conv_block(narrow, narrow, 3), score, nn.Sigmoid())
        self.channel = attention("eca", channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.channel(x).addcmul(x, self.spatial(x))


def attention(kind: Attention, channels: int) -> nn.Module:
    if kind == "none":
        return nn.Identity()
    if kind == "dab":
        return DoubleAttention(channels)
    from timm.layers import create_attn

    return create_attn({"coordinate": "coord"}.get(kind, kind), channels)
