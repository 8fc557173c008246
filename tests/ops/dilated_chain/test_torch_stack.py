import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fastdet import ops
from tests.ops.dilated_chain.chains import (
    LAYOUTS,
    TOLERANCE,
    assert_identical,
    assert_near,
    expected_results,
    random_chain,
    random_map,
    results,
)
from tests.ops.dilated_chain.test_errors import STEPS, one_layer, op_arguments


@pytest.mark.parametrize(("step", "layout"), [("dilated_conv_chain", "nchw"), *((x, "channels_last") for x in STEPS)])
def test_opcheck(step, layout):
    given = op_arguments(step, "cpu")
    for name in given.keys() & {"input", "grad_input"}:
        given[name] = given[name].contiguous(memory_format=LAYOUTS[layout])
    if step == "dilated_conv_chain":
        for name in ("input", "parameters", "weight", "bias"):
            given[name].requires_grad_()
    torch.library.opcheck(getattr(torch.ops.fastdet, step).default, tuple(given.values()))


def test_gradcheck_with_no_bias_and_another_output_width():
    layer = one_layer()

    def chain(input, weight1, scale, weight):
        norm = ops.ChainNorm(None, None, scale, layer.norm1.bias, training=True)
        return ops.dilated_conv_chain(input, [layer._replace(norm1=norm, weight1=weight1)], weight)

    shapes = [(2, 4, 2, 2), (3, 4, 1, 1), (4,), (2, 6, 1, 1)]
    assert torch.autograd.gradcheck(chain, [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes])


def test_a_second_derivative_is_refused():
    input = random_map(2, 8, 3, 3).requires_grad_()
    (grad,) = torch.autograd.grad(random_chain()(input).square().sum(), input, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        grad.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_a_half_output_and_full_gradients(backend, dtype):
    chain = random_chain(training=True, device=backend.device)
    input = random_map(2, 8, 5, 6, dtype=dtype, device=backend.device)
    with torch.autocast(backend.device.type, torch.bfloat16):
        actual = results(chain, input)
    assert (actual["output"].dtype, actual["input"].dtype) == (torch.bfloat16, dtype)
    assert actual["project.weight"].dtype == actual["layers.0.norm1.running_var"].dtype == torch.float32
    for name, expected in expected_results(chain, input).items():
        assert_near(actual[name], expected, TOLERANCE[torch.bfloat16], name)


def test_inference_mode_and_deterministic_mode(backend):
    chain, input = random_chain(training=True, device=backend.device), random_map(2, 8, 5, 6, device=backend.device)
    expected = results(chain, input)
    torch.use_deterministic_algorithms(True)
    try:
        assert_identical(results(chain, input), expected)
    finally:
        torch.use_deterministic_algorithms(False)
    with torch.inference_mode():
        assert torch.equal(chain(input), expected["output"])


@pytest.mark.parametrize(("training", "layout"), [(False, "nchw"), (True, "channels_last")])
def test_compile_with_dynamic_shapes(training, layout):
    torch.compiler.reset()
    eager = random_chain(training=training)
    copied = copy.deepcopy(eager)
    compiled = torch.compile(copied, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shape in (("default", (2, 8, 5, 6)), ("fail_on_recompile", (3, 8, 9, 7))):
        input = random_map(*shape, layout=layout).requires_grad_()
        with torch.compiler.set_stance(stance):
            outputs = eager(input), compiled(input)
        torch.testing.assert_close(*outputs)
        pairs = zip(outputs, (eager, copied), strict=True)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (input, *m.parameters())) for y, m in pairs))
        torch.testing.assert_close(copied.state_dict(), eager.state_dict())


@pytest.mark.parametrize("implementation", ["auto", "reference"])
def test_export_keeps_the_op_or_standard_ops_and_the_gradient(implementation):
    chain = random_chain()
    chain.implementation = implementation
    free = torch.export.Dim.DYNAMIC
    program = torch.export.export(chain, (random_map(2, 8, 5, 6),), dynamic_shapes=[{0: free, 2: free, 3: free}])
    assert any("fastdet" in str(node.target) for node in program.graph.nodes) == (implementation == "auto")
    input = random_map(3, 8, 7, 4).requires_grad_()
    outputs = program.module()(input), chain(input)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), input) for y in outputs))


def test_onnx_export_writes_standard_ops():
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    chain, input = random_chain(), random_map(1, 8, 5, 6)
    chain.implementation = "auto"
    program = torch.onnx.export(chain, (input,), dynamo=True, verbose=False)
    torch.testing.assert_close(program(input)[0], chain(input))


def test_a_training_step_reads_nothing_from_the_device():
    chain = random_chain(training=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        input = torch.empty(2, 8, 5, 6, requires_grad=True)
        assert torch.autograd.grad(chain(input).sum(), input)[0].shape == input.shape


def test_meta_tensors():
    assert random_chain(training=True, device="meta")(torch.empty(2, 8, 5, 6, device="meta")).shape == (2, 8, 5, 6)


def saved_bytes(chain, input):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        chain(input)
    return sum(storage.nbytes() for storage in storages.values())


def test_less_than_half_is_saved_for_backward():
    chain, input = random_chain(96, 12, 48, (1, 2, 3), training=True), random_map(2, 96, 19, 19).requires_grad_()
    fused = saved_bytes(chain, input)
    chain.implementation = "reference"
    assert fused < saved_bytes(chain, input) / 2
