"""transformers' detectors give the same results patched and unpatched."""

import pytest
import torch
from torch.testing import assert_close

import fastdet
from fastdet.patching.transformers import PARTS
from harness.weights import rescale_layers
from tests.patching.watching import both_ways, gradients, require_host

transformers = require_host("transformers")
from transformers.loss.loss_deformable_detr import DeformableDetrHungarianMatcher  # noqa: E402
from transformers.loss.loss_for_object_detection import HungarianMatcher  # noqa: E402
from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher  # noqa: E402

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


def test_every_listed_module_is_patched():
    replaced = fastdet.patch("transformers").replaced
    assert [name for name in PARTS if not any(each.startswith(f"{name}.") for each in replaced)] == []
