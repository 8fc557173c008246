"""A fastdet model's own weights, exported and run by ONNX Runtime with all of its optimisations."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastdet.interop import export_onnx
from fastdet.models import Detector
from harness.checks import Found, unpad


class OnnxRuntime:
    """Detects in one `[3, H, W]` image. The export waits for the first call, which is not timed."""

    def __init__(self, model: Detector, image: Tensor, dtype: torch.dtype) -> None:
        self.model, self.image, self.dtype = model, image, dtype
        self.feeds = {"images": image[None].cpu().numpy(), "image_sizes": torch.tensor([image.shape[1:]]).numpy()}

    def __call__(self) -> list[Found]:
        outputs = self._session.run(None, {each.name: self.feeds[each.name] for each in self._session.get_inputs()})
        return unpad(*map(torch.from_numpy, outputs))

    @functools.cached_property
    def _session(self) -> Any:
        import onnxruntime

        provider = "CUDAExecutionProvider" if self.image.is_cuda else "CPUExecutionProvider"
        if provider not in onnxruntime.get_available_providers() or self.dtype != torch.float32:
            raise RuntimeError(f"the export is in float32, and needs an ONNX Runtime with the {provider}")
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it spins through the others' turns
        with tempfile.TemporaryDirectory() as folder:
            export_onnx(self.model, Path(folder, "model.onnx"), (self.image.shape[1], self.image.shape[2]))
            return onnxruntime.InferenceSession(Path(folder, "model.onnx"), settings, [provider])
