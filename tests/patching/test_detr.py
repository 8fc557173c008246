"""A trained detector, `facebook/detr-resnet-50`, detects and fine-tunes on real photographs, patched and unpatched."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_convert
from torchvision.transforms.v2 import functional as transforms

import fastdet
from fastdet.data import open_dataset
from fastdet.evaluation import evaluate
from tests.patching.watching import calls, require_library

transformers = require_library("transformers")
SHORT_SIDE, STEPS = 384, 8


def load_detr():
    try:
        return transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    except OSError as error:
        pytest.skip(f"facebook/detr-resnet-50 cannot be downloaded: {error}")


def example(image, target, model_labels):
    size = torch.tensor(image.shape[:0:-1]).repeat(2)
    pixels = transforms.resize(transforms.to_dtype(image, torch.float32, scale=True), [SHORT_SIDE])
    pixels = transforms.normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]
    boxes = box_convert(target["boxes"], "xyxy", "cxcywh") / size
    return pixels, [{"boxes": boxes, "class_labels": model_labels[target["labels"]]}], size


def detect(model, examples, model_labels):
    """The detections, and each image's loss, for which the matcher pairs the queries with the objects."""
    detections, losses = [], []
    with torch.no_grad():
        for pixels, labels, size in examples:
            output = model.eval()(pixels, labels=labels)
            scores, classes = output.logits[0].softmax(1)[:, model_labels].max(1)
            boxes = box_convert(output.pred_boxes[0], "cxcywh", "xyxy") * size
            detections.append({"boxes": boxes, "scores": scores, "labels": classes})
            losses.append(output.loss)
    return detections, torch.stack(losses)


def fine_tune(model, examples):
    torch.manual_seed(0)  # for the dropout
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1e-2)
    losses = []
    for step in range(STEPS):
        pixels, labels, _ = examples[step % len(examples)]
        losses.append(model.train()(pixels, labels=labels).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return torch.stack(losses).detach()


def test_detection_and_fine_tuning_agree(shared_data):
    dataset, model = open_dataset(shared_data / "coco50", "val"), load_detr()
    model_labels = torch.tensor([model.config.label2id[name] for name in dataset.class_names])
    examples = [example(image, target, model_labels) for image, target in dataset]
    # The backbone is frozen and calls nothing that is routed, so each image goes through it once for both sides.
    backbone = model.model.backbone.requires_grad_(False)
    features = {}

    def remembered(pixels, *args, forward=backbone.forward, **kwargs):
        if id(pixels) not in features:
            features[id(pixels)] = forward(pixels, *args, **kwargs)
        return features[id(pixels)]

    backbone.forward = remembered
    start = copy.deepcopy(model.state_dict())

    def work():
        model.load_state_dict(start)
        before = detect(model, examples, model_labels)
        return before, fine_tune(model, examples[:4]), detect(model, examples[:4], model_labels)

    expected = work()
    with fastdet.patch("transformers") as patch:
        found = work()
    (detections, losses), curve, (_, tuned_losses) = found
    assert calls(patch, "ImageLoss.forward") == 48 + STEPS + 4  # two of the 50 images have no objects
    assert_close(found[0], expected[0], rtol=1e-5, atol=1e-5)
    assert_close(curve, expected[1], rtol=1e-3, atol=0)
    assert_close(found[2], expected[2], rtol=1e-3, atol=1e-2)
    assert evaluate(dataset, detections).ap > 0.3
    assert tuned_losses.sum() < losses[:4].sum()
