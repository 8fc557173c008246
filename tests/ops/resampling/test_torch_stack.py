"""What holds for all three ops: torch's modes and compilers, exact repetition, and launch counts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fastdet import ops
from tests.ops.boxes import assert_same
from tests.ops.resampling import maps
from tests.ops.resampling.maps import LAYOUTS, channels_last, nchw

FUNCTIONS = {
    "roi_align": lambda x, rois: ops.roi_align(x[0], [rois[:, 1:], rois[:, 1:] + 1], (3, 2), 0.25, 2),
    "multiscale_roi_align": lambda x, rois: ops.multiscale_roi_align(x, rois, 3, [4, 8, 16], finest_scale=8),
    "upsample_concat": lambda x, rois: ops.upsample_concat(x),
}
every_op = pytest.mark.parametrize("name", FUNCTIONS)


def inputs(name, device="cpu", channels=8, count=6, size=(40, 56)):
    features = maps.pyramid(2, channels, *size)[: 1 if name == "roi_align" else 3]
    return [x.to(device) for x in features], maps.random_rois(count, 2, *size).to(device)


def both_ways(function, features, rois, **options):
    return maps.forward_and_backward(lambda x: function(x, rois), features, device=rois.device, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*FUNCTIONS, "roi_align_backward", "upsample_concat_backward"])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_opcheck(device, name, layout):
    features, rois = inputs("multiscale_roi_align", device, channels=2, size=(16, 24))
    x = [layout(level).requires_grad_() for level in features[:2]]
    arguments = {
        "roi_align": (x[0], rois, 0.25, 2, 3, 2, False),
        "multiscale_roi_align": (x, rois, [0.25, 0.125], 2, 3, 0, True, 5.0),
        "roi_align_backward": (x[0], rois[:2], [0.25, 0.125], 2, [4, 6, 2, 3], 2, True, 5.0, layout is channels_last),
        "upsample_concat": (x, 4, 6, False),
        "upsample_concat_backward": (x[0], [0, 2, 2, 3, 1, 1, 3, 3], True),
    }
    torch.library.opcheck(getattr(torch.ops.fastdet, name).default, arguments[name])


@every_op
def test_first_and_second_derivatives_match_finite_differences(backend, name):
    features, rois = inputs(name, backend.device, channels=2, size=(20, 24))
    leaves = [x.double().requires_grad_() for x in features]
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(lambda *x: FUNCTIONS[name](x, rois), leaves, fast_mode=True)


@every_op
def test_autocast_inference_and_deterministic_modes_change_nothing(backend, name):
    features, rois = inputs(name, backend.device)
    for x in features, [level.bfloat16() for level in features]:
        expected = both_ways(FUNCTIONS[name], x, rois)
        with torch.autocast(backend.device.type, torch.bfloat16):
            assert_same(both_ways(FUNCTIONS[name], x, rois), expected)
        with torch.inference_mode():
            assert_same(FUNCTIONS[name](x, rois).cpu(), expected[0])
        torch.use_deterministic_algorithms(True)
        try:
            assert_same(both_ways(FUNCTIONS[name], x, rois), expected)
        finally:
            torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("layout", LAYOUTS)
@every_op
def test_one_compiled_graph_serves_every_size(name, layout):
    torch.compiler.reset()
    compiled = torch.compile(FUNCTIONS[name], fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for options in {"count": 17, "size": (44, 100)}, {"count": 9, "size": (52, 70), "channels": 5}:
            features, rois = inputs(name, **options)
            assert_same(*(both_ways(each, features, rois, view=layout) for each in (compiled, FUNCTIONS[name])))


@every_op
def test_an_exported_program_keeps_the_op_and_its_gradient(name):
    class Wrapper(torch.nn.Module):
        def forward(self, features, rois):
            return FUNCTIONS[name](features, rois)

    features, rois = inputs(name)
    any_size = torch.export.Dim.AUTO
    shapes = ([{2: any_size, 3: any_size}] * len(features), {0: any_size})
    program = torch.export.export(Wrapper(), (features, rois), dynamic_shapes=shapes)
    assert f"fastdet.{name}" in str(program.graph)
    features, rois = inputs(name, count=11, size=(64, 36))
    assert_same(both_ways(program.module(), features, rois), both_ways(FUNCTIONS[name], features, rois))


@every_op
def test_shapes_follow_from_shapes_alone(name):
    features, rois = inputs(name)
    expected = FUNCTIONS[name](features, rois).shape
    assert FUNCTIONS[name]([x.to("meta") for x in features], rois.to("meta")).shape == expected
    with FakeTensorMode() as mode:
        leaves = [mode.from_tensor(x).requires_grad_() for x in features]
        FUNCTIONS[name](leaves, mode.from_tensor(rois)).sum().backward()
    assert [x.grad.shape for x in leaves] == [x.shape for x in features]


@pytest.mark.parametrize("layout", LAYOUTS)
@every_op
def test_results_repeat_bit_for_bit_with_any_thread_count(backend, name, layout):
    large = backend.name != "emulated"  # enough work to be shared out
    features, rois = inputs(name, backend.device, *((75, 300, (110, 90)) if large else (12, 20)))
    threads = torch.get_num_threads()
    try:
        results = []
        for count in 1, 2, 7:
            torch.set_num_threads(count)
            results.append(both_ways(FUNCTIONS[name], features, rois, view=layout))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[1:], results[:-1])


@every_op
def test_python_threads_may_call_at_once(backend, name):
    cases = [inputs(name, backend.device, count=4 + i) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda case: both_ways(FUNCTIONS[name], *case), cases))
    assert_same(results, [both_ways(FUNCTIONS[name], *case) for case in cases])


@every_op
def test_the_order_of_blocks_and_threads_changes_nothing(emulator, name):
    features, rois = inputs(name, count=40)
    expected = both_ways(FUNCTIONS[name], features, rois, grad_view=nchw)
    emulator.reset(seed=5)
    assert_same(both_ways(FUNCTIONS[name], features, rois, grad_view=nchw), expected)


@pytest.mark.parametrize(
    ("name", "layout", "backward_launches"),
    [
        ("upsample_concat", nchw, 1),
        ("upsample_concat", channels_last, 1),
        ("roi_align", channels_last, 3),
        ("multiscale_roi_align", channels_last, 3),
        ("multiscale_roi_align", nchw, 3),
    ],
)
def test_launch_counts(emulator, name, layout, backward_launches):
    features, rois = inputs(name)
    output = FUNCTIONS[name]([layout(x).requires_grad_() for x in features], rois)
    assert emulator.launches == 1
    output.backward(torch.ones_like(output))
    assert (emulator.launches, emulator.reads) == (1 + backward_launches, 0)
