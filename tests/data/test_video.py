"""Reading clips as people have them, and writing videos."""

import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, TiffImagePlugin

from fastdet.cli.video_writer import VideoWriter
from fastdet.data import Frame, read_frames
from fastdet.data.video import is_clip
from fastdet.errors import FastdetError
from tests.data.clips import GREEN, RED, animation, cut, number_of, scene, video

NEEDS_18 = pytest.mark.skipif(int(av.__version__.split(".")[0]) < 18, reason="needs PyAV 18")


def numbers(frames):
    return [number_of(frame.image) for frame in frames]


def until_the_error(path):
    frames = []
    with pytest.raises(FastdetError, match=path.name) as error:
        for frame in read_frames(path):
            frames.append(frame)
    return frames, str(error.value)


def assert_colours(image, atol=4):
    torch.testing.assert_close(image[:, 8, [8, -8]].T.int(), torch.tensor([RED, GREEN]).int(), atol=atol, rtol=0)


def rewritten(source, path):
    frames = list(read_frames(source))
    writer = VideoWriter(path, frames[0], source)
    for frame in frames:
        writer.write(frame)
    writer.close()
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("12:30 é %d.MOV", {"codec": "prores", "pix_fmt": "yuv422p10le"}),
        ("a.mkv", {}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("b-frames.avi", {}),
        ("xvid.avi", {"codec": "mpeg4"}),
        ("webcam.avi", {"codec": "mjpeg", "pix_fmt": "yuvj422p"}),
        ("a.ts", {}),
        ("a.mpg", {"codec": "mpeg2video"}),
        ("a.wmv", {"codec": "wmv2"}),
        ("a.flv", {}),
        ("a.h264", {}),
        ("a.mjpeg", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
    ],
)
def test_every_frame_comes_in_order_with_its_time(tmp_path, monkeypatch, name, options):
    monkeypatch.chdir(video(tmp_path / name, **options).parent)
    frames = list(read_frames(name))
    assert numbers(frames) == list(range(12))
    assert [frame.time for frame in frames] == pytest.approx([number / 25 for number in range(12)])
    assert_colours(frames[0].image, atol=6)


@pytest.mark.parametrize(("degrees", "mirrored"), [(d, m) for d in (0, 90, 180, -90) for m in (False, True)])
def test_a_phones_rotation_is_applied(tmp_path, degrees, mirrored):
    path = video(tmp_path / "a.mov", 2, set_up=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    expected = np.rot90(scene(1), degrees // 90)[:, :: -1 if mirrored else 1]
    for source in (path, rewritten(path, tmp_path / "out.mp4")):
        shown = list(read_frames(source))[1].image.permute(1, 2, 0).numpy()
        assert shown.shape == expected.shape and np.abs(shown - expected.astype(int)).mean() < 6


@pytest.mark.parametrize(
    ("aspect", "degrees", "size"), [("3/2", 0, (48, 96)), ("2/3", 0, (72, 64)), ("2", 90, (128, 48))]
)
def test_pixels_become_square(tmp_path, aspect, degrees, size):
    def set_up(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        stream.set_display_rotation(degrees)

    assert next(read_frames(video(tmp_path / "a.mp4", 1, set_up=set_up))).image.shape[1:] == size


@pytest.mark.parametrize(("matrix", "tag"), [("itu601", 6), ("itu709", 1), pytest.param("bt2020", 9, marks=NEEDS_18)])
@pytest.mark.parametrize("levels", [1, 2], ids=["limited", "full"])
def test_colours_survive_any_matrix_and_range(tmp_path, matrix, tag, levels):
    def set_up(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, levels

    path = video(tmp_path / "a.mp4", 1, set_up=set_up, convert={"dst_colorspace": matrix, "dst_color_range": levels})
    assert_colours(next(read_frames(path)).image)
    assert_colours(next(read_frames(rewritten(path, tmp_path / "out.mp4"))).image, atol=6)


@NEEDS_18
def test_hdrs_reference_white_is_white(tmp_path):
    def set_up(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 18, 9  # HLG, as a phone records

    *_, last = read_frames(video(tmp_path / "a.mov", 6, pix_fmt="yuv420p10le", set_up=set_up))
    assert scene(5)[-1, 0, 0] == 190 and last.image[:, -8:, :8].min() > 240


@pytest.mark.parametrize("sound", [None, ("pcm_s16le", 8000, 0)])
def test_a_variable_frame_rate_is_kept(tmp_path, sound):
    times = [0, *(np.random.default_rng(0).choice([7, 20, 33, 90, 700], 40).cumsum() / 1000).tolist()]
    path = video(tmp_path / "a.mkv", 100, times=times, sound=sound)
    for source in (path, rewritten(path, tmp_path / "out.mp4")):
        assert [frame.time for frame in read_frames(source)] == pytest.approx(times)


def test_joined_recordings_of_two_sizes_run_on(tmp_path):
    path = tmp_path / "a.h264"
    path.write_bytes(b"".join(video(path, size=size).read_bytes() for size in ((48, 64), (96, 128))))
    frames = list(read_frames(path))
    assert [frame.image.shape[1] for frame in frames] == [48] * 12 + [96] * 12
    assert numbers(read_frames(rewritten(path, tmp_path / "out.mp4"))) == [*range(12)] * 2


@pytest.mark.parametrize(("name", "codec"), [("a.mpg", "mpeg2video"), ("a.ts", "libx264")])
def test_time_goes_on_where_timestamps_begin_again(tmp_path, name, codec):
    path = video(tmp_path / name, codec=codec)
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.time for frame in read_frames(path)] == pytest.approx([n / 25 for n in range(24)])


@pytest.mark.parametrize("size", [(47, 63), (1, 1)])
def test_an_odd_side_gains_one_pixel(tmp_path, size):
    frame = Frame(torch.from_numpy(scene(3, size)).permute(2, 0, 1), 0.0, 0.04)
    writer = VideoWriter(tmp_path / "a.mp4", frame)
    writer.write(frame)
    writer.close()
    ((image, *_),) = read_frames(tmp_path / "a.mp4")
    assert image.shape[1:] == (size[0] + 1, size[1] + 1)
    assert (image[:, :-1, :-1].int() - frame.image).abs().float().mean() < 8
    with pytest.raises(FastdetError, match="File exists"):
        VideoWriter(tmp_path / "a.mp4", frame)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [("a.mp4", "aac", 44100), ("a.mov", "pcm_s16le", 11025), ("a.mkv", "libopus", 48000), ("a.ts", "mp2", 32000)],
)
def test_sound_is_kept_in_step(tmp_path, name, codec, rate):
    path = rewritten(video(tmp_path / name, 40, sound=(codec, rate, 0.8)), tmp_path / "out.mp4")
    with av.open(path) as file:
        pieces = list(file.decode(audio=0))
    samples = np.hstack([piece.to_ndarray()[0] for piece in pieces])
    assert pieces[0].time + np.argmax(samples > 0.1) / 48000 == pytest.approx(0.8, abs=0.04)
    assert len(samples) / 48000 == pytest.approx(1.6, abs=0.08)
    with av.open(path) as file:
        assert [frame.time for frame in file.decode(video=0)] == pytest.approx([n / 25 for n in range(40)])


def test_a_video_plays_even_if_it_is_never_closed(tmp_path):
    source = video(tmp_path / "a.mp4", 100, sound=("aac", 48000, 0))
    frames = list(read_frames(source))
    writer = VideoWriter(tmp_path / "open.mp4", frames[0], source)
    for frame in frames:
        writer.write(frame)
    kept = numbers(read_frames(shutil.copy(writer.path, tmp_path / "copy.mp4")))
    writer.close()
    assert len(kept) >= 25 and kept == numbers(frames)[: len(kept)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_file_cut_short_gives_its_frames_and_then_says_so(tmp_path, name):
    options = {"movflags": "faststart"} if name == "a.mp4" else {}
    frames, message = until_the_error(cut(video(tmp_path / name, 44, codec="mjpeg", pix_fmt="yuvj420p", **options)))
    assert 15 < len(frames) < 35 and numbers(frames)[:-1] == list(range(len(frames) - 1))
    assert f"{len(frames)} frames could be read" in message


WITH_A_LENGTH = [("a.flv", "flv"), ("a.mxf", "mpeg2video"), ("a.wmv", "wmv2"), ("a.avi", "mpeg4"), ("a.mkv", "mpeg4")]


@pytest.mark.parametrize(("name", "codec"), WITH_A_LENGTH)
def test_a_cut_between_two_frames_is_noticed_wherever_the_header_states_the_length(tmp_path, name, codec):
    path = video(tmp_path / name, 100, codec=codec)
    assert len(list(read_frames(path))) == 100
    with av.open(path) as file:
        start = [packet.pos for packet in file.demux()][80] - 8 * (name == "a.avi")
    path.write_bytes(path.read_bytes()[:start])
    frames, message = until_the_error(path)
    assert 60 < len(frames) <= 80 and "cut short" in message


@pytest.mark.parametrize(("name", "codec"), WITH_A_LENGTH)
@pytest.mark.parametrize("sound", [False, True])
def test_a_video_that_was_written_to_a_pipe_is_whole(tmp_path, name, codec, sound):
    track = ("pcm_s16le", 44100 if name == "a.flv" else 48000, 0) if sound else None
    assert numbers(read_frames(video(tmp_path / name, 40, codec=codec, sound=track, piped=True))) == list(range(40))


@pytest.mark.parametrize("hours", [6, 80])
def test_a_long_gap_between_two_frames_is_kept(tmp_path, hours):
    times = [0, 0.04, *(hours * 3600 + n / 25 for n in range(4))]
    path = rewritten(video(tmp_path / "a.mkv", times=times), tmp_path / "out.mp4")
    assert [frame.time for frame in read_frames(path)] == pytest.approx(times, abs=1e-6)


def test_a_long_gap_in_the_sound_is_kept_too(tmp_path):
    times = [0, 0.04, *(20 * 3600 + n / 25 for n in range(20))]
    with av.open(tmp_path / "a.mkv", "w") as file:
        stream, track = (
            file.add_stream("mpeg4", 25, width=64, height=48),
            file.add_stream("pcm_s16le", 8000, layout="mono"),
        )
        for time in times:
            frame, piece = (
                av.VideoFrame.from_ndarray(scene(0)),
                av.AudioFrame.from_ndarray(np.zeros((1, 320), "i2"), "s16", "mono"),
            )
            frame.pts, piece.pts, piece.sample_rate = round(time * 25), round(time * 8000), 8000
            file.mux(stream.encode(frame) + track.encode(piece))
    path = rewritten(tmp_path / "a.mkv", tmp_path / "out.mp4")
    assert [frame.time for frame in read_frames(path)] == pytest.approx(times, abs=1e-6)
    with av.open(path) as file:
        assert list(file.decode(audio=0))[-1].time == pytest.approx(times[-1], abs=0.1)


def test_a_missing_encoder_is_named_and_leaves_no_file(tmp_path, monkeypatch):
    source = video(tmp_path / "a.mkv")
    monkeypatch.setattr(av, "codecs_available", av.codecs_available - {"libx264"})
    with pytest.raises(FastdetError, match="no libx264"):
        rewritten(source, tmp_path / "out.mp4")
    assert list(tmp_path.iterdir()) == [source]


def test_an_mp4_that_lacks_only_its_last_frame_is_noticed_and_a_trimmed_one_is_whole(tmp_path):
    assert numbers(read_frames(video(tmp_path / "trimmed.mov", times=[n / 25 for n in range(-5, 4)]))) == [5, 6, 7, 8]
    path = video(tmp_path / "a.mp4", movflags="faststart")
    with av.open(path) as file:
        start = [packet.pos for packet in file.demux()][11]
    path.write_bytes(path.read_bytes()[:start])
    assert len(until_the_error(path)[0]) == 11


def test_reading_goes_on_after_damage_in_the_middle(tmp_path):
    path = video(tmp_path / "a.mov", 20, codec="mjpeg", pix_fmt="yuvj420p")
    with av.open(path) as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux()][7]
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(size) + content[start + size :])
    frames, message = until_the_error(path)
    assert [round(frame.time * 25) for frame in frames] == numbers(frames) == [*range(7), *range(8, 20)]
    assert "near frame 7" in message


def test_a_stretch_that_ffmpeg_steps_over_in_matroska_is_noticed(tmp_path):
    path = video(tmp_path / "a.mkv", 48, codec="mjpeg", pix_fmt="yuvj420p", cluster_time_limit="400")
    with av.open(path) as file:
        start = [packet.pos for packet in file.demux()][13] - 3
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(8) + content[start + 8 :])
    frames, message = until_the_error(path)
    assert numbers(frames) == [*range(13), *range(22, 48)] and "near frame 1" in message


def test_a_recording_that_begins_between_key_frames_is_not_damaged(tmp_path):
    path = video(tmp_path / "a.ts", 30, set_up=lambda stream: setattr(stream.codec_context, "gop_size", 10))
    with av.open(path) as file:
        start = [packet.pos for packet in file.demux()][4]
    path.write_bytes(path.read_bytes()[start:])
    kept = numbers(read_frames(path))
    assert len(kept) >= 20 and kept == list(range(30 - len(kept), 30))


def test_what_is_no_video_is_named_and_a_playlist_is_not_followed(tmp_path):
    cut(video(tmp_path / "no-index.mp4"), 0.3)
    video(tmp_path / "other.mkv")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mkv\n")
    (tmp_path / "empty.mov").touch()
    for name in ("no-index.mp4", "list.mp4", "empty.mov"):
        assert until_the_error(tmp_path / name) == (
            [],
            f"{tmp_path / name}: not a video, or one that was cut off before its index",
        )
    assert "missing" in until_the_error(tmp_path / "gone.mp4")[1]
    assert "holds no video" in until_the_error(song(tmp_path))[1]


def song(folder):
    with av.open(folder / "song.mp4", "w") as file:
        track, silence = (
            file.add_stream("aac", 8000),
            av.AudioFrame.from_ndarray(np.zeros((1, 8000), "f"), "flt", "mono"),
        )
        silence.sample_rate = 8000
        file.mux(track.encode(silence) + track.encode())
    return folder / "song.mp4"


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_an_animation_gives_every_frame_at_a_browsers_times(tmp_path, suffix):
    path = animation(tmp_path / f"a{suffix}", duration=[50, 200, 0, 30], lossless=True)
    frames = list(read_frames(path))
    assert is_clip(path) and numbers(frames) == [0, 1, 2, 3]
    assert [frame.time for frame in frames] == [0, 0.05, 0.25, 0.35]


def test_a_tiff_gives_its_pages_but_no_overview_or_mask(tmp_path):
    pages = [(Image.fromarray(scene(0)), {}), (Image.new("1", (64, 48)), {254: 4, 262: 4})]
    pages += [(Image.fromarray(scene(9, (24, 32))), {254: 1}), (Image.fromarray(scene(1, (60, 40))), {254: 2})]
    for name, count in (("aerial.tif", 3), ("pages.tif", 4)):
        with TiffImagePlugin.AppendingTiffWriter(tmp_path / name, True) as file:
            for page, tags in pages[:count]:
                page.save(file, "TIFF", tiffinfo=tags)
                file.newFrame()
    frames = list(read_frames(tmp_path / "pages.tif"))
    assert numbers(frames) == [0, 1] and [frame.time for frame in frames] == [None, None]
    assert is_clip(tmp_path / "pages.tif") and not is_clip(tmp_path / "aerial.tif")


@pytest.mark.parametrize("name", ["a.gif", "a.tif"])
def test_an_image_file_cut_short_gives_its_frames_and_then_says_so(tmp_path, name, recwarn):
    frames, _ = until_the_error(cut(animation(tmp_path / name, 8), 0.6))
    assert 0 < len(frames) < 8 and numbers(frames) == list(range(len(frames)))


def test_a_phones_mpo_is_one_photograph(tmp_path):
    path = animation(tmp_path / "a.jpg", format="MPO")
    assert not is_clip(path) and [frame.time for frame in read_frames(path)] == [None]
