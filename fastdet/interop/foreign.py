"""Recognises another library's checkpoint by its tensors' names."""

from pathlib import Path

from fastdet.errors import FastdetError
from fastdet.interop import mmdet_cascade, torchvision_ssd
from fastdet.interop.published import PUBLISHED, download
from fastdet.interop.reading import read_checkpoint
from fastdet.models import Detector

_FORMATS = (torchvision_ssd, mmdet_cascade)


def load_foreign(source: str | Path) -> Detector:
    """Reads another library's detector, and returns it on the CPU and in eval mode.

    Args:
        source: A torchvision or MMDetection checkpoint, or a name in `PUBLISHED`.
    """
    published = str(source) in PUBLISHED and not Path(source).exists()
    checkpoint = read_checkpoint(download(str(source)) if published else Path(source))
    for known in _FORMATS:
        if known.MARK in checkpoint.weights:
            try:
                return known.convert(checkpoint).eval()
            except FastdetError as error:
                raise FastdetError(f"cannot load {checkpoint.path} as {known.DESCRIPTION}: {error}") from error
    found = f"Its tensors begin with {next(iter(checkpoint.weights))}" if checkpoint.weights else "It holds no tensors"
    readable = ", and ".join(known.DESCRIPTION for known in _FORMATS)
    raise FastdetError(
        f"{checkpoint.path} is not a detector that fastdet knows. {found}. fastdet reads its own files, {readable}"
    )
