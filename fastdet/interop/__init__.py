"""Other libraries' checkpoints in, and ONNX out.

`PUBLISHED` maps each short name, such as `ssd300-coco`, to its publisher's file.
"""

from fastdet.interop.foreign import load_foreign
from fastdet.interop.onnx_export import export_onnx
from fastdet.interop.published import PUBLISHED, download

__all__ = ["PUBLISHED", "download", "export_onnx", "load_foreign"]
