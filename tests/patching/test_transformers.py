"""transformers' detectors give the same results patched and unpatched."""

import functools

import pytest
import torch
from torch.testing import assert_close

import fastdet
from fastdet.patching.transformers import CHANGES
from harness.weights import rescale_layers
from tests.patching.training import assert_same_steps, assert_same_training, batches, centred
from tests.patching.watching import both_ways, calls, gradients, require_library

transformers = require_library("transformers")
from transformers.loss.loss_deformable_detr import DeformableDetrHungarianMatcher  # noqa: E402
from transformers.loss.loss_for_object_detection import HungarianMatcher  # noqa: E402
from transformers.loss.loss_grounding_dino import GroundingDinoHungarianMatcher  # noqa: E402
from transformers.loss.loss_lw_detr import LwDetrHungarianMatcher  # noqa: E402
from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher  # noqa: E402
from transformers.models.mask2former.modeling_mask2former import Mask2FormerHungarianMatcher  # noqa: E402

import kernels  # noqa: E402
from libraries.transformers import small_model  # noqa: E402

LOSS_OPS = ["box_iou", "linear_assignment", "generalized_box_iou_loss"]


def build(name):
    model = small_model(name, decoder_layers=2, **{"decoder_n_points": [3, 6, 2]} if name == "DFine" else {})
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

    focal = ["sigmoid_focal_loss"] * (name == "DeformableDetr")
    found, expected = both_ways("transformers", work, ["deformable_attention", *LOSS_OPS, *focal])
    assert_close(found[:3], expected[:3], rtol=1e-4, atol=1e-4)
    largest = max(float(grad.abs().max()) for grad in expected[3].values())
    assert_close(found[3], expected[3], rtol=1e-3, atol=1e-5 * largest)


@pytest.mark.parametrize(
    "name", ["Detr", *(pytest.param(name, marks=pytest.mark.slow) for name in ("DFine", "DeformableDetr", "RTDetrV2"))]
)
def test_training_on_real_images_follows_the_same_curve(shared_data, name):
    """Many of these images have more objects than the model has queries."""

    def loss(model, images, truth):
        labels = [{"boxes": centred(own["boxes"]), "class_labels": own["labels"]} for own in truth]
        return model(images, labels=labels).loss

    compare = assert_same_steps if name == "DFine" else functools.partial(assert_same_training, rate=0.1)
    compare("transformers", "Loss.forward", build(name), loss, batches(shared_data))


@pytest.mark.parametrize("name", ["Detr", "DeformableDetr", "DFine"])
def test_losses_under_autocast_and_the_error_of_a_diverged_run(name):
    model, images, labels = build(name).train(), torch.rand(3, 3, 64, 64), targets([3, 0, 14])

    def work():
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            return model(images, labels=labels).loss_dict

    calls_of_loss, function = [], model.loss_function
    model.loss_function = lambda *args, **kwargs: calls_of_loss.append((args, kwargs)) or function(*args, **kwargs)
    expected = work()
    ((args, kwargs),) = calls_of_loss  # the same outputs for both, since the attention rounds differently
    with fastdet.patch("transformers") as patch, torch.autocast("cpu"):
        # On a CPU, the original gives the teacher's own distillation loss, which is 0, in bf16.
        expected = {key: value.float() if "ddf" in key else value for key, value in expected.items()}
        assert_close(function(*args, **kwargs)[1], expected, rtol=0.03, atol=1e-3)
        with pytest.raises(ValueError, match="boxes1 must be in"):
            function(*args[:3], args[3] * torch.nan, *args[4:], **kwargs)
    assert calls(patch, "ImageLoss.forward") + calls(patch, "RTDetrLoss.forward") == 1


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
    assert_close(*both_ways("transformers", lambda: matcher(outputs, truth), ["box_iou", "linear_assignment"]))


@pytest.mark.parametrize("counts", [[5, 0, 40, 1], [0, 0]])
@pytest.mark.parametrize("kind", ["groups", "phrases", "masks"])
def test_the_matchers_of_other_models_use_the_solver(backend, kind, counts):
    outputs = {"logits": 3 * torch.randn(len(counts), 30, 3), "pred_boxes": torch.rand(len(counts), 30, 4)}
    outputs |= {"label_maps": torch.eye(3).roll(1, 0).add(torch.eye(3)).long().expand(len(counts), 3, 3)}
    outputs, *truth = ({key: x.to(backend.device) for key, x in each.items()} for each in [outputs, *targets(counts)])
    masks, true_masks = torch.randn(len(counts), 30, 8, 8), [torch.rand(n, 16, 16).round() for n in counts]
    masks, *true_masks = (each.to(backend.device) for each in (masks, *true_masks))

    def work():
        torch.manual_seed(0)
        if kind == "masks":
            labels = [own["class_labels"] for own in truth]
            return Mask2FormerHungarianMatcher(2, 5, 5, 100)(masks, outputs["logits"], true_masks, labels)
        if kind == "groups":
            return LwDetrHungarianMatcher(2, 5, 2)(outputs, truth, 3)
        return GroundingDinoHungarianMatcher(2, 5, 2)(outputs, truth)

    assert_close(*both_ways("transformers", work, ["box_iou"] * (kind != "masks") + ["linear_assignment"]))


def test_a_diverged_run_still_gets_the_librarys_error():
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
