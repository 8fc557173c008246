import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastdet.ops import _native, conv3x3, pack_conv3x3, reference


@pytest.fixture(autouse=True)
def _on_the_cpu(backend):
    if backend.name != "cpu":
        pytest.skip("only the CPU has a kernel of its own")


def operands(batch=2, inputs=18, outputs=20, height=13, width=14):
    weight = torch.randn(outputs, inputs, 3, 3) / (3 * inputs**0.5)
    return [each.requires_grad_() for each in (torch.randn(batch, inputs, height, width), weight, torch.randn(outputs))]


def kernel(input, weight, bias, relu=False):
    """The kernel itself, on shapes too that `conv3x3` would hand to torch."""
    return torch.ops.fastdet.winograd(input, weight, pack_conv3x3(weight), bias, relu)


def with_gradients(function, tensors):
    output = function(*tensors)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output, *torch.autograd.grad(output, tensors, grad)


def assert_matches_float64(function, expected_function, tensors):
    expected = with_gradients(expected_function, [tensor.double() for tensor in tensors])
    for ours, exact in zip(with_gradients(function, tensors), expected, strict=True):
        assert_close(ours.double(), exact, rtol=0, atol=5e-5 * max(1, exact.abs().max().item()))


channels = st.sampled_from([1, 3, 7, 8, 9, 16, 17, 31, 33, 48, 49, 70])


@given(st.integers(1, 3), channels, channels, st.integers(1, 13), st.integers(1, 13))
def test_output_and_gradients_match_float64_around_every_tile_size(batch, inputs, outputs, height, width):
    assert_matches_float64(kernel, reference.conv3x3, operands(batch, inputs, outputs, height, width))


def test_many_blocks_of_tiles_and_wide_rows():
    assert_matches_float64(kernel, reference.conv3x3, operands(2, 256, 24, 37, 41))


def test_fused_relu():
    tensors = operands()
    assert_matches_float64(lambda *t: kernel(*t, relu=True), lambda *t: reference.conv3x3(*t, relu=True), tensors)


def test_relu_lets_nan_through():
    input, weight, bias = (tensor.detach() for tensor in operands())
    input[0, 0, 5, 5] = torch.nan
    output = kernel(input, weight, bias, relu=True)
    assert output[0, :, 4:7, 4:7].isnan().all() and output[1].isfinite().all()


def test_results_do_not_depend_on_the_thread_count():
    tensors, threads, results = operands(1, 40, 70, 50, 47), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(with_gradients(kernel, tensors)[:3])  # the bias's gradient is torch's own sum
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("size", "dtype"), [(2, torch.float32), (20, torch.float32), (20, torch.float64)])
def test_public_function_is_the_same_convolution_on_either_path(size, dtype):
    input, weight, _ = (tensor.to(dtype) for tensor in operands(height=size, width=size + 1))
    view = input[..., 1:]
    for packed in (None, pack_conv3x3(weight)):
        assert_close(conv3x3(view, weight, packed=packed), reference.conv3x3(view, weight), rtol=0, atol=5e-5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("where", [(0, 0, 0, 0), (19, 17, 2, 2), (5, 9, 1, 0)])
def test_a_copy_packed_from_other_values_is_refused(layout, where):
    if _native.instruction_set == "portable":
        pytest.skip("F.conv2d does not read `packed`")
    input, weight, _ = operands()
    weight = weight.detach().contiguous(memory_format=layout)
    packed = pack_conv3x3(weight)
    assert_close(conv3x3(input, weight, packed=packed), conv3x3(input, weight), rtol=0, atol=0)
    weight.data[where] += 1
    with pytest.raises(RuntimeError, match="call pack_conv3x3"):
        conv3x3(input, weight, packed=packed)


def test_the_second_derivative():
    def penalty(function):
        def gradients(*tensors):
            grads = torch.autograd.grad(function(*tensors).square().mean(), tensors, create_graph=True)
            return torch.cat([grad.flatten() for grad in grads])

        return gradients

    assert_matches_float64(penalty(kernel), penalty(reference.conv3x3), operands())


def test_wrong_arguments_are_named():
    input, weight, bias = operands()
    packed = pack_conv3x3(weight)
    for name, arguments in {
        "input": (input.double(), weight, packed, bias),
        "weight": (input, weight[:, 1:], packed, bias),
        "packed": (input, weight, packed[1:], bias),
        "bias": (input, weight, packed, bias[1:]),
    }.items():
        with pytest.raises(RuntimeError, match=f"conv3x3: {name} must"):
            torch.ops.fastdet.winograd(*arguments, False)
    with pytest.raises(RuntimeError, match="grad must have shape"):
        torch.ops.fastdet.winograd_weight_backward(input[:, :, 1:], input)


def test_opcheck_and_compile():
    input, weight, bias = operands()
    torch.library.opcheck(torch.ops.fastdet.winograd, (input, weight, pack_conv3x3(weight), bias, True))
    torch.library.opcheck(torch.ops.fastdet.winograd_weight_backward, (input.detach(), input.detach()))
    compiled = torch.compile(conv3x3, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(input, weight, bias), conv3x3(input, weight, bias))
