"""Adds files of results to benchmarks/results, and rewrites the docs' tables and charts from all that is there.

A page asks for a table with `<!-- results: SUITE DEVICE_TYPE... -->`, and `<!-- end -->` closes it. In place of a
suite, `headline` gives the main figures as a table, `summary` gives them as the README's chart, and `charts` gives a
picture of the ops on each device.
"""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from harness import charts, options, tables
from harness.results import Result, load, save, slug

ROOT = Path(__file__).resolve().parent.parent
SUMMARY = "docs/images/summary.png"
BLOCK = re.compile(r"(<!-- results: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)

# Each row's cases, as `suite/case`, and fastdet's variant. Where several cases have peers, the fastest of all counts.
HEADLINES = {
    "`afe-ssd300`, batch 1": ("fps/afe-ssd300-batch-1 detectors/afe-ssd300", ""),
    "`afe-ssd300`, batch 8": ("fps/afe-ssd300-batch-8", ""),
    "`rmfe-ssd300`, batch 1": ("fps/rmfe-ssd300-batch-1 detectors/rmfe-ssd300", ""),
    "`rmfe-ssd300`, batch 8": ("fps/rmfe-ssd300-batch-8", ""),
    "`hr-cascade-rcnn-w40`, batch 1": ("fps/hr-cascade-rcnn-w40-batch-1 detectors/hr-cascade-rcnn-w40", ""),
    "`hr-cascade-rcnn-w40`, batch 8": ("fps/hr-cascade-rcnn-w40-batch-8", ""),
    "NMS, 5,000 boxes": ("ops/nms", ""),
    "Soft-NMS, the same boxes": ("ops/soft_nms", ""),
    "RoIAlign, 1,000 RoIs, NCHW": ("ops/roi_align", "NCHW"),
    "Its backward pass": ("ops/roi_align_backward", "NCHW"),
    "CIoU loss, 100,000 boxes": ("ops/ciou_large", ""),
    "Pairwise GIoU, 14,400 × 300 boxes": ("ops/generalized_box_iou", ""),
    "Focal loss, 200,000 × 80": ("ops/focal_loss", "labels"),
    "Deformable attention, 20,000 queries": ("ops/deformable_attention_encoder", ""),
    "SSD's matching and loss, 32 images": ("ops/ssd_loss", ""),
    "Dilated convolution chain": ("ops/dilated_chain", "channels_last"),
    "YOLO's assigner, batch 16": ("ops/task_aligned_assign", ""),
    "Rotated NMS": ("ops/nms_rotated", ""),
    "Mask R-CNN under `fastdet run`": ("hosts/torchvision-mask-r-cnn-inference", ""),
    "Deformable DETR under `fastdet run`": ("hosts/transformers-deformable-detr-inference", ""),
    "YOLO11n under `fastdet run`": ("hosts/ultralytics-yolo11n-and-nms-confidence-0-25", ""),
}


def committed(root: Path) -> list[Result]:
    """GPUs come first."""
    results = [result for path in sorted(root.glob("benchmarks/results/*.jsonl")) for result in load(path)]
    return sorted(results, key=lambda result: result.device_type != "cuda")


def summary(results: Sequence[Result]) -> charts.Summary:
    """The headlines that have been measured. Simulated figures stay out."""
    rows: charts.Summary = {}
    for title, (cases, variant) in HEADLINES.items():
        for result in results:
            ours = [entry for entry in result.ours if entry.variant == variant]
            if f"{result.suite}/{result.case}" in cases.split() and result.scale == 1 and ours and result.peers():
                row, column = rows.setdefault(title, {}), f"{result.device}, {result.dtype}"
                found = result.speedup(ours[0]) or 0, result.peers()[0].library
                row[column] = min(found, row.get(column, found))
    return rows


def headline(results: Sequence[Result]) -> str:
    """A column for each device and dtype, of the speed-up over the fastest peer."""
    rows = [
        {"Work": title, **{column: f"{tables.ratio(speedup)} {peer}" for column, (speedup, peer) in row.items()}}
        for title, row in summary(results).items()
    ]
    columns = dict.fromkeys(f"{result.device}, {result.dtype}" for result in results)
    timed_on_gpu = any(result.device_type == "cuda" for result in results)
    return tables.markdown(rows, ["Work", *columns]) + "\n\n**Nothing has been timed on a GPU.**" * (not timed_on_gpu)


def op_charts(results: Sequence[Result], root: Path) -> dict[Path, list[Result]]:
    """The results that each chart shows."""
    pictures: dict[Path, list[Result]] = {}
    for result in results:
        if result.suite == "ops" and result.scale == 1 and result.ours and result.peers():
            pictures.setdefault(root / f"docs/images/ops-{slug(result.device)}.png", []).append(result)
    return pictures


def pages(root: Path) -> dict[Path, str]:
    """The text that each page with a table should have."""
    results = committed(root)

    def block(page: Path, words: Sequence[str]) -> str:
        name, *device_types = words
        own = [result for result in results if not device_types or result.device_type in device_types]
        if name == "headline":
            return headline(own)
        if name == "summary":
            return f"![Speed-ups over the fastest peer]({os.path.relpath(root / SUMMARY, page.parent)})"
        if name == "charts":
            return "\n\n".join(
                f"![Speed-ups of the ops on {shown[0].device}]({os.path.relpath(path, page.parent)})"
                for path, shown in op_charts(own, root).items()
            )
        return tables.report([r for r in own if r.suite == name], padded=False) or "This has not been measured yet."

    texts = {page: page.read_text("utf-8") for page in [root / "README.md", *sorted(root.glob("docs/**/*.md"))]}
    return {
        page: BLOCK.sub(lambda found: f"{found[1]}\n{block(page, found[2].split())}\n\n{found[3]}", text)  # noqa: B023
        for page, text in texts.items()
        if BLOCK.search(text)
    }


def publish(files: Sequence[Path], root: Path) -> None:
    """A case with no figures at all does not replace an earlier result."""
    for result in [result for file in files for result in load(file)]:
        if result.ours:
            save([result], root / "benchmarks/results")
        else:
            options.note(f"Leaving out {result.suite}/{result.case}: {result.error}")
    for page, text in pages(root).items():
        page.write_text(text, "utf-8")
    for path, shown in op_charts(committed(root), root).items():
        if not charts.is_current(shown, path):
            charts.draw(shown, path)
    if (headlines := summary(committed(root))) and not charts.is_current(headlines, root / SUMMARY):
        charts.draw_summary(headlines, root / SUMMARY)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE.jsonl", help="from fps.py, run.py or gpu_run.sh")
    publish(parser.parse_args().files, ROOT)
    return 0


if __name__ == "__main__":
    options.run_script(main)
