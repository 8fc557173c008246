"""A whole detector against its plain network, from uint8 images on the host to boxes on the host."""

import functools
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from baselines.detectors import Baseline, baseline_of
from baselines.graphs import Graphed
from fastdet.devices import preferred_layout
from fastdet.models import Candidates, Detector
from harness.case import COMPILED, LAYOUTS, Setting, Work
from harness.checks import Found, Tolerance, check_same_detections, unpad
from harness.results import OURS, Entry
from harness.timing import Call, interleave, wall_seconds

Batch = Sequence[Tensor]
GRAPHED = "CUDA graph"
PEERS = ("eager", GRAPHED, COMPILED)
SAME_INPUT = Tolerance(score=1e-4, iou=0.999, share=0.97)


class Race:
    """Each side is built when it is first called, so that one that fails costs only its own figures."""

    def __init__(self, model: Detector, batches: Sequence[Batch], setting: Setting) -> None:
        self.model, self.batches, self.setting = model, batches, setting
        self.on_gpu = setting.device.type == "cuda"
        self.work = Work(setting, f"batch {len(batches[0])}", self._check, images=len(batches[0]))
        self.work.notes |= {"batch": len(batches[0]), "images": len({id(x) for batch in batches for x in batch})}
        self.candidates: dict[Baseline, Candidates] = {}
        self.fast = functools.cache(lambda: model.optimize(setting.dtype))
        self._add(OURS, "", self._predict, self._set_up_ours, self._our_postprocessing)
        usual = preferred_layout(setting.device, setting.dtype)
        for name, layout in LAYOUTS.items():
            if self.on_gpu:
                self._add_peer(GRAPHED, name)
            if layout == usual:  # a graph beats eager in either layout, and Inductor picks the inner layouts itself
                self._add_peer("eager", name)
                self._add_peer(COMPILED, name)

    def _add(self, library: str, variant: str, predict: Callable[[Batch], Any], set_up: Call, post: Call) -> None:
        # The timed post-processing is kept, as destroying one CUDA graph may free the cuBLAS workspace of others.
        cycle, post = itertools.cycle(self.batches), functools.cache(post)

        def extra(entry: Entry) -> dict[str, float]:
            call = post()
            call()
            (timing,) = interleave([call], partial(wall_seconds, device=self.setting.device), self.setting.seconds / 50)
            return {
                "network_ms": entry.figures["median_ms"] - timing["median_ms"],
                "postprocess_ms": timing["median_ms"],
            }

        self.work.add(library, lambda: predict(next(cycle)), variant, set_up=set_up, extra=torch.no_grad()(extra))

    def _add_peer(self, library: str, layout: str) -> None:
        @functools.cache
        def peer() -> Baseline:
            graphs = self.on_gpu and library != "eager"
            return baseline_of(self.model).optimize(self.setting.dtype, LAYOUTS[layout], library == COMPILED, graphs)

        @torch.no_grad()
        def predict(batch: Batch) -> list[Found]:
            return peer().predict(batch)

        def set_up() -> tuple[list[Found], Baseline]:
            return [found for batch in self.batches for found in predict(batch)], peer()

        self._add(library, layout, predict, set_up, lambda: partial(peer().postprocess, self.candidates[peer()]))

    def _predict(self, batch: Batch) -> list[Found]:
        return self.fast().predict(batch, batch_size=len(batch))

    def _set_up_ours(self) -> list[Found]:
        found = [each for batch in self.batches for each in self._predict(batch)]
        self.work.notes |= {
            "detections": round(sum(len(each["scores"]) for each in found) / len(found)),
            "form": str(self.fast().form),
            "trials": list(map(str, self.fast().trials)),
        }
        return found

    def _our_postprocessing(self) -> Call:
        """On a GPU it is timed as it runs in the whole: inside a CUDA graph."""
        candidates = next(iter(self.candidates.values()), None) or baseline_of(self.model).network(self.batches[0])
        postprocess = partial(self.fast().postprocess, candidates)
        return Graphed(postprocess) if self.on_gpu else postprocess

    @torch.no_grad()
    def _check(self, ours: list[Found], theirs: tuple[list[Found], Baseline]) -> None:
        """Both must agree from the images on, better from the same resized pixels, and best from the same logits.

        Two resizes round a few pixels differently, which moves the detections about as much as half precision does.
        """
        (found, peer), notes, device, dtype = theirs, self.work.notes, self.setting.device, self.setting.dtype
        agreement = check_same_detections(
            ours, found, Tolerance.of(device, torch.half if dtype.itemsize > 2 else dtype)
        )
        resized = [resize(image, self.model.input_size(*image.shape[1:])) for image in self.batches[0]]
        candidates = self.candidates[peer] = peer.network(resized)
        expected = peer.postprocess(candidates)
        check_same_detections(self._predict(resized), expected, Tolerance.of(device, dtype))
        check_same_detections(unpad(*self.fast().postprocess(candidates)), expected, SAME_INPUT)
        passing = candidates.logits.float().softmax(2)[..., 1:] > self.model.config.score_threshold
        notes["candidates"] = round(int(passing.sum()) / len(passing))
        notes["agreement"] = round(min(agreement, notes.get("agreement", 1)), 3)
