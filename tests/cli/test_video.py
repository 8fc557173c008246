"""`fastdet detect` on clips."""

import gc
import json
import resource
import signal
import threading
import weakref

import pytest
import torch
from PIL import Image

import fastdet
from fastdet.cli import detect_files
from fastdet.cli.overlap import ahead, behind
from fastdet.data import read_frames
from fastdet.dehaze import load_dehazer
from fastdet.drawing import draw_detections
from fastdet.inference.optimized import OptimizedDetector
from tests.data.clips import animation, cut, number_of, video


def rows_in(folder):
    return json.loads((folder / "detections.json").read_text())


def frames_in(rows):
    return list(dict.fromkeys(row["frame"] for row in rows))


@pytest.mark.parametrize("dehaze", [[], ["--dehaze", "dcp"]])
def test_each_frame_gets_the_models_rows_and_drawing(cli, untrained, tmp_path, dehaze):
    clip, model = video(tmp_path / "clip.MOV", 11, size=(192, 256)), fastdet.load(untrained)
    result = cli(
        "detect", untrained, clip, "--out", tmp_path / "out", "--threshold", 0, "--set", "max_detections=2", *dehaze
    )
    assert result.code == 0 and "11 frames at" in result.out and "FPS" in result.out
    rows, written = rows_in(tmp_path / "out"), list(read_frames(tmp_path / "out/clip.mp4"))
    assert [(row["image_id"], row["frame"], row["time"]) for row in rows[::2]] == [
        (f"clip#{n}", n, n / 25) for n in range(11)
    ]
    for number, (frame, drawn) in enumerate(zip(read_frames(clip), written, strict=True)):
        image = load_dehazer()([frame.image])[0] if dehaze else frame.image
        found = {name: column[:2] for name, column in model.predict([image])[0].items()}
        assert [row["score"] for row in rows[2 * number :][:2]] == pytest.approx(found["scores"].tolist(), abs=1e-4)
        assert rows[2 * number]["bbox"][:2] == pytest.approx(found["boxes"][0, :2].tolist(), abs=0.01)
        expected = draw_detections(image, found, model.class_names, 0)
        assert (drawn.image.float() - expected).abs().mean() < (drawn.image.float() - image).abs().mean() / 1.5


def test_a_folder_may_mix_photos_and_clips_and_nothing_is_overwritten(cli, untrained, tmp_path):
    video(tmp_path / "a.mp4", 3)
    video(tmp_path / "a.mkv", 2)
    animation(tmp_path / "b.gif", 4)
    animation(tmp_path / "c.tif", 2)
    animation(tmp_path / "a.jpg", format="MPO")
    for _ in range(2):
        before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
        result = cli("detect", untrained, tmp_path, "--out", tmp_path)
        assert result.code == 0 and "in 1 images and 11 frames" in result.out and "a.mp4 as a-" in result.out
        assert all(path.read_bytes() == content for path, content in before.items())
    assert {"a-2.jpg", "a-2.mp4", "a-3.mp4", "b.mp4", "c-0000.png", "c-0001.png"} <= {path.name for path in before}
    assert [number_of(frame.image) for frame in read_frames(tmp_path / "b.mp4")] == [0, 1, 2, 3]
    last = {row["file_name"][-5:]: (row.get("frame"), row.get("time")) for row in rows_in(tmp_path)}
    assert last == {
        "a.jpg": (None, None),
        "a.mp4": (2, 0.08),
        "a.mkv": (1, 0.04),
        "b.gif": (3, 0.3),
        "c.tif": (1, None),
    }


def test_damaged_files_are_named_and_leave_what_was_read(cli, untrained, tmp_path):
    cut(video(tmp_path / "in/cut.mkv", 40, codec="mjpeg", pix_fmt="yuvj420p"))
    (tmp_path / "in/bad.mp4").write_text("no video")
    result = cli("detect", untrained, tmp_path / "in", "--out", tmp_path / "out")
    assert result.code == 1 and "cut.mkv: the video is damaged" in result.err and "bad.mp4: not a video" in result.err
    done = frames_in(rows_in(tmp_path / "out"))
    assert 20 < len(done) < 40 and [number_of(frame.image) for frame in read_frames(tmp_path / "out/cut.mp4")] == done
    assert not (tmp_path / "out/bad.mp4").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_a_video_and_rows_of_the_same_frames(cli, untrained, tmp_path, monkeypatch, number):
    def predict(model, images):
        calls.append(len(images))
        if len(calls) == 3:
            try:
                signal.raise_signal(number)
            finally:
                signal.raise_signal(number)
        return original(model, images)

    calls, original, threads = [], OptimizedDetector.predict, threading.active_count()
    monkeypatch.setattr(OptimizedDetector, "predict", predict)
    result = cli("detect", untrained, video(tmp_path / "a.mp4", 40, sound=("aac", 48000, 0)), "--out", tmp_path / "out")
    assert result.code == 130 and "in 16 frames" in result.out and threading.active_count() == threads
    written = [number_of(frame.image) for frame in read_frames(tmp_path / "out/a.mp4")]
    assert written == frames_in(rows_in(tmp_path / "out")) == list(range(16))


def test_a_video_that_cannot_be_written_does_not_cost_the_rows(cli, untrained, tmp_path):
    noise = torch.randint(256, (30, 128, 128, 3), dtype=torch.uint8).numpy()
    first, *rest = map(Image.fromarray, noise)
    first.save(tmp_path / "a.png", save_all=True, append_images=rest, duration=200)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    arguments = "detect", untrained, tmp_path / "a.png", "--out", tmp_path / "out", "--set", "max_detections=1"
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        result = cli(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.code == 1 and result.err.count("cannot write") == 1 and len(rows_in(tmp_path / "out")) == 30
    frames = read_frames(tmp_path / "out/a.mp4")
    assert [next(frames).time for _ in range(5)] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])


def test_no_draw_writes_only_rows(cli, untrained, tmp_path):
    assert cli("detect", untrained, video(tmp_path / "a.mp4"), "--out", tmp_path / "out", "--no-draw").code == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["detections.json"]
    assert frames_in(rows_in(tmp_path / "out")) == list(range(12))


def test_only_a_few_frames_are_held_however_long_the_video(cli, untrained, tmp_path, monkeypatch):
    def counted(*arguments):
        for frame in read_frames(*arguments):
            seen.append(weakref.ref(frame.image))
            held.append(sum(image() is not None for image in seen))
            yield frame

    seen, held = [], []
    monkeypatch.setattr(detect_files, "read_frames", counted)
    gc.disable()
    try:
        assert cli("detect", untrained, video(tmp_path / "a.mp4", 150), "--out", tmp_path / "out").code == 0
    finally:
        gc.enable()
    assert len(held) == 150 and max(held) < 40


def test_reading_and_writing_go_on_while_the_caller_works():
    def items():
        yield 1
        together.wait()
        yield 2

    together = threading.Barrier(3, timeout=20)
    with ahead(items(), 2) as ready, behind(together.wait, 2) as write:
        assert next(ready) == 1
        write()
        together.wait()
        assert list(ready) == [2]


def test_a_sets_image_is_scored_by_its_first_page_alone(cli, untrained, tmp_path):
    images = [{"id": 1, "file_name": "a.tif", "height": 48, "width": 64}]
    boxes = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 32, 24]}]
    truth = tmp_path / "truth.json"
    truth.write_text(json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "circle"}]}))
    assert cli("detect", untrained, animation(tmp_path / "a.tif"), "--out", tmp_path / "out").code == 0
    scored = (
        json.loads(cli("eval", *source, "--data", truth, "--json").out)["classes"][0]["detections"]
        for source in ([untrained], ["--detections", tmp_path / "out/detections.json"])
    )
    assert next(scored) == next(scored) > 0


def test_a_command_that_takes_no_clips_says_what_it_leaves_out(cli, tmp_path):
    video(tmp_path / "in/b.mp4")
    animation(tmp_path / "in/a.gif")
    result = cli("fog", tmp_path / "in", "--out", tmp_path / "out")
    assert result.code == 0 and "only the first frame of 1 files" in result.err and "b.mp4" in result.err
