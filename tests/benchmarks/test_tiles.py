import torch

import mosaics
from fastdet import models
from fastdet.data import open_dataset
from fastdet.inference.windows import grid
from fastdet.models import registry
from suites import tiles
from tests.patching.watching import require_library
from tests.training import toy


def test_a_written_mosaic_holds_each_image_under_its_boxes(tmp_path):
    images = open_dataset("demo", "val", subset=5)
    assert mosaics.write_split(images, tmp_path / "val", across=2) == 2
    mosaic, objects = open_dataset(tmp_path, "val")[1]
    image, target = images[2]  # the last cell, as the second mosaic is filled up from the start
    last = slice(-len(target["boxes"]), None)
    assert (mosaic[:, 256:, 320:].float() - image).abs().mean() < 2
    assert objects["boxes"][last].equal(target["boxes"] + torch.tensor([320, 256] * 2))
    assert objects["labels"][last].equal(target["labels"])


def test_sahi_gets_the_same_tiles_and_its_boxes_come_back_in_the_images_pixels():
    require_library("sahi")
    box = {"boxes": torch.tensor([[1.0, 2, 9, 8]]), "scores": torch.tensor([0.5]), "labels": torch.tensor([1])}
    config, image = models.configure("ssd300", tile=64), torch.zeros(150, 200, 3, dtype=torch.uint8).numpy()
    found = tiles.with_sahi(lambda x: [box] * len(x), config, image, batch_size=5, postprocess_type="NMS")
    corners = [(x + 1, y + 2, x + 9, y + 8) for x, y, _, _ in grid(150, 200, 64, 0.2)]
    assert sorted(map(tuple, found["boxes"].tolist())) == sorted(corners)


def test_an_untrained_model_gets_its_tables_and_verdicts(script, tmp_path, monkeypatch):
    require_library("sahi")
    monkeypatch.setitem(registry.MODELS, toy.NAME, registry.Entry(toy.Toy, toy.ToyConfig(), models.Recipes()))
    models.save_model(models.create(toy.NAME, class_names=["circle"], max_detections=2), tmp_path / "a.safetensors")
    arguments = ["--weights", tmp_path / "a.safetensors", "--data", "demo", "--tile", 700, "--across", 4]
    monkeypatch.setattr(tiles, "SAHI_MERGES", tiles.SAHI_MERGES[:2])
    status, out, _ = script("run.py", "tiles", *arguments)
    assert status == 0 and "2 of 1280×1024" in out and "| SAHI at batch" in out and "2560×2048" in out
    assert "1× SAHI" in out and "Growth of memory ≤" in out
