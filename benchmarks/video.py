"""How much of a model's own FPS `fastdet detect` keeps on a video, and its memory against the video's length.

The model's own FPS is that of `predict` on frames that are decoded already. The command also decodes, draws, encodes
and writes JSON. The two take turns, and each one's best round counts. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import io
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import av
import torch
from torch import Tensor

import fastdet
from fastdet import models
from fastdet.cli.main import app
from fastdet.data import read_frames
from fastdet.errors import FastdetError
from fastdet.inference.optimized import OptimizedDetector
from fastdet.training import save_model
from harness import options
from harness.inputs import generated_image
from harness.machine import describe_device
from harness.tables import markdown
from harness.workload import choose_images, untrained

LEAST_SHARE, MOST_GROWTH = 0.85, 1.05
DRAWN = 20  # boxes in a frame
CYCLE = 32  # frames, after which the picture pans again
SMALL: dict[str, Any] = {
    "short_side": 64,
    "long_side": 64,
    "neck_channels": 8,
    "head_channels": 8,
    "test_proposals": 20,
}


def parse_arguments() -> argparse.Namespace:
    parser = options.make_parser(__doc__)
    parser.add_argument("--weights", metavar="CHECKPOINT", help="a trained model (default: an untrained afe-ssd300)")
    parser.add_argument("--height", type=options.positive_int, default=1080, help="of the 16:9 video (default: 1080)")
    parser.add_argument("--seconds", type=options.duration, default=8, help="of each side in a round (default: 8)")
    parser.add_argument("--rounds", type=options.positive_int, default=2)
    parser.add_argument("--length", type=options.positive_int, default=100, help="the frames of the shorter video")
    return parser.parse_args()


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
    with contextlib.redirect_stdout(io.StringIO()) as printed, tempfile.TemporaryDirectory() as out:
        app(["detect", *map(str, arguments), "--out", out], standalone_mode=False)
    return float(re.findall(r"at ([\d.]+) FPS", printed.getvalue())[0])


def peak_mib(arguments: Sequence[object]) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fastdet", "detect", *map(str, arguments), "--out", out]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise FastdetError(f"{' '.join(command)} failed")
    return usage.ru_maxrss / 1024


def memory(args: argparse.Namespace, folder: Path, device: torch.device) -> bool:
    """With a small model, which gets through a long video, and whose own memory hides nothing."""
    torch.manual_seed(0)
    save_model(models.create("cascade-rcnn-r50", 2, backbone="resnet10t", **SMALL), folder / "small.safetensors")
    lengths, flags = (args.length, 10 * args.length), ["--threshold", 0, "--device", device]
    clips = [write_clip(folder / f"memory-{frames}.mp4", frames, 360) for frames in lengths]
    short, long = (peak_mib([folder / "small.safetensors", clip, *flags]) for clip in clips)
    rows = [[f"{frames:,}", f"{peak:,.0f}"] for frames, peak in zip(lengths, (short, long), strict=True)]
    print(markdown(["Frames of 640×360", "Peak MiB of the process"], rows))
    print(f"\nTen times the length takes {long / short:.3f} times the memory (target: at most {MOST_GROWTH}).\n")
    return long / short <= MOST_GROWTH


def speed(args: argparse.Namespace, folder: Path, device: torch.device, dtype: torch.dtype) -> bool:
    images = [frame.image for frame in read_frames(write_clip(folder / "cycle.mp4", CYCLE, args.height))]
    plain = (fastdet.load(args.weights) if args.weights else untrained("afe-ssd300")).to(device)
    if not args.weights:
        choose_images(plain, images, 0, calibrate=True)
    save_model(plain, folder / "model.safetensors")
    model = plain.optimize(dtype)
    found = model.predict(images[:8])
    frames = 8 * max(1, round(own_fps(model, images, 8) * args.seconds / 8))
    threshold = float(found[0]["scores"][:DRAWN].min()) if len(found[0]["scores"]) else 0.5

    def command(frames: int) -> list[object]:
        clip = write_clip(folder / f"speed-{frames}.mp4", frames, args.height)
        return [folder / "model.safetensors", clip, "--threshold", threshold, "--device", device, "--dtype", args.dtype]

    arguments = command(frames)
    rounds = [(own_fps(model, images, frames), command_fps(arguments)) for _ in range(args.rounds)]
    own, whole = map(max, zip(*rounds, strict=True))
    with mock.patch.object(OptimizedDetector, "predict", lambda _, batch: found[: len(batch)]):
        ceiling = command_fps(command(args.length))
    size = f"{images[0].shape[2]}×{images[0].shape[1]}"
    row = [model.name, size, f"{frames:,}", f"{own:.2f}", f"{whole:.2f}", f"{whole / own:.0%}"]
    print(markdown(["Model", "Video", "Frames", "Model alone, FPS", "fastdet detect, FPS", "Share"], [row]))
    print(f"\nTarget: {LEAST_SHARE:.0%}. With its results replayed, all but the model runs at {ceiling:.0f} FPS.")
    return whole / own >= LEAST_SHARE


@torch.no_grad()
def main() -> int:
    args = parse_arguments()
    device, dtype = options.set_up(args)
    print(f"Device: {describe_device(device)}; {args.dtype}\n")
    with tempfile.TemporaryDirectory() as folder:
        return int(not all([memory(args, Path(folder), device), speed(args, Path(folder), device, dtype)]))


if __name__ == "__main__":
    options.run_script(main)
