import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from fastdet.data import Fog, list_images, read_image
from fastdet.dehaze import AODNet, DarkChannelPrior, Dehazer, load_dehazer, train_aod_net
from fastdet.dehaze.dark_channel import dark_channel, guided_filter
from fastdet.errors import FastdetError
from tests.data.samples import picture, write

NETWORKS = [DarkChannelPrior, AODNet]


def psnr(image, truth):
    return -10 * F.mse_loss(image / 255, truth / 255).log10()


def mean_gain(dehazer, paths, step):
    gains = []
    for path in paths:
        clear = read_image(path)[:, ::step, ::step]
        foggy = Fog(seed=0)(clear, path)
        gains.append(psnr(dehazer([foggy])[0], clear) - psnr(foggy, clear))
    return sum(gains) / len(gains)


def test_the_dark_channel_prior_gains_2_db(shared_data):
    assert mean_gain(load_dehazer(), list_images([shared_data / "coco50"])[::4], step=2) > 2


@pytest.mark.parametrize("published", [False, True])
def test_a_briefly_trained_aod_net_gains_2_db_on_other_photographs(shared_data, tmp_path, published):
    train_aod_net(list_images([shared_data / "voc100"])[:16], steps=40, published=published).save(
        tmp_path / "aod.safetensors"
    )
    assert mean_gain(load_dehazer(tmp_path / "aod.safetensors"), list_images([shared_data / "coco50"])[::4], step=3) > 2


def test_the_dark_channel_is_a_minimum_over_channels_and_a_window():
    images = torch.rand(2, 3, 9, 20, generator=torch.Generator().manual_seed(0))
    assert torch.equal(dark_channel(images, 5), -F.max_pool2d(-images.amin(1, keepdim=True), 5, 1, 2))


def test_the_guided_filter_removes_noise_and_keeps_the_guides_edge():
    edge = (torch.arange(300) > 140).float().expand(1, 1, 240, 300)
    noisy = edge + 0.2 * torch.randn(edge.shape, generator=torch.Generator().manual_seed(0))
    assert (guided_filter(edge, noisy) - edge).abs().max() < 0.06


def test_aod_net_has_the_papers_layers_and_ignores_exposure():
    torch.manual_seed(0)
    network, images = AODNet(), torch.rand(1, 3, 20, 20) / 2 + 0.5
    assert sum(parameter.numel() for parameter in network.parameters()) == 1761
    torch.testing.assert_close(network(images / 2), network(images) / 2)


def test_the_published_network_is_the_papers_formula(tmp_path):
    torch.manual_seed(0)
    network, hazy = AODNet(published=True), torch.rand(2, 3, 20, 24) / 2
    maps = [hazy]
    for conv, sources in zip(network.convs, ([0], [1], [1, 2], [2, 3], [1, 2, 3, 4]), strict=True):
        maps.append(conv(torch.cat([maps[source] for source in sources], 1)).relu())
    clear = (maps[-1] * hazy - maps[-1] + 1).relu()
    torch.testing.assert_close(network(hazy), clear)
    network.save(tmp_path / "aod.safetensors")
    torch.testing.assert_close(AODNet.load(tmp_path / "aod.safetensors")(hazy), clear.clamp(max=1))


def test_weights_of_fastdet_0_1_0_open_as_the_network_that_they_were_trained_in(tmp_path):
    network, hazy = AODNet().eval(), torch.rand(1, 3, 20, 20) / 2
    safetensors.torch.save_file(network.state_dict(), tmp_path / "old", {"fastdet_dehazer": "aod-net-1"})
    assert torch.equal(AODNet.load(tmp_path / "old")(hazy), network(hazy))


@pytest.mark.parametrize("network", NETWORKS)
def test_a_batch_of_any_sizes_equals_its_images_one_by_one(network):
    torch.manual_seed(0)
    images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in ((30, 41), (1, 1), (30, 41), (2, 300))]
    dehazer = Dehazer(network())
    torch.testing.assert_close(dehazer(images), [dehazer([image])[0] for image in images], atol=1, rtol=0)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("level", [0.0, 1.0])
def test_black_and_white_images_stay_finite(network, level):
    result = network().eval()(torch.full((1, 3, 8, 8), level))
    assert (result - level).abs().max() < 0.01


@pytest.mark.parametrize("network", NETWORKS)
def test_the_work_stays_on_the_given_device(network):
    (result,) = Dehazer(network(), "meta")([torch.zeros(3, 8, 9, dtype=torch.uint8)])
    assert (result.device.type, result.shape, result.dtype) == ("meta", (3, 8, 9), torch.uint8)


def test_training_is_fixed_by_its_seed_and_leaves_the_global_generator_alone(tmp_path):
    images, state = [picture(tmp_path / "a.png")], torch.get_rng_state()
    first, again, other = (train_aod_net(images, 1, seed=seed).convs[0].weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_weights_that_are_missing_truncated_or_foreign_are_refused(tmp_path):
    AODNet().save(tmp_path / "good")
    safetensors.torch.save_file({"weight": torch.zeros(1)}, tmp_path / "foreign")
    write(tmp_path / "truncated", (tmp_path / "good").read_bytes()[:-9])
    for name, cause in (("gone", "no such dehazer"), ("truncated", "not AOD-Net"), ("foreign", "not AOD-Net")):
        with pytest.raises(FastdetError, match=f"{name}: {cause}"):
            load_dehazer(tmp_path / name)
