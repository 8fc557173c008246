import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.transforms.v2.functional import adjust_hue

from fastdet import ops
from fastdet.ops import reference

COLOURS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
LAYOUTS = [torch.contiguous_format, torch.channels_last]
TOLERANCES = {torch.float64: 1e-10, torch.float32: 3e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def noise(*shape, device="cpu"):
    return torch.randint(0, 256, shape, dtype=torch.uint8).to(device)


def assert_matches(images, sizes, padded_size=None, dtype=torch.float32, **options):
    found = ops.prepare_images(images, sizes, padded_size, dtype=dtype, **COLOURS, **options)
    on_cpu = [image.cpu() for image in images]
    wanted = reference.prepare_images(on_cpu, sizes, padded_size, dtype=torch.float64, **COLOURS, **options)
    assert found.dtype == dtype and found.is_contiguous(memory_format=options.get("memory_format", LAYOUTS[0]))
    assert_close(found.cpu().double(), wanted, atol=TOLERANCES[dtype], rtol=0)
    assert (found.cpu()[wanted == 0] == 0).all()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [3, 8])
def test_shrunk_enlarged_and_padded_images_match_the_reference(backend, dtype, layout, channels):
    images = [noise(3, *size, device=backend.device) for size in [(90, 301), (7, 9), (33, 129), (1, 1)]]
    sizes = [(17, 129), (35, 20), (33, 129), (2, 3)]
    assert_matches(images, sizes, (50, 131), dtype, memory_format=layout, channels=channels)


@given(st.tuples(*[st.integers(1, 70)] * 2, *[st.integers(2, 70)] * 2), st.sampled_from(LAYOUTS))
def test_any_pair_of_sizes_matches_the_reference(backend, sides, layout):
    assert_matches([noise(3, *sides[:2], device=backend.device)], [sides[2:]], memory_format=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_output_pixel_is_the_mean_of_a_flat_image(backend, layout):
    image = torch.tensor([51, 102, 255], dtype=torch.uint8, device=backend.device)[:, None, None].expand(3, 40, 90)
    for size in [(1, 1), (1, 30), (30, 1)]:
        found = ops.prepare_images([image], [size], memory_format=layout).cpu()
        assert_close(found, torch.tensor([0.2, 0.4, 1.0])[:, None, None].expand(1, 3, *size))


def test_images_are_read_in_place_whatever_their_strides(backend):
    interleaved, planar = noise(40, 60, 4, device=backend.device), noise(3, 40, 60, device=backend.device)
    views = [interleaved[..., :3].permute(2, 0, 1), interleaved[..., :3].contiguous().permute(2, 0, 1)[:, 3:, 5:50]]
    assert_matches([*views, planar[:, 1::2, 3::3], planar.mT, planar[:1].expand(3, -1, -1)], [(25, 31)] * 5)


@pytest.mark.parametrize("size", [(30, 30), (48, 64), (100, 133)])
def test_it_is_within_rounding_of_resizing_the_bytes(backend, size):
    image = noise(3, 48, 64)
    rounded = F.interpolate(image[None], size, mode="bilinear", antialias=True)
    found = ops.prepare_images([image.to(backend.device)], [size]).cpu() * 255
    assert (found - rounded).abs().max() < (1e-4 if size == (48, 64) else 1.05)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_colour_steps_match_the_reference_inside_their_regions_alone(backend, layout):
    images, sizes = [noise(3, 40, 50), noise(3, 9, 9), noise(1, 20, 20).expand(3, -1, -1)], [(37, 45)] * 3
    colours = {"color_steps": torch.rand(3, 3, 13) * 0.9 - 0.2, "color_regions": torch.tensor([[3, 5, 40, 33]] * 3)}
    colours["color_steps"][..., 12] = torch.tensor([-0.5, 0.07, 0.5])
    moved = {name: tensor.to(backend.device) for name, tensor in colours.items()}
    on_device = [image.to(backend.device) for image in images]
    found = ops.prepare_images(on_device, sizes, (48, 48), memory_format=layout, **moved).cpu()
    assert_close(found, reference.prepare_images(images, sizes, (48, 48), **colours), atol=1e-4, rtol=0)
    changed = (found != ops.prepare_images(on_device, sizes, (48, 48)).cpu()).any(1).nonzero()[:, 1:]
    assert (changed.amin(0).tolist(), changed.amax(0).tolist()) == ([5, 3], [32, 39])


@pytest.mark.parametrize("turn", [-0.5, -0.05, 0.2, 0.5])
def test_a_turn_of_the_hue_is_torchvisions(backend, turn):
    image, steps = noise(3, 20, 30), torch.cat([torch.eye(3, 4).flatten(), torch.tensor([turn])]).view(1, 1, 13)
    found = ops.prepare_images([image.to(backend.device)], [(20, 30)], color_steps=steps.to(backend.device))
    assert_close(found[0].cpu(), adjust_hue(image / 255, turn), atol=1e-5, rtol=0)


def test_wild_colour_steps_change_no_other_image(backend):
    images, steps = [noise(3, 5, 6, device=backend.device)] * 2, torch.rand(2, 2, 13, device=backend.device) / 2
    wanted = ops.prepare_images(images, [(5, 6)] * 2, color_steps=steps)
    steps[0, 0, ::2], steps[0, 1, 12] = torch.nan, torch.inf
    assert ops.prepare_images(images, [(5, 6)] * 2, color_steps=steps)[1].equal(wanted[1])


def test_a_large_batch_repeats_bit_for_bit_and_no_image_changes_another(backend):
    images = [noise(3, 5 + index % 4, 6, device=backend.device) for index in range(83)]
    batch = ops.prepare_images(images, [(4, 4)] * 83)
    assert batch.equal(torch.cat([ops.prepare_images([image], [(4, 4)]) for image in images]))


def test_a_batch_is_one_launch_and_no_wait(emulator):
    ops.prepare_images([noise(3, 5, 6)] * 80, [(4, 4)] * 80)
    assert (emulator.launches, emulator.reads) == (1, 0)


def test_it_compiles():
    def prepare(image):
        return ops.prepare_images([image], [(8, 9)], dtype=torch.float16, memory_format=torch.channels_last)

    image = noise(3, 20, 30)
    assert_close(torch.compile(prepare, fullgraph=True, backend="aot_eager")(image), prepare(image), check_stride=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": [], "sizes": []}, "at least 1"),
        ({"sizes": [(4, 4)] * 2}, "same length"),
        ({"sizes": [(4, 4, 4)], "padded_size": (4, 4)}, "a height and a width"),
        ({"images": [torch.zeros(3, 5, 6)]}, r"images\[0\] must be uint8"),
        ({"images": [noise(5, 6, 3)]}, r"images\[0\] must have shape \[3, \*, \*\]"),
        ({"images": [noise(3, 0, 6)]}, "no pixels"),
        ({"sizes": [(0, 4)]}, r"sizes\[0\]"),
        ({"padded_size": (3, 4)}, r"sizes\[0\].*\(3, 4\)"),
        ({"std": (1, 0, 1)}, "std"),
        ({"mean": (1,)}, "3 values"),
        ({"dtype": torch.int32}, "dtype"),
        ({"color_steps": torch.zeros(2, 1, 13)}, r"color_steps must have shape \[1, \*, 13\]"),
        ({"color_regions": torch.zeros(1, 4).long()}, "needs color_steps"),
        ({"channels": 1}, "channels"),
        ({"memory_format": torch.preserve_format}, "memory_format"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        ops.prepare_images(**{"images": [noise(3, 5, 6)], "sizes": [(4, 4)], **change})
