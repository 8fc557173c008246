"""Runs a library's work unpatched and patched, and sees whose ops did it."""

import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastdet

# CI sets this beside the newest torchvision, whose code fastdet may not know yet, and so would leave alone.
ALLOWS_NEW_RELEASES = bool(os.environ.get("FASTDET_TEST_NEW_RELEASES"))


def require_library(name):
    """The libraries are tested in a process of their own: importing Ultralytics, for one, alters Pillow and torch."""
    if not os.environ.get("FASTDET_TEST_HOSTS"):
        pytest.skip("run FASTDET_TEST_HOSTS=1 pytest tests/patching", allow_module_level=True)
    # transformers, which the others may import, would take benchmarks/kernels.py for its package of that name.
    with mock.patch.object(sys, "path", [entry for entry in sys.path if Path(entry).name != "benchmarks"]):
        importlib.import_module("kernels")
    return importlib.import_module(name)


class OpNames(TorchDispatchMode):
    """The ops of fastdet and of torchvision that ran."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace in ("fastdet", "torchvision"):
            self.names.add(op.name())
        return op(*args, **kwargs or {})


def both_ways(library, work, ran):
    """The patched and the unpatched result. Patched, exactly fastdet's ops in `ran` run, backward ones aside."""
    torch.manual_seed(1)
    with OpNames() as before:
        expected = work()
    torch.manual_seed(1)
    with fastdet.patch(library) as patch, OpNames() as after:
        found = work()
    assert patch.refused == {}
    assert not any(name.startswith("fastdet") for name in before.names)
    assert {name for name in after.names if "backward" not in name} == {f"fastdet::{name}" for name in ran}
    return found, expected


def calls(patch, name, kind="fastdet"):
    """How many calls of the routes whose names end in `name` were of that `kind`."""
    return sum(row.calls for row in patch.usage if row.name.endswith(f".{name}") and row.kind == kind)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
