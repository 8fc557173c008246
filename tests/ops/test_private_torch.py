"""fastdet without each private name of torch's, as on a release that has dropped it."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastdet
from fastdet.ops import private_torch
from tests.torchscript import HAS_TORCHSCRIPT

PACKAGE = Path(fastdet.__file__).parent
# The features that go with a name, and what the user must be told. Without any other name, everything works.
LOST = {
    "register_builtin": {"script": "_register_builtin", "script overlap": "_register_builtin"},
    "register_onnx_translation": {"export": "onnx_impl"},
    "ONNX_OPS_MODULE": {"export": "Exporting fastdet's ops to ONNX"},
}


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, "-m", "tests.ops.without_private_names", *private_torch.NAMES, "ONNX_OPS_MODULE"]
    done = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("key", [*private_torch.NAMES, "ONNX_OPS_MODULE"])
def test_only_a_names_own_feature_goes_with_it(outcomes, key):
    errors = {feature: error for feature, error in outcomes[key].items() if error}
    lost = {feature: text for feature, text in LOST.get(key, {}).items() if HAS_TORCHSCRIPT or "script" not in feature}
    assert {"call", "import torch.onnx", "patch"} <= outcomes[key].keys()
    assert errors.keys() == lost.keys(), errors
    assert all(text in errors[feature] for feature, text in lost.items()), errors


def test_a_module_without_the_hook_tables_counts_as_hooked():
    for name in private_torch.HOOK_TABLES:
        layer = torch.nn.ReLU()
        delattr(layer, name)
        assert private_torch.may_have_hooks(layer)


def torch_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", None), each.name])) for each in node.names)


def private_names(source):
    names = [name for name in torch_names(source) if re.fullmatch(r"torch\.(?!ops\.fastdet)[\w.]+", name)]
    return {name for name in names if any(part[0] == "_" and part[-2:] != "__" for part in name.split("."))}


def test_no_other_module_uses_a_private_name():
    assert private_names("import torch._dynamo\nfrom torch import _C\ntorch._a(torch.b)") == {
        "torch._dynamo",
        "torch._C",
        "torch._a",
    }
    found = {str(file): private_names(file.read_text(encoding="utf-8")) for file in PACKAGE.rglob("*.py")}
    assert {file: names for file, names in found.items() if names} == {}, "move these to fastdet/ops/private_torch.py"
