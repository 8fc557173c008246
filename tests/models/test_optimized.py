import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastdet.errors import FastdetError
from tests.models import small

CASCADE = "hr-cascade-rcnn-w18"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", [*small.FAMILIES, "cascade-rcnn-r50"])
def test_an_optimized_model_detects_the_same_with_its_norms_folded(name):
    model = small.shared(name)
    fast, batch = model.optimize(), small.batch_for(model)
    small.assert_same_detections(fast(batch), model(batch))
    unfolded = [key for key, layer in fast._model.named_modules() if isinstance(layer, nn.BatchNorm2d)]
    assert all(key.startswith("mfems.") for key in unfolded)


def test_the_snapshot_and_its_model_leave_each_other_alone():
    model = copy.deepcopy(small.shared(CASCADE)).train()
    state, batch = copy.deepcopy(model.state_dict()), small.batch_for(model)
    with torch.inference_mode():
        fast = model.optimize()
    assert model.training and all(p.requires_grad for p in model.parameters())
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    before = fast(batch)
    for tensor in model.state_dict().values():
        tensor.data.zero_()
    assert_close(fast(batch), before, atol=0, rtol=0)
    assert_close(fast.postprocess(fast.network(batch)), before, atol=0, rtol=0)


def test_a_snapshot_predicts_but_cannot_be_saved():
    model = small.shared(CASCADE)
    fast, images = model.optimize(), [torch.randint(0, 256, (3, 50, 80), dtype=torch.uint8)]
    assert_close(fast.predict(images)[0]["scores"], model.predict(images)[0]["scores"], atol=1e-4, rtol=0)
    for save in (fast.state_dict, lambda: torch.save(fast, io.BytesIO())):
        with pytest.raises(FastdetError, match="cannot be saved"):
            save()


@pytest.mark.parametrize("by", ["hook", "override"])
def test_a_snapshot_runs_what_its_model_does_to_a_batch(by):
    model, image = copy.deepcopy(small.shared(CASCADE)), torch.randint(0, 256, (3, 64, 96), dtype=torch.uint8)
    (wanted,) = model.predict(255 - image)

    class Negative(type(model)):
        def normalize(self, batch, image_sizes=None):
            return super().normalize(1 - batch, image_sizes)

    if by == "hook":
        model.register_forward_pre_hook(lambda _, inputs: (1 - inputs[0], inputs[1]))
    else:
        model.__class__ = Negative
    assert_close(model.optimize().predict(image)[0]["scores"], wanted["scores"], atol=1e-4, rtol=0)


def test_a_snapshot_in_half_precision_scores_alike():
    model = small.shared(CASCADE)
    batch = small.batch_for(model)
    assert_close(model.optimize(torch.float16)(batch).scores[:, 0], model(batch).scores[:, 0], atol=0.05, rtol=0)
    with pytest.raises(FastdetError, match="dtype"):
        model.optimize("half")


@needs_gpu
@pytest.mark.parametrize("name", small.FAMILIES)
def test_cuda_graph_replays_agree_with_eager_and_stay_valid(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = copy.deepcopy(small.shared(name)).cuda()
    fast = model.optimize()
    batches = [torch.rand(count, 3, *model.input_size(48, 72), device="cuda") for count in (1, 2, 1, 2)]
    results = [fast(batch) for batch in batches]
    assert len(fast._graphs) == 2 and [trial for trial in fast.trials if trial.problem] == []
    for batch, found in zip(batches, results, strict=True):
        small.assert_same_detections(found, model(batch), atol=0.1)


@needs_gpu
def test_cuda_graphs_serve_several_threads_and_streams_and_never_wait():
    fast = copy.deepcopy(small.shared(CASCADE)).cuda().optimize()
    batches = [torch.rand(1, 3, 64, width, device="cuda") for width in (64, 96) * 4]
    wanted = [fast(batch) for batch in batches]
    torch.cuda.synchronize()

    def on_own_stream(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            return fast(batch)

    torch.cuda.set_sync_debug_mode("error")
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(on_own_stream, batches))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_close(found, wanted)


@needs_gpu
def test_graphs_of_more_than_32_shapes_replay_after_other_snapshots_have_gone():
    model = copy.deepcopy(small.shared(CASCADE)).cuda()
    fast = model.optimize(tune=False)
    batches = [torch.rand(1, 3, 64, 64 + extra, device="cuda") for extra in range(40)]
    first = [fast(batch) for batch in batches]
    for _ in range(33):  # meets every stream of torch's pool
        model.optimize(tune=False)(batches[0])
    torch.cuda.empty_cache()
    assert len(fast._graphs) == 40
    assert_close([fast(batch) for batch in batches], first, atol=0, rtol=0)


@needs_gpu
@pytest.mark.parametrize("name", ["ssd300", CASCADE])
def test_predict_on_a_gpu_agrees_with_the_cpu_and_waits_only_for_its_results(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = small.shared(name)
    fast = copy.deepcopy(model).cuda().optimize(tune=False)
    images = [torch.randint(0, 256, (3, 48 + 2 * index, 72 + 3 * index), dtype=torch.uint8) for index in range(5)]
    mixed = [images[0].cuda(), *images[1:]]
    fast.predict(mixed, batch_size=2)
    torch.cuda.set_sync_debug_mode("error")  # which allows the wait for a download's event
    try:
        results = fast.predict(mixed, batch_size=2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for image, found, wanted in zip(mixed, results, model.predict(images), strict=True):
        assert {column.device for column in found.values()} == {image.device}
        assert_close(found["scores"].cpu(), wanted["scores"], atol=1e-3, rtol=0)
        assert torch.cdist(found["boxes"][:5].cpu(), wanted["boxes"], p=torch.inf).amin(1).max() < 0.1


@needs_gpu
def test_two_detectors_tune_and_capture_from_two_threads_on_a_gpu():
    model, image = copy.deepcopy(small.shared(CASCADE)).cuda(), torch.randint(0, 256, (3, 64, 96), dtype=torch.uint8)

    def serve(dtype):
        fast = model.optimize(dtype)
        return [fast.predict(image[..., :width])[0] for width in (96, 64, 40) * 3], fast.trials

    with ThreadPoolExecutor(2) as pool:
        for results, trials in pool.map(serve, (torch.float32, torch.float16)):
            assert_close(results[:3], results[6:], atol=0, rtol=0)
            assert not any(trial.problem for trial in trials)
