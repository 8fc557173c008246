"""`fastdet.patch` itself, on torchvision and on a made-up host."""

import importlib
import inspect
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
import torchvision
from torchvision.ops import nms

import fastdet
from fastdet.errors import FastdetError
from fastdet.patching.changes import Route, Swap
from fastdet.patching.hosts import HOSTS
from tests.patching.watching import OpNames

BOXES, SCORES = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]]), torch.tensor([0.9, 0.8, 0.7])


def whose(function=nms):
    with OpNames() as seen:
        assert function(BOXES, scores=SCORES, iou_threshold=0.5).tolist() == [0, 2]
    (name,) = seen.names
    return name.split("::")[0]


def test_names_imported_earlier_follow_the_patch_and_its_undoing():
    signature = inspect.signature(nms)
    patch = fastdet.patch("torchvision")
    assert whose() == "fastdet" and inspect.signature(nms) == signature
    assert "torchvision.ops.nms" in patch.replaced and "torchvision.ops.nms" in repr(patch)
    patch.undo()
    assert whose() == "torchvision" and patch.replaced == [] and not hasattr(nms, "__wrapped__")


def test_a_second_call_adds_nothing_and_undoes_nothing():
    first = fastdet.patch("torchvision")
    with fastdet.patch("torchvision", "torchvision") as second:
        assert second.replaced == first.replaced
    assert whose() == "fastdet"
    fastdet.unpatch("ultralytics")
    assert whose() == "fastdet"
    fastdet.unpatch("torchvision")
    assert whose() == "torchvision"


def test_a_pickle_does_not_depend_on_the_patch():
    plain = pickle.dumps(nms)
    with fastdet.patch("torchvision"):
        assert pickle.dumps(nms) == plain and whose(pickle.loads(plain)) == "fastdet"


def test_a_wrong_call_gets_the_hosts_own_error():
    fastdet.patch("torchvision")
    with pytest.raises(TypeError, match=r"nms.*missing 1 required positional argument: 'iou_threshold'"):
        nms(BOXES, SCORES)
    with pytest.raises(TypeError, match="multiple values for argument 'boxes'"):
        nms(BOXES, SCORES, 0.5, boxes=BOXES)


@pytest.mark.parametrize("call", [fastdet.patch, fastdet.unpatch])
@pytest.mark.parametrize("name", ["detectron2", ["torchvision"], torchvision])
def test_an_unknown_host_is_an_error(call, name):
    with pytest.raises(FastdetError, match="the hosts are mmdet, torchvision"):
        call(name)


def test_a_named_host_must_be_installed(monkeypatch):
    monkeypatch.setitem(HOSTS, "absent", "no_such_package")
    with pytest.raises(FastdetError, match="no_such_package is not installed"):
        fastdet.patch("torchvision", "absent")
    assert whose() == "torchvision"


def test_a_version_that_does_not_fit_is_reported(monkeypatch):
    monkeypatch.setattr(torchvision, "__version__", "0.12.0+cpu")
    with pytest.warns(UserWarning, match=r"leaves torchvision unpatched.*0\.12\.0"):
        patch = fastdet.patch("torchvision")
    assert list(patch.refused) == ["torchvision"] and patch.replaced == [] and whose() == "torchvision"


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A host with two parts, which nothing has imported yet. Returns the file of its second part."""
    (folder := tmp_path / "toyhost").mkdir()
    (folder / "__init__.py").write_text("def first(x, by=2): return 'host', x * by")
    (folder / "later.py").write_text("def second(x): return 'host'")
    parts = {
        "toyhost": lambda module: [
            Route(module, "first", lambda x, by: NotImplemented if x < 0 else ("fast", x * by)),
            Swap(module, "added", 1),
        ],
        "toyhost.later": lambda module: [Route(module, "second", lambda x: "fast")],
    }
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fastdet.patching, "HOSTS", {"toy": "toyhost"})
    monkeypatch.setitem(HOSTS, "toy", "toyhost")
    monkeypatch.setitem(sys.modules, "fastdet.patching.toy", SimpleNamespace(PARTS=parts, __spec__=None))
    yield folder / "later.py"
    for name in parts:
        sys.modules.pop(name, None)


def test_a_host_is_patched_as_it_is_imported(toy):
    patch = fastdet.patch()
    assert "toyhost" not in sys.modules and repr(patch) == "toy: waits for its import"
    host = importlib.import_module("toyhost")
    assert (host.first(3), host.first(-3, by=1)) == (("fast", 6), ("host", -3))
    assert importlib.import_module("toyhost.later").second(0) == "fast"
    assert patch.replaced == ["toyhost.first", "toyhost.added", "toyhost.later.second"]


def test_a_patch_undone_before_the_import_never_acts(toy):
    fastdet.patch().undo()
    assert importlib.import_module("toyhost").first(3) == ("host", 6)


@pytest.mark.parametrize("source", ["", "def second(x, new=0): return 'host'", "def second(y): return 'host'"])
def test_a_part_that_does_not_fit_takes_the_others_back(toy, source):
    toy.write_text(source)
    with pytest.warns(UserWarning, match=r"toyhost\.later\.second"):
        patch = fastdet.patch("toy")
    host = sys.modules["toyhost"]
    assert host.first(3) == ("host", 6) and not hasattr(host, "added")
    assert patch.replaced == [] and "toyhost.later.second" in patch.refused["toy"]
