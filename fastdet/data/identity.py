"""Telling images apart by their bytes, which moving or renaming them does not change."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fastdet.data.dataset import Dataset

DIGEST_LENGTH = 16


def digest(file: Path) -> str:
    """The start of the file's SHA-256 in hexadecimal, or nothing if there is no such file."""
    return hashlib.sha256(file.read_bytes()).hexdigest()[:DIGEST_LENGTH] if file.is_file() else ""


def digests(dataset: Dataset) -> list[str]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(lambda record: record.digest[:DIGEST_LENGTH] or digest(record.image), dataset.records))
