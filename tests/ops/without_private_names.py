"""Tries fastdet's features without one private name of torch's at a time, and prints each feature's error or null.

torch is imported once, and each name gets a forked process, in which fastdet is imported for the first time.
"""

import contextlib
import importlib
import importlib.util
import io
import json
import multiprocessing
import runpy
import sys
import warnings
from pathlib import Path

import torch
import torchvision
from torch.autograd import forward_ad

FILE = Path(__file__).parents[2] / "fastdet/ops/private_torch.py"
SPEC, PRIVATE = importlib.util.spec_from_file_location("fastdet.ops.private_torch", FILE), runpy.run_path(str(FILE))
BOXES, SCORES = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]]), torch.tensor([0.9, 0.8, 0.7])


@contextlib.contextmanager
def removed(key):
    """torch's own code needs most of these names, so each is put back once fastdet has looked for it."""
    if key == "ONNX_OPS_MODULE" or PRIVATE["find"](key) is None:
        yield
        return
    if key == "register_onnx_translation":  # the exporter's own translations need it
        importlib.import_module(PRIVATE["ONNX_OPS_MODULE"])
    path, name = PRIVATE["NAMES"][key].split(":")
    value = vars(sys.modules[path]).pop(name)
    yield
    setattr(sys.modules[path], name, value)


def features(key):
    from fastdet import ops
    from fastdet.ops import private_torch

    def call():
        assert ops.nms(BOXES, SCORES, 0.5).tolist() == [0, 2]

    def total(boxes):
        return ops.box_iou(boxes, BOXES + 1).sum()

    def transforms():
        leaf = BOXES.clone().requires_grad_()
        torch.testing.assert_close(torch.func.grad(total)(BOXES), torch.autograd.grad(total(leaf), leaf)[0])
        with forward_ad.dual_level():
            assert "no forward-mode derivative" in error_of(lambda: total(forward_ad.make_dual(BOXES, BOXES)))

    def training():
        averages = [torch.zeros(1), torch.zeros(1)]
        private_torch.lerp_all_(averages, [torch.ones(1)] * 2, [0.5, 0.25])
        private_torch.lerp_all_(averages, [torch.ones(1)] * 2, 0.5)
        assert torch.cat(averages).tolist() == [0.75, 0.625]
        private_torch.assert_on_device(torch.tensor(True), "fine")
        assert "wrong" in error_of(lambda: private_torch.assert_on_device(torch.tensor(False), "wrong"))

    def patch():
        import fastdet

        block, maps = torchvision.ops.Conv2dNormActivation(128, 128).eval(), torch.rand(1, 128, 16, 16)
        with torch.no_grad():
            expected = block(maps)
            with fastdet.patch("torchvision"):
                assert torchvision.ops.nms(BOXES, SCORES, 0.5).tolist() == [0, 2]
                torch.testing.assert_close(block(maps), expected, rtol=0, atol=1e-4)

    class Suppress(torch.nn.Module):
        def forward(self, boxes, scores):
            return ops.nms(boxes, scores, 0.5)

    def export():
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            error = error_of(lambda: torch.onnx.export(Suppress().eval(), (BOXES, SCORES), verbose=False))
        assert error is None, f"{error} {[str(each.message) for each in said]}"

    found = {"call": call, "transforms": transforms, "training": training, "patch": patch}
    found["import torch.onnx"] = lambda: importlib.import_module("torch.onnx")
    if hasattr(torch.jit, "script"):
        found["script"] = lambda: torch.jit.script(ops.roi_align)
        found["script overlap"] = lambda: torch.jit.script(ops.box_iou)
    if "onnx" in key.lower() or key == "register_builtin":  # an export takes seconds
        found["export"] = export
    return found


def error_of(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def try_without(key):
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):
        with removed(key):
            # torch cannot declare an op without `register_builtin`, so for that one only the look-up happens here.
            sys.modules[SPEC.name] = importlib.util.module_from_spec(SPEC)
            SPEC.loader.exec_module(sys.modules[SPEC.name])
            if key != "register_builtin":
                importlib.import_module("fastdet.ops")
        ops = importlib.import_module("fastdet.ops")
        if key == "ONNX_OPS_MODULE":  # as if it had another name, so that the import hook never sees it
            del ops._onnx._FOLLOWERS[PRIVATE[key]]
        errors = {name: error_of(feature) for name, feature in features(key).items()}
    print(json.dumps([key, errors]), flush=True)


if __name__ == "__main__":
    for key in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=try_without, args=[key])
        process.start()
        process.join()
        assert process.exitcode == 0, key
