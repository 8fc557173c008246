"""How much of a model's own FPS `fastdet detect` keeps on a video, and its memory against the video's length.

The model's own FPS is that of `predict` on frames that are decoded already. The command also decodes, draws, encodes
and writes JSON. The two take turns, and each one's best round counts.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import av
import torch
from torch import Tensor

import fastdet
from fastdet.data import read_frames
from fastdet.errors import FastdetError
from fastdet.models import OptimizedDetector, save_model
from harness import options
from harness.case import Case, Measured, Setting, Suite
from harness.commands import replaying, run_command, save_small_model
from harness.inputs import generated_image
from harness.results import OURS, Entry
from harness.targets import Bound
from harness.workload import choose_images, untrained

DRAWN = 20  # boxes in a frame
CYCLE = 32  # frames, after which the picture pans again


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", metavar="CHECKPOINT", help="a trained model (default: an untrained afe-ssd300)")
    parser.add_argument("--height", type=options.positive_int, default=1080, help="of the 16:9 video (default: 1080)")
    parser.add_argument("--length", type=options.positive_int, default=100, help="the frames of the shorter video")


def write_clip(path: Path, frames: int, height: int) -> Path:
    """A picture that pans, with a sensor's noise, as H.264 at 30 FPS. One encoded cycle is repeated."""
    torch.manual_seed(0)
    height, width = height // 2 * 2, height * 8 // 9 * 2
    picture = torch.nn.functional.interpolate(generated_image()[None], (height, width + 4 * CYCLE), mode="bilinear")[0]
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 30, {"preset": "superfast", "bf": "0"}, width=width, height=height)
        packets = []
        for left in range(0, 4 * CYCLE, 4):
            pixels = picture[:, :, left : left + width].clamp(max=247) + torch.randint(8, (height, width)).byte()
            packets += stream.encode(av.VideoFrame.from_ndarray(pixels.permute(1, 2, 0).contiguous().numpy(), "rgb24"))
        packets += stream.encode(None)
        for number, packet in zip(range(frames), itertools.cycle(packets)):
            packet.time_base = stream.codec_context.time_base
            packet.pts, packet.dts, packet.duration = number, number, 1
            file.mux(packet)
    return path


def own_fps(model: OptimizedDetector, images: Sequence[Tensor], frames: int) -> float:
    start = time.perf_counter()
    for found in model.predict(list(itertools.islice(itertools.cycle(images), frames))):
        found["boxes"].cpu()
    return frames / (time.perf_counter() - start)


def command_fps(arguments: Sequence[object]) -> float:
    """As the command prints it: from opening the video to closing the new one."""
    with tempfile.TemporaryDirectory() as out:
        return float(re.findall(r"at ([\d.]+) FPS", run_command("detect", *arguments, "--out", out))[0])


def peak_mib(arguments: Sequence[object]) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fastdet", "detect", *map(str, arguments), "--out", out]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise FastdetError(f"{' '.join(command)} failed")
    return usage.ru_maxrss / 1024


def memory(args: argparse.Namespace, setting: Setting) -> Measured:
    lengths, flags = (args.length, 10 * args.length), ["--threshold", 0, "--device", setting.device]
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = save_small_model(Path(folder), 2)
        short, long = (peak_mib([checkpoint, write_clip(Path(folder, f"{n}.mp4"), n, 360), *flags]) for n in lengths)
    entry = Entry(OURS, figures={"peak_mib": long, "memory_growth": long / short})
    return Measured(f"{lengths[1]:,} frames of 640×360 against {lengths[0]:,}", [entry])


def speed(args: argparse.Namespace, setting: Setting) -> Measured:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        images = [frame.image for frame in read_frames(write_clip(folder / "cycle.mp4", CYCLE, args.height))]
        plain = (fastdet.load(args.weights) if args.weights else untrained("afe-ssd300")).to(setting.device)
        if not args.weights:
            choose_images(plain, images, 0, calibrate=True)
        save_model(plain, folder / "model.safetensors")
        model = plain.optimize(setting.dtype)
        found = model.predict(images[:8])
        frames = 8 * max(1, round(own_fps(model, images, 8) * setting.seconds / 8))
        threshold = float(found[0]["scores"][:DRAWN].min()) if len(found[0]["scores"]) else 0.5
        flags = [
            "--threshold",
            threshold,
            "--device",
            setting.device,
            "--dtype",
            str(setting.dtype).removeprefix("torch."),
        ]

        def command(frames: int) -> list[object]:
            return [folder / "model.safetensors", write_clip(folder / f"{frames}.mp4", frames, args.height), *flags]

        arguments = command(frames)
        rounds = [(own_fps(model, images, frames), command_fps(arguments)) for _ in range(setting.rounds)]
        own, whole = map(max, zip(*rounds, strict=True))
        with replaying(found):
            ceiling = command_fps(command(args.length))
    entries = [
        Entry(OURS, "detect", {"fps": whole, "kept_fps": whole / own}),
        Entry(OURS, "predict, on decoded frames", {"fps": own}),
        Entry(OURS, "detect, without the network", {"fps": ceiling}),
    ]
    return Measured(f"{model.name}, {images[0].shape[2]}×{images[0].shape[1]} H.264", entries)


def cases(args: argparse.Namespace) -> list[Case]:
    share, growth = [Bound("kept_fps", 0.85, at_least=True)], [Bound("memory_growth", 1.05)]
    return [
        Case("speed", "Speed", partial(speed, args), share, share),
        Case("memory", "The process's memory", partial(memory, args), growth, growth, fp32_only=True),
    ]


SUITE = Suite(cases, add_options, gpu_dtypes=[torch.float16], cpu_seconds=8, gpu_seconds=2, rounds=2)
