"""transformers' detectors give the same results patched and unpatched."""

import pytest
import torch
from torch.testing import assert_close

import fastdet
from fastdet.patching.transformers import CHANGES
from harness.weights import rescale_layers
from tests.patching.watching import both_ways, calls, gradients, require_host

transformers = require_host("transformers")
from transformers.loss.loss_deformable_detr import DeformableDetrHungarianMatcher  # noqa: E402
from transformers.loss.loss_for_object_detection import HungarianMatcher  # noqa: E402
from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher  # noqa: E402

import kernels  # noqa: E402

STAGES = {"hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "embedding_size": 8}
SMALL = {"num_labels": 3, "num_queries": 12, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2}
SMALL |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
REAL_TIME = {"encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}


def build(name):
    features = {"out_features": ["stage2", "stage3", "stage4"], "layer_type": "basic"}
    if name == "DeformableDetr":
        options = {"backbone_config": transformers.ResNetConfig(**STAGES, **features), "auxiliary_loss": True}
    else:
        options = {"backbone_config": transformers.RTDetrResNetConfig(**STAGES, **features), **REAL_TIME}
        options |= {"num_denoising": 6} | ({"decoder_n_points": [3, 6, 2]} if name == "DFine" else {})
    model = getattr(transformers, f"{name}ForObjectDetection")(
        getattr(transformers, f"{name}Config")(**SMALL, **options)
    )
    for parameter in model.parameters():  # some start at zero, and would hide what they multiply
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model


def targets(counts):
    return [{"boxes": torch.rand(n, 4) * 0.4 + 0.2, "class_labels": torch.randint(3, (n,))} for n in counts]


@pytest.mark.parametrize("name", ["DeformableDetr", "RTDetr", "RTDetrV2", "DFine"])
def test_detections_losses_and_gradients(name):
    model, images, labels = build(name).eval(), torch.rand(2, 3, 64, 96), targets([3, 1])
    convolutions = torch.nn.ModuleList(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    rescale_layers(convolutions, lambda: model(images), {})
    state = {key: value.clone() for key, value in model.state_dict().items()}

    def work():
        model.load_state_dict(state)
        with torch.no_grad():
            found = model.eval()(images)
        trained = model.train()(images, labels=labels)
        return found.logits, found.pred_boxes, trained.loss_dict, gradients(model, trained.loss)

    found, expected = both_ways("transformers", work, ["deformable_attention", "box_iou"])
    assert_close(found[:3], expected[:3], rtol=1e-4, atol=1e-4)
    largest = max(float(grad.abs().max()) for grad in expected[3].values())
    assert_close(found[3], expected[3], rtol=1e-3, atol=1e-5 * largest)


MATCHERS = [
    HungarianMatcher(1, 5, 2),
    DeformableDetrHungarianMatcher(2, 5, 2),
    RTDetrHungarianMatcher(transformers.RTDetrConfig(matcher_alpha=0.4, matcher_gamma=1.5)),
    RTDetrHungarianMatcher(transformers.RTDetrConfig(use_focal_loss=False)),
]


@pytest.mark.parametrize("counts", [[5, 0, 40, 1], [0, 0]])
@pytest.mark.parametrize("matcher", MATCHERS)
def test_matchers(backend, matcher, counts):
    outputs = {"logits": 3 * torch.randn(len(counts), 30, 3), "pred_boxes": torch.rand(len(counts), 30, 4)}
    outputs, *truth = ({key: x.to(backend.device) for key, x in each.items()} for each in [outputs, *targets(counts)])
    assert_close(*both_ways("transformers", lambda: matcher(outputs, truth), ["box_iou"]))


def test_a_diverged_run_still_gets_the_hosts_error():
    outputs = {"logits": torch.randn(1, 5, 3), "pred_boxes": torch.full((1, 5, 4), torch.nan)}
    with fastdet.patch("transformers"), pytest.raises(ValueError, match="boxes1 must be in"):
        MATCHERS[1](outputs, targets([2]))


@pytest.mark.parametrize("matcher", MATCHERS)
def test_nan_logits_get_the_installed_releases_own_answer(matcher):
    """Older releases raise a ValueError, and newer ones match the queries that are left."""
    outputs, truth = {"logits": torch.randn(1, 5, 3), "pred_boxes": torch.rand(1, 5, 4)}, targets([2])
    outputs["logits"][0, 1] = torch.nan

    def work():
        try:
            return [each.tolist() for each in matcher(outputs, truth)[0]]
        except ValueError as error:
            return str(error)

    expected = work()
    with fastdet.patch("transformers") as patch:
        assert work() == expected
    assert "1 call went to the original: a box, a label or a cost is not valid" in patch.report()


def test_attention_on_bf16_values_under_autocast_keeps_its_dtype():
    from transformers.models.mask2former.modeling_mask2former import multi_scale_deformable_attention as attend

    arguments = torch.randn(1, 6, 2, 8).bfloat16(), [(2, 3)], torch.rand(1, 4, 2, 1, 3, 2), torch.rand(1, 4, 2, 1, 3)
    work = torch.autocast("cpu")(lambda: attend(*arguments))
    assert_close(*both_ways("transformers", work, ["deformable_attention"]))


class HubAttention(torch.nn.Module):
    """Stands for the Hub's kernel, which exists only for GPUs."""

    def forward(self, value, shapes, shape_list, starts, locations, weights, step):
        return value.new_zeros(*locations.shape[:2], value.shape[2] * value.shape[3])


class HubRepository:
    def load(self):
        return HubAttention


@pytest.fixture
def saved_model(tmp_path):
    build("DeformableDetr").save_pretrained(tmp_path)
    with kernels.use_kernel_mapping({"MultiScaleDeformableAttention": {"cpu": HubRepository()}}):
        yield lambda **options: transformers.DeformableDetrForObjectDetection.from_pretrained(tmp_path, **options)


def runs_hub_kernel(model):
    (answer,) = {
        "forward" in vars(each) for each in model.modules() if type(each).__name__ == "MultiScaleDeformableAttention"
    }
    model(torch.rand(2, 3, 64, 64))
    return answer


def test_our_attention_runs_in_place_of_a_hub_kernel_that_nobody_asked_for(saved_model):
    assert runs_hub_kernel(saved_model())
    with fastdet.patch("transformers") as patch:
        model = saved_model()
        assert not runs_hub_kernel(model) and not runs_hub_kernel(model.train()) and not runs_hub_kernel(model.eval())
    assert calls(patch, "MultiScaleDeformableAttention.forward") == 9 and "Hub" not in patch.report()
    assert runs_hub_kernel(model.train())


@pytest.mark.parametrize("when", ["loading", "later"])
def test_a_hub_kernel_that_the_program_chose_runs_and_is_reported(saved_model, when):
    with fastdet.patch("transformers") as patch:
        model = saved_model(use_kernels=True) if when == "loading" else saved_model()
        if when == "later":
            model.set_use_kernels(True)
        assert runs_hub_kernel(model) and runs_hub_kernel(model.train())
    assert calls(patch, "MultiScaleDeformableAttention.forward") == 0
    assert "the program chose transformers' Hub kernel" in patch.report()


def test_every_listed_module_is_patched():
    assert len(fastdet.patch("transformers").replaced) == len(CHANGES)
