"""MMDetection on mmcv-lite, where it does not even import unpatched."""

import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fastdet
from fastdet.interop.reading import read_checkpoint
from harness.machine import installed
from tests.patching.watching import require_library

pytestmark = pytest.mark.skipif(installed("mmcv._ext"), reason="needs mmcv-lite in place of compiled mmcv")


@pytest.fixture(autouse=True)
def mmengine():
    require_library("mmcv")
    return require_library("mmengine")


def python(*arguments, cwd=None):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_unchanged_script_trains_resumes_and_infers(tmp_path):
    python("-m", "fastdet", "run", Path(__file__).with_name("mmdet_script.py"), cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["mmcv"] == sys.modules["mmcv"].__version__
    assert len(report["losses"]) == 4 and all(map(math.isfinite, report["losses"]))
    assert report["losses"][:2] == report["first_losses"]  # the log came through the checkpoint
    assert report["learning_rates"] == [0.002, 0.02]  # MMEngine lowers the offsets' only if it finds mmcv's ops
    assert report["offsets"] > 0  # they start at zero
    assert len(report["scores"]) == 5 and report["scores"] == report["inferred_scores"]


def test_the_patch_mends_an_import_that_has_failed():
    program = """
import contextlib, fastdet
with contextlib.suppress(AssertionError):
    import mmdet
patch = fastdet.patch()
import mmdet
print(patch.refused)
"""
    assert python("-c", program) == "{}\n"


def test_an_uncovered_call_is_an_error_that_names_the_op():
    maps, rois = torch.ones(1, 4, 4, 4), torch.tensor([[0.0, 1, 1, 3, 3]])
    with fastdet.patch("mmdet"):
        from mmcv import ops

        assert ops.RoIAlign(1)(maps, rois).flatten().tolist() == [1] * 4
        with pytest.raises(NotImplementedError, match=r"roi_align_forward.*compiled mmcv"):
            ops.RoIAlign(1, pool_mode="max")(maps, rois)
        with pytest.raises(NotImplementedError, match="roi_pool_forward"):
            ops.RoIPool(1)(maps, rois)
    assert "mmcv._ext" not in sys.modules
    with pytest.raises(NotImplementedError, match="roi_align_forward"):
        ops.RoIAlign(1)(maps, rois)


def test_rotated_boxes_need_no_compiled_mmcv():
    boxes, scores = torch.tensor([[2, 2, 4, 2, math.pi / 2], [2, 2, 4, 1, math.pi / 2]]), torch.tensor([0.9, 0.8])
    maps = torch.randn(1, 1, 4, 4, requires_grad=True)
    with fastdet.patch("mmdet"):
        from mmcv import ops

        assert ops.box_iou_rotated(boxes, boxes, "iof").flatten().tolist() == pytest.approx([1, 0.5, 1, 1])
        assert ops.nms_rotated(boxes, scores, 0.4)[1].tolist() == [0]
        for clockwise, turns in ((True, 1), (False, -1)):
            pooled = ops.RoIAlignRotated((2, 4), 1, clockwise=clockwise)(
                maps, torch.cat([torch.zeros(1), boxes[0]])[None]
            )
            torch.testing.assert_close(pooled, maps[..., 1:3].rot90(turns, (2, 3)))
        pooled.sum().backward()
    torch.testing.assert_close(maps.grad, torch.tensor([0.0, 1, 1, 0]).expand_as(maps))


def test_a_masked_convolution_is_zero_outside_its_mask():
    maps, mask = torch.randn(1, 2, 3, 3), torch.eye(3)[None]
    with fastdet.patch("mmdet"):
        from mmcv.ops import MaskedConv2d

        layer = MaskedConv2d(2, 4, 3, padding=1)
        masked, whole = layer(maps, mask), layer(maps)
    assert torch.equal(masked, torch.diag_embed(whole.diagonal(dim1=2, dim2=3)))


def test_a_fork_is_routed_whatever_its_version(monkeypatch):
    with fastdet.patch("mmdet") as patch:
        expected = [name for name in patch.replaced if name != "mmdet.mmcv"]
    for name, version in {"mmcv": "2.3.6", "mmdet": "3.5.1"}.items():  # those of onedl-mmcv and onedl-mmdetection
        monkeypatch.setattr(f"{name}.__version__", version)
        monkeypatch.setattr(f"{name}.version.__version__", version)
    patch = fastdet.patch("mmdet")
    assert patch.refused == {} and patch.replaced == expected and "mmcv.ops.nms.batched_nms" in expected


def test_keywords_work_where_torch_takes_them():
    maps, rois = torch.ones(1, 4, 4, 4), torch.tensor([[0.0, 1, 1, 3, 3]])
    with fastdet.patch("mmdet"):
        from mmcv import ops

        assert ops.roi_align(maps, rois, output_size=1, spatial_scale=1.0).flatten().tolist() == [1] * 4


def test_verification_uses_our_result_where_there_is_no_original():
    maps, rois = torch.ones(1, 1, 4, 4, requires_grad=True), torch.tensor([[0.0, 1, 1, 3, 3]])
    with fastdet.patch("mmdet", verify=True) as patch:
        from mmcv import ops

        ops.RoIAlign(1)(maps, rois).backward()
        assert maps.grad.sum() == 1
        weight = torch.ones(1, 1, 1, 1, requires_grad=True)
        ops.modulated_deform_conv2d(
            maps, torch.zeros(1, 2, 4, 4), maps.detach(), weight, None, 1, 0, 1, 1, 1
        ).sum().backward()
        assert weight.grad == 16
    assert patch.report().count("1 call not compared: the original cannot run here") == 4


@pytest.fixture
def checkpoint(mmengine, tmp_path):
    log = mmengine.logging.HistoryBuffer([1.0, 3.0], [1, 1])
    torch.save({"state_dict": {"w": torch.ones(1)}, "log": log, "best": np.float32(0.5)}, tmp_path / "a.pth")
    return tmp_path / "a.pth"


def test_a_checkpoint_opens_only_while_patched(checkpoint):
    with fastdet.patch("mmdet"):
        saved = torch.load(checkpoint)
        assert list(read_checkpoint(checkpoint).weights) == ["w"]  # which allows the same names in its own way
        assert torch.load(checkpoint)["best"] == 0.5
    assert saved["log"].statistics("mean") == 2
    with pytest.raises(pickle.UnpicklingError, match="HistoryBuffer"):
        torch.load(checkpoint)


def test_a_checkpoint_from_an_address_is_restricted_as_a_file_is(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    (cache := tmp_path / "checkpoints").mkdir()  # both files are in it, so nothing is fetched
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("nothing is to be fetched"))
    checkpoint.rename(cache / "a.pth")
    torch.save(Path("a"), cache / "other.pth")
    with fastdet.patch("mmdet"):
        from mmengine.runner import CheckpointLoader

        assert CheckpointLoader.load_checkpoint("http://127.0.0.1/a.pth")["best"] == 0.5
        with pytest.raises(pickle.UnpicklingError):
            CheckpointLoader.load_checkpoint("http://127.0.0.1/other.pth")


class Attribute:
    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return getattr, self.arguments


def test_nothing_else_is_allowed(mmengine, tmp_path):
    history = mmengine.logging.HistoryBuffer
    others = [Path("a"), np.array([None]), Attribute(history, "update"), Attribute(torch.Tensor, "mean")]
    with fastdet.patch("mmdet"):
        for other in others:
            torch.save(other, tmp_path / "a.pth")
            with pytest.raises(pickle.UnpicklingError):
                torch.load(tmp_path / "a.pth")


def test_what_the_user_has_allowed_stays_so(tmp_path):
    torch.save(Attribute(torch.Tensor, "mean"), tmp_path / "a.pth")
    with torch.serialization.safe_globals([getattr]):
        with fastdet.patch("mmdet"):
            assert torch.load(tmp_path / "a.pth") is torch.Tensor.mean
        assert torch.load(tmp_path / "a.pth") is torch.Tensor.mean
