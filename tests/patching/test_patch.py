"""`fastdet.patch` itself, on torchvision and on a made-up library."""

import functools
import importlib
import inspect
import pickle
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
import torchvision
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.ops import batched_nms, box_iou, nms, roi_align, sigmoid_focal_loss

import fastdet
from fastdet.errors import FastdetError
from fastdet.patching import fingerprints
from fastdet.patching.coverage import require
from fastdet.patching.libraries import LIBRARIES
from fastdet.patching.routes import Route
from tests.patching.watching import OpNames, calls

pytestmark = pytest.mark.usefixtures("known_torchvision")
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


def test_a_wrong_call_gets_the_librarys_own_error():
    fastdet.patch("torchvision")
    with pytest.raises(TypeError, match=r"nms.*missing 1 required positional argument: 'iou_threshold'"):
        nms(BOXES, SCORES)
    with pytest.raises(TypeError, match="multiple values for argument 'boxes'"):
        nms(BOXES, SCORES, 0.5, boxes=BOXES)


@pytest.mark.parametrize("call", [fastdet.patch, fastdet.unpatch])
@pytest.mark.parametrize("name", ["detectron2", ["torchvision"], torchvision])
def test_an_unknown_library_is_an_error(call, name):
    with pytest.raises(FastdetError, match="the libraries are mmdet, torchvision"):
        call(name)


def test_a_named_library_must_be_installed(monkeypatch):
    monkeypatch.setitem(LIBRARIES, "absent", "no_such_package")
    with pytest.raises(FastdetError, match="no_such_package is not installed"):
        fastdet.patch("torchvision", "absent")
    assert whose() == "torchvision"


def test_a_routed_function_shows_its_own_parameters_defaults_and_source():
    def view(function):
        code = function.__code__
        names = code.co_varnames[: code.co_argcount]
        return (
            names,
            code.co_name,
            function.__defaults__,
            function.__kwdefaults__,
            inspect.getsource(function),
            vars(function),
        )

    expected, names = view(roi_align), set(roi_align.__globals__)
    with fastdet.patch("torchvision"):
        assert view(roi_align) == expected
    assert set(roi_align.__globals__) == names


def compiled(function, graphs):
    return torch.compile(function, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)


def test_nine_variants_of_routed_functions_compile():
    torch.compiler.reset()
    graphs, functions = [], [getattr(torchvision.ops, f"{kind}box_iou") for kind in ("", "distance_", "complete_")]
    cases = [(f, boxes) for f in functions for boxes in (BOXES, BOXES.double(), BOXES[None])]
    expected = [function(boxes, boxes) for function, boxes in cases]
    with fastdet.patch("torchvision") as patch:
        assert_close([compiled(function, graphs)(boxes, boxes) for function, boxes in cases], expected)
    assert ["fastdet.box_iou" in graph for graph in graphs] == [True] * 9
    assert "torch.compile traced 3 calls to fastdet's ops" in patch.report()


@pytest.mark.parametrize("function", [box_iou, lambda first, second: box_iou(first, second) + 1])
def test_what_was_compiled_works_before_under_and_after_the_patch(function):
    torch.compiler.reset()
    graphs, expected = [], function(BOXES, BOXES)
    overlaps = compiled(function, graphs)
    for _ in range(10):
        assert_close(overlaps(BOXES, BOXES), expected)
        with fastdet.patch("torchvision"):
            assert_close(overlaps(BOXES, BOXES), expected)
    assert len(graphs) <= 2


def test_a_compiled_call_that_is_not_covered_gets_the_original():
    torch.compiler.reset()
    graphs, logits, gamma = [], torch.randn(3, 2), torch.tensor([1.0, 2.0])
    expected = sigmoid_focal_loss(logits, logits.sigmoid(), gamma=gamma)
    with fastdet.patch("torchvision") as patch:
        assert_close(compiled(sigmoid_focal_loss, graphs)(logits, logits.sigmoid(), gamma=gamma), expected)
    assert "fastdet" not in graphs[0] and "to the original: gamma is not a Python number" in patch.report()


def test_sizes_that_depend_on_data_compile():
    def work(boxes, scores):
        kept = boxes[nms(boxes, scores, 0.5)]
        return box_iou(kept, boxes), roi_align(torch.ones(1, 1, 30, 30), [kept], 2), sigmoid_focal_loss(kept, kept * 0)

    torch.compiler.reset()
    graphs, expected = [], work(BOXES, SCORES)
    with fastdet.patch("torchvision"):
        assert_close(compiled(work, graphs)(BOXES, SCORES), expected)
    assert all(f"fastdet.{name}" in graphs[0] for name in ("nms", "box_iou", "roi_align"))


def test_torch_func_gets_the_original():
    def work():
        overlaps = functools.partial(box_iou, BOXES + 0.5)
        return torch.vmap(overlaps)(BOXES[:, None]), torch.func.jvp(overlaps, (BOXES,), (BOXES,))

    expected = work()
    with fastdet.patch("torchvision") as patch:
        assert_close(work(), expected)
    assert calls(patch, "box_iou", "original") == 2


def test_a_default_device_does_not_turn_the_patch_off():
    with fastdet.patch("torchvision"), torch.device("cpu"):
        assert whose() == "fastdet"


def test_a_helper_that_the_program_replaces_is_followed_call_by_call(monkeypatch):
    area = torchvision.ops.boxes.box_area

    @functools.wraps(area)
    def doubled(*args, **kwargs):
        return 2 * area(*args, **kwargs)

    patch = fastdet.patch("torchvision")
    with monkeypatch.context() as edits, pytest.warns(UserWarning, match=r"box_iou .* helper .*box_area") as said:
        edits.setattr(torchvision.ops.boxes, "box_area", doubled)
        assert_close([box_iou(BOXES, BOXES)[0, 0].item() for _ in range(2)], [1 / 3] * 2)
        assert whose() == "fastdet"
    assert len(said) == 1 and box_iou(BOXES, BOXES)[0, 0] == 1
    assert (calls(patch, "box_iou", "original"), calls(patch, "box_iou")) == (2, 1)


def test_a_subclasss_own_method_runs_and_one_line_says_so():
    class Finest(torchvision.ops.poolers.LevelMapper):
        def __call__(self, boxes):
            return torch.zeros(len(boxes[0]), dtype=torch.int64)

    maps = [torch.rand(1, 1, 32 >> level, 32 >> level) for level in range(2)]
    arguments = maps, [BOXES], (2, 2), 2, [1.0, 0.5], Finest(0, 1, 1, 0)
    expected = torchvision.ops.poolers._multiscale_roi_align(*arguments)
    with fastdet.patch("torchvision"), pytest.warns(UserWarning, match=r"Finest\.__call__ has code of its own"):
        assert_close(torchvision.ops.poolers._multiscale_roi_align(*arguments), expected)


def test_the_report_names_a_subclass_that_overrides_a_routed_method():
    patch = fastdet.patch("torchvision")

    class Mine(torchvision.models.detection.ssd.SSD):
        def postprocess_detections(self):
            pass

    assert "Mine overrides it, and runs as its owner wrote it" in patch.report()


def test_verification_returns_the_originals_result_and_reports_the_difference():
    scores, logits = torch.tensor([torch.nan, 0.8, 0.7]), torch.randn(50, 4, requires_grad=True)

    def work():
        loss = checkpoint(sigmoid_focal_loss, logits, torch.ones(50, 4), use_reentrant=False)
        kept = batched_nms(BOXES, scores, torch.zeros(3, dtype=torch.int64), 0.5)
        return kept, loss, torch.autograd.grad(loss.sum(), logits), torch.rand(1)

    torch.manual_seed(1)
    expected = work()
    torch.manual_seed(1)
    with fastdet.patch("torchvision", verify=True) as patch:
        assert_close(work(), expected, rtol=0, atol=0)
    rows = {(row.name.rpartition(".")[2], row.kind): row for row in patch.usage if row.kind != "routed"}
    assert set(rows) == {("batched_nms", "compared"), ("batched_nms", "differed"), ("sigmoid_focal_loss", "compared")}
    loss = rows["sigmoid_focal_loss", "compared"]
    assert 0 < loss.difference < 1e-5 and loss.fastdet_seconds > 0 and loss.original_seconds > 0
    assert "1 call DIFFERED: the results have other indices" in patch.report()


def test_verification_cannot_be_added_to_a_patch():
    fastdet.patch("torchvision")
    with pytest.raises(FastdetError, match="already patched without verify"):
        fastdet.patch("torchvision", verify=True)


FIRST = "def first(x, /, by=2, *, plus=0):\n    return 'library', x * by + plus\n"
SECOND = "def helper():\n    return 'library'\n\n\ndef second(x):\n    return helper()\n"


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A library with two modules, which nothing has imported yet. Returns the file of the second."""
    (folder := tmp_path / "toylibrary").mkdir()
    (folder / "__init__.py").write_text(FIRST)
    (folder / "later.py").write_text(SECOND)
    known = {}
    for module, file in (("toylibrary", folder / "__init__.py"), ("toylibrary.later", folder / "later.py")):
        functions = {name: each for name, each in runpy.run_path(str(file)).items() if inspect.isfunction(each)}
        known |= {f"{module}:{name}": {fingerprints.of_code(each.__code__): ""} for name, each in functions.items()}

    def first(x, by, plus):
        return "fast", x * by + plus if x else 1 / x

    changes = [
        Route("toylibrary:first", lambda x, **rest: require(x >= 0, "x is negative"), first),
        Route("toylibrary.later:second", lambda x: None, lambda x: "fast", [":helper"]),
    ]
    monkeypatch.setattr(fingerprints, "known", lambda: known)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fastdet.patching, "LIBRARIES", {"toy": "toylibrary"})
    monkeypatch.setitem(LIBRARIES, "toy", "toylibrary")
    monkeypatch.setitem(sys.modules, "fastdet.patching.toy", SimpleNamespace(CHANGES=changes, __spec__=None))
    yield folder / "later.py"
    for name in ("toylibrary", "toylibrary.later"):
        sys.modules.pop(name, None)


def test_a_library_is_patched_as_it_is_imported(toy):
    patch = fastdet.patch()
    assert "toylibrary" not in sys.modules and repr(patch) == "toy: waits for its import"
    library = importlib.import_module("toylibrary")
    assert (library.first(3, plus=1), library.first(-3, by=1)) == (("fast", 7), ("library", -3))
    importlib.import_module("toylibrary.later")
    assert patch.replaced == ["toylibrary.first", "toylibrary.later.second"]
    assert patch.report().splitlines() == [
        "toylibrary.first: 1 call on fastdet, 1 on the original",
        "  1 call went to the original: x is negative",
        "Routed, but never called:",
        "  toylibrary.later.second",
    ]


def test_an_error_of_fastdets_is_raised_unless_it_is_being_verified(toy):
    with fastdet.patch("toy"), pytest.raises(ZeroDivisionError):
        sys.modules["toylibrary"].first(0)
    with fastdet.patch("toy", verify=True) as patch:
        assert sys.modules["toylibrary"].first(0) == ("library", 0)
    assert "DIFFERED: fastdet raised ZeroDivisionError" in patch.report()


def test_a_patch_undone_before_the_import_never_acts(toy):
    fastdet.patch().undo()
    assert importlib.import_module("toylibrary").first(3) == ("library", 6)


def test_a_fork_with_the_same_code_is_served(toy):
    toy.write_text("# A fork.\n" + SECOND.replace("(x):", '(x: int):\n    """Documented."""'))
    assert fastdet.patch("toy").refused == {} and sys.modules["toylibrary.later"].second(0) == "fast"


@pytest.mark.parametrize(
    "source",
    [
        "",
        "second = print",
        SECOND.replace("(x)", "(x, new=0)"),
        SECOND.replace("return helper()", "return helper() + 's'"),
        SECOND.replace("'library'", "'edited'"),
    ],
    ids=["gone", "builtin", "parameters", "body", "helper"],
)
def test_one_unknown_function_leaves_the_others_routed(toy, source):
    toy.write_text(source)
    with pytest.warns(UserWarning, match=r"^toylibrary\.later\.second runs as its owner wrote it") as said:
        patch = fastdet.patch("toy")
    assert len(said) == 1 and sys.modules["toylibrary"].first(3) == ("fast", 6)
    assert patch.replaced == ["toylibrary.first"] and "toylibrary.later.second" in patch.refused["toy"]
    assert "def second" not in source or sys.modules["toylibrary.later"].second(0) != "fast"
