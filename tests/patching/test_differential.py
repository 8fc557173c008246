"""Every route against its original, on drawn arguments."""

import pytest

import fastdet
from tests.interop.peers import needs_mmdet
from tests.patching import differential
from tests.patching.watching import ALLOWS_NEW_RELEASES, require_library

DRAWS = 150
LOSS_DRAWS = 50  # for the routes of whole losses and assigners, whose calls take far longer
LOSS_MODULES = ("one_stage", "two_stage", "losses", "assigners")


def routes(library, *marks):
    return [pytest.param(library, route, id=route.name, marks=marks) for route in differential.routes_of(library)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("library", "route"),
    [*routes("torchvision"), *routes("ultralytics"), *routes("transformers"), *routes("mmdet", needs_mmdet)],
)
def test_a_route_has_the_originals_outcome(library, route):
    if library in ("ultralytics", "transformers"):
        require_library(library)
    differential.draws_of(library)
    with fastdet.patch(library) as patch:
        is_new = any(row.kind == "refused" and row.name == route.name for row in patch.usage)
    is_loss = getattr(route.covers, "func", route.covers).__module__.endswith(LOSS_MODULES)
    differential.compare(
        library, route, LOSS_DRAWS if is_loss else DRAWS, must_run=not (is_new and ALLOWS_NEW_RELEASES)
    )


@pytest.mark.usefixtures("known_torchvision")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda overlaps: overlaps * 1.01, "not close"),
        (lambda overlaps: overlaps.double(), "dtype"),
        (lambda overlaps: overlaps.mT.contiguous().mT, "strides"),
        (lambda overlaps: overlaps + (overlaps - overlaps.detach()), "not close"),
        (lambda overlaps: overlaps[0, 0] + overlaps, "Error|not close"),
    ],
    ids=["values", "dtype", "strides", "gradient", "error"],
)
def test_a_planted_fault_is_found(fault, message):
    (real,) = (route for route in differential.routes_of("torchvision") if route.name == "torchvision.ops.box_iou")
    faulty = differential.replaced(real, run=lambda **arguments: fault(real.run(**arguments)))
    with faulty as route, pytest.raises(AssertionError, match=message):
        differential.compare("torchvision", route, 30)


@pytest.mark.usefixtures("known_torchvision")
def test_a_helper_that_is_not_listed_is_found():
    (real,) = (route for route in differential.routes_of("torchvision") if route.name == "torchvision.ops.box_iou")
    faulty = differential.replaced(real, helpers=real.helpers[1:])
    with faulty as route, pytest.raises(AssertionError, match=r"takes over \['_box_inter_union'\]"):
        differential.compare("torchvision", route, 30)
