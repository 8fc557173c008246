"""Wrong arguments are named, through the public function and through every op beneath it."""

import pytest
import torch

from fastdet import ops
from tests.ops.dilated_chain.chains import random_chain, random_map

STEPS = {
    "dilated_conv_chain": "input parameters running weight bias kernel",
    "dilated_conv_chain_backward": "grad input parameters weight table hidden grown kernel",
    "_chain_layers": "input parameters table kernel",
    "_chain_fold": "input parameters running",
    "_chain_shares": "input parameters table",
    "_chain_grow": "input parameters table hidden padded",
    "_chain_grow_backward": "input parameters table hidden grown grad_grown grad_parameters",
    "_chain_shares_backward": "input parameters table grad_hidden grad_input grad_parameters",
}
PLAN = {"growth": 2, "bottleneck": 3, "dilations": [1], "training": [1, 0], "eps": [1e-5, 1e-5]}
SHAPES = {
    **dict.fromkeys(("input", "grad", "grad_input"), (2, 4, 3, 5)),
    **dict.fromkeys(("grown", "grad_grown"), (30, 2)),
    **dict.fromkeys(("parameters", "grad_parameters"), (2 * 7 + 3 * 4 + 18 * 3,)),
    **dict.fromkeys(("hidden", "grad_hidden"), (1, 30, 3)),
    "running": (2 * 7,),
    "weight": (4, 6, 1, 1),
    "bias": (4,),
    "table": (5, 7),
    "padded": (30, 8),
}


def op_arguments(step, device):
    given = {name: torch.rand(SHAPES[name], device=device) if name in SHAPES else 1 for name in STEPS[step].split()}
    return given | PLAN | ({"training": [0, 0]} if step == "_chain_layers" else {})


@pytest.mark.parametrize("step", STEPS)
def test_a_direct_call_checks_every_tensor(backend, step):
    op, good = getattr(torch.ops.fastdet, step), op_arguments(step, backend.device)
    op(*good.values())
    for name in SHAPES.keys() & good.keys():
        for wrong in (good[name][None], good[name].long(), *([] if name == "input" else [good[name][..., 1:]])):
            with pytest.raises((RuntimeError, TypeError, ValueError), match=f"{name} must"):
                op(*(good | {name: wrong}).values())


@pytest.mark.parametrize("step", list(STEPS)[3:])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"growth": 0}, "growth and bottleneck must be"),
        ({"bottleneck": 2**40}, "growth and bottleneck must be"),
        ({"dilations": []}, "1 to 16 layers"),
        ({"dilations": [1] * 17}, "1 to 16 layers"),
        ({"dilations": [0]}, "dilation must be positive"),
        ({"training": [1]}, "two entries per layer"),
        ({"eps": [float("nan"), 1.0]}, "eps must be finite"),
    ],
)
def test_a_direct_call_checks_the_plan(backend, step, change, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(torch.ops.fastdet, step)(*(op_arguments(step, backend.device) | change).values())


def test_a_step_refuses_to_write_through_strides(backend):
    given = op_arguments("_chain_shares_backward", backend.device)
    given["grad_input"] = given["grad_input"][:1].expand(2, -1, -1, -1)
    with pytest.raises(RuntimeError, match="grad_input must be dense"):
        torch.ops.fastdet._chain_shares_backward(*given.values())


def test_too_many_pixels_are_refused(backend):
    input = torch.zeros(1, device=backend.device).expand(2, 8, 2**16, 2**16)
    with pytest.raises(RuntimeError, match="pixels in a batch"):
        torch.ops.fastdet._chain_fold(*(op_arguments("_chain_fold", backend.device) | {"input": input}).values())


def test_batch_statistics_of_one_pixel_are_refused(backend):
    chain = random_chain(training=True, device=backend.device)
    with pytest.raises(RuntimeError, match="more than one value per channel"):
        chain(random_map(1, 8, 1, 1, device=backend.device))


def one_layer():
    def norm(channels):
        return ops.ChainNorm(*torch.rand(4, channels))

    return ops.ChainLayer(norm(4), torch.rand(3, 4, 1, 1), norm(3), torch.rand(2, 3, 3, 3), 1)


LAYER = one_layer()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.rand(1, 5, 3, 3)}, r"input must have shape \[\*, 4, \*, \*\], got \[1, 5, 3, 3\]"),
        ({"input": torch.rand(4, 3, 3)}, "input must have shape"),
        ({"input": torch.ones(1, 4, 3, 3, dtype=torch.uint8)}, "input must be a floating-point tensor"),
        ({"layers": []}, "layers must hold at least one"),
        ({"layers": [LAYER, LAYER]}, r"layers\[1\].norm1.weight must have shape \[6\]"),
        ({"layers": [LAYER._replace(dilation=0)]}, r"layers\[0\].dilation must be positive"),
        ({"layers": [LAYER._replace(weight2=torch.rand(2, 3, 5, 5))]}, r"layers\[0\].weight2 must have shape"),
        ({"layers": [LAYER._replace(norm2=LAYER.norm2._replace(running_var=None))]}, "norm2.running_var must be"),
        ({"weight": torch.rand(4, 4, 1, 1)}, "weight must have shape"),
        ({"bias": torch.rand(4, device="meta")}, "bias must be on cpu"),
        ({"implementation": "fast"}, "implementation must be one of"),
        ({"implementation": "triton"}, 'implementation="triton" needs'),
    ],
)
def test_the_function_names_a_wrong_argument(change, message):
    good = {"input": torch.rand(1, 4, 3, 3), "layers": [LAYER], "weight": torch.rand(4, 6, 1, 1)}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.dilated_conv_chain(**good | change)
