"""Telling images apart by their bytes, which moving or renaming them does not change."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fastdet.data.dataset import Dataset
from fastdet.data.images import open_bytes

DIGEST_LENGTH = 16


def digest(file: Path) -> str:
    """The start of the file's SHA-256 in hexadecimal, or nothing if there is no such file."""
    if not file.is_file():
        return ""
    with open_bytes(file) as content:
        return hashlib.sha256(content.read()).hexdigest()[:DIGEST_LENGTH]


def digests(dataset: Dataset) -> list[str]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(lambda record: record.digest[:DIGEST_LENGTH] or digest(record.image), dataset.records))
