import pytest
import torch

from fastdet import models
from fastdet.training import save_model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.safetensors"
    save_model(models.create("cascade-rcnn-r50", 2, neck_channels=8, head_channels=8, nms="linear"), path)
    return path


@pytest.mark.slow
def test_writes_a_graph_of_the_asked_shape(cli, checkpoint, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    result = cli("export", checkpoint, tmp_path / "new" / "a.onnx", "--size", 70, 100, "--batch", 2)
    assert (result.code, result.err) == (0, "")
    inputs = onnxruntime.InferenceSession(tmp_path / "new" / "a.onnx").get_inputs()
    assert {each.name: each.shape for each in inputs} == {"images": [2, 3, 70, 100], "image_sizes": [2, 2]}


@pytest.mark.slow
def test_a_dynamic_batch_and_options_reach_the_graph(cli, untrained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    result = cli("export", untrained, tmp_path / "a.onnx", "--dynamic-batch", "--set", "max_detections=7")
    assert (result.code, result.err) == (0, "")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for batch in (1, 3):
        assert session.run(["scores"], {"images": torch.rand(batch, 3, 48, 48).numpy()})[0].shape == (batch, 7)


def test_a_batch_is_fixed_or_dynamic(cli, untrained, tmp_path):
    result = cli("export", untrained, tmp_path / "a.onnx", "--dynamic-batch", "--batch", 1)
    assert result.code == 1 and "either --batch or --dynamic-batch" in result.err


def test_never_replaces_the_checkpoint(cli, checkpoint):
    size = checkpoint.stat().st_size
    result = cli("export", checkpoint, checkpoint)
    assert result.code == 1 and "ends in .onnx" in result.err
    assert checkpoint.stat().st_size == size
