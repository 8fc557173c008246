"""What changes a fingerprint and what does not, and the command that adds a release's."""

import importlib.util
import itertools
import json

import pytest

from fastdet.patching import fingerprints
from fastdet.patching.libraries import LIBRARIES
from tests.patching import add_fingerprints, differential

SOURCE = """
def area(box, scale=1.0, *, name="box"):
    if not box:
        raise ValueError(f"{name!r:>{scale}} is empty")
    return [side * scale for side in box[1:, ...]]
"""
_names = itertools.count()


@pytest.fixture
def load(tmp_path):
    def load(source):
        (file := tmp_path / f"module{next(_names)}.py").write_text(source)
        spec = importlib.util.spec_from_file_location(file.stem, file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.area.__code__, file

    return load


def test_a_fingerprint_is_the_same_on_every_python(load):
    assert fingerprints.of_code(load(SOURCE)[0]) == "8b172953009ddd0f"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    if not", '    """A docstring."""\n    # A comment.\n\n    if not'),
        ("def area(box, scale=1.0,", "import os\n\n\ndef area(\n    box: list,\n    scale: float = 1.,"),
        ('"box"', "'box'"),
        ("side * scale", "(side*scale)"),
    ],
)
def test_comments_docstrings_annotations_and_layout_change_nothing(load, old, new):
    assert old in SOURCE
    assert fingerprints.of_code(load(SOURCE.replace(old, new))[0]) == fingerprints.of_code(load(SOURCE)[0])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1.0", "1"),
        ("1.0", "0.0"),
        ("1.0", "None"),
        ("side * scale", "side + scale"),
        ("[1:", "[:1"),
        ("!r", ""),
        ("not ", ""),
    ],
)
def test_any_edit_of_the_code_changes_it(load, old, new):
    edited = fingerprints.of_code(load(SOURCE.replace(old, new))[0])
    assert edited not in (fingerprints.of_code(load(SOURCE)[0]), fingerprints.UNREADABLE)


@pytest.mark.parametrize("on_disk", [SOURCE, "", "def ("])
def test_source_that_is_not_what_runs_is_not_trusted(load, on_disk):
    code, file = load(SOURCE.replace("side * scale", "side + scale"))
    file.write_text(on_disk)
    assert fingerprints.of_code(code) == fingerprints.UNREADABLE


def test_the_list_holds_exactly_the_functions_that_routes_name():
    routes = [route for library in LIBRARIES for route in differential.routes_of(library)]
    assert set(fingerprints.known()) == {name for route in routes for name in (route.target, *route.helpers)}
    assert not any(fingerprints.UNREADABLE in own for own in fingerprints.known().values())


@pytest.mark.usefixtures("known_torchvision")
def test_the_command_adds_only_what_passes(tmp_path, monkeypatch):
    names = ["torchvision.ops:generalized_box_iou", "torchvision.ops:sigmoid_focal_loss"]
    before = {name: own for name, own in fingerprints.known().items() if name not in names}
    monkeypatch.setattr(fingerprints, "FILE", tmp_path / "fingerprints.json")
    monkeypatch.setattr(fingerprints, "known", lambda known=dict(before): known)
    (real,) = (route for route in differential.routes_of("torchvision") if route.target == names[0])
    with differential.replaced(real, run=lambda boxes1, boxes2: boxes1):
        assert add_fingerprints.add("torchvision", 30) == [real.name]
    assert json.loads(fingerprints.FILE.read_text()).keys() - before.keys() == {names[1]}
