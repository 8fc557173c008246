"""What `fastdet detect` does with photographs, and with a clip."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from fastdet.cli.json_list import JsonList
from fastdet.cli.model import Finder
from fastdet.cli.overlap import ahead, behind, one_interrupt
from fastdet.cli.progress import ProgressBar
from fastdet.cli.reading import ReadableImages
from fastdet.cli.text import echo
from fastdet.cli.writing import ClipPictures, Pictures
from fastdet.data.video import Frame, is_video, read_frames, require_pyav
from fastdet.drawing import draw_detections
from fastdet.errors import FastdetError
from fastdet.evaluation.results import ResultRows
from fastdet.inference.inputs import as_tensor

Found = dict[str, Tensor]

_BATCH, _BATCH_PIXELS = 8, 8 * 1920 * 1088  # the most that the model takes at once


@dataclass
class Detection:
    """One command's work and its counts. A file that cannot be read or written joins `problems`."""

    finder: Finder
    results: JsonList
    pictures: Pictures
    problems: list[str]
    threshold: float
    draw: bool
    confident: int = 0
    images: int = 0
    frames: int = 0

    def in_photos(self, paths: Sequence[Path], rows: ResultRows) -> None:
        reader = ReadableImages(paths, self.problems, self.finder.model)
        with ProgressBar() as bar:
            bar.start("Image", len(paths))
            for index, (image, found) in enumerate(self.finder.each(reader)):
                path = reader.paths[index]
                self.finder.advise(path, image)
                self._keep(rows.of(found, path))
                self.images += 1
                if self.draw:
                    self.pictures.write(self._drawn(image, found), path)
                bar.update(index + 1)

    def in_clip(self, path: Path, rows: ResultRows) -> None:
        """Four threads decode, detect, draw and encode. Whatever stops them, rows and pictures end on one frame."""

        def record(number: int, frame: Frame, found: Found) -> None:
            self._keep(rows.of_frame(found, path, number, frame.time))
            self.frames += 1
            if self.draw:
                encode(number, frame._replace(image=self._drawn(frame.image, found)))

        try:
            total = _expected_frames(path) if is_video(path) else None
        except FastdetError as error:
            self.problems.append(str(error))
            return
        before, started = self.frames, time.perf_counter()
        with (
            one_interrupt(),
            closing(ClipPictures(self.pictures, path)) as output,
            behind(output.write, 2) as encode,
            behind(record, _BATCH) as hand_over,
            ahead(self._readable_frames(path), _BATCH) as frames,
            ProgressBar() as bar,
        ):
            bar.start(path.name, total)
            for number, (frame, found) in enumerate(self._detected(frames, path, bar)):
                hand_over(number, frame, found)
        if done := self.frames - before:
            wrote = f". Wrote {output.video}" if output.video else ""
            echo(f"{path}: {done:,} frames at {done / (time.perf_counter() - started):.2f} FPS{wrote}")

    def _readable_frames(self, path: Path) -> Iterator[Frame]:
        try:
            for frame in read_frames(path):
                yield frame._replace(image=as_tensor(self.finder.model, frame.image))
        except FastdetError as error:
            self.problems.append(str(error))

    def _detected(self, frames: Iterator[Frame], path: Path, bar: ProgressBar) -> Iterator[tuple[Frame, Found]]:
        started, done = time.perf_counter(), 0
        for first in frames:
            self.finder.advise(path, first.image)
            more = min(_BATCH, _BATCH_PIXELS // first.image[0].numel()) - 1
            batch = [first, *islice(frames, max(0, more))]
            for frame, (image, found) in zip(batch, self.finder.together([each.image for each in batch]), strict=True):
                # Here, as another thread's copy from a GPU would break the capture of a CUDA graph.
                yield frame._replace(image=image.cpu()), {name: column.cpu() for name, column in found.items()}
            done += len(batch)
            bar.update(done, f"{done / (time.perf_counter() - started):.1f} FPS")

    def _keep(self, rows: list[dict[str, Any]]) -> None:
        self.results.extend(rows)
        self.confident += sum(row["score"] >= self.threshold for row in rows)

    def _drawn(self, image: Tensor, found: Found) -> Tensor:
        return draw_detections(image, found, self.finder.model.class_names, self.threshold)


def _expected_frames(video: Path) -> int | None:
    """The number of frames according to the header, for the progress bar."""
    require_pyav(video)
    from fastdet.data.video.reading import stated_frames

    return stated_frames(video)
