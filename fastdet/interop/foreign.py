"""Recognises another library's checkpoint by its tensors' names."""

from pathlib import Path

from fastdet.errors import FastdetError
from fastdet.interop import mmdet_cascade, torchvision_ssd
from fastdet.interop.published import PUBLISHED, download
from fastdet.interop.reading import Checkpoint, UnreadableCheckpoint, read_checkpoint
from fastdet.models import Detector

_FORMATS = (torchvision_ssd, mmdet_cascade)


def load_foreign(source: str | Path) -> Detector:
    """Reads another library's detector, and returns it on the CPU and in eval mode.

    Args:
        source: A torchvision or MMDetection checkpoint, or a name in `PUBLISHED`.
    """
    published = str(source) in PUBLISHED and not Path(source).exists()
    checkpoint = _fetch(str(source)) if published else read_checkpoint(Path(source))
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


def _fetch(name: str) -> Checkpoint:
    path = download(name)
    try:
        return read_checkpoint(path)
    except UnreadableCheckpoint as error:
        path.unlink()  # or else one broken download would block the name for good
        raise FastdetError(
            f"the download of {name} was cut short or damaged, and has been removed: try again"
        ) from error
