"""`fastdet export`."""

from pathlib import Path
from typing import Annotated

import typer

from fastdet.cli.model import load_with_options
from fastdet.cli.options import Checkpoint, Set
from fastdet.cli.text import echo
from fastdet.errors import FastdetError


def export(
    checkpoint: Checkpoint,
    out: Annotated[Path, typer.Argument(help="The .onnx file to write.", show_default=False)],
    size: Annotated[
        tuple[int, int] | None,
        typer.Option(
            metavar="HEIGHT WIDTH", help="The input size of a Cascade R-CNN. By default its largest landscape size."
        ),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Images per call. By default 1.")] = None,
    dynamic_batch: Annotated[
        bool, typer.Option("--dynamic-batch", help="Lets the exported model take any number of images per call.")
    ] = False,
    assignments: Set = None,
) -> None:
    """Writes a detector as standard ONNX, from pixels through NMS."""
    from fastdet.interop import export_onnx

    if dynamic_batch and batch:
        raise FastdetError("give either --batch or --dynamic-batch")
    model = load_with_options(checkpoint, assignments)
    inputs = export_onnx(model, out, size, None if dynamic_batch else batch or 1)
    echo(f"Wrote {model.name} to {out}")
    echo(f"Inputs: {', '.join(f'{name} {shape}' for name, shape in inputs.items())}; images are RGB in 0 to 1")
    echo(f"Outputs: boxes, scores and labels, padded to {model.config.max_detections}, and counts")
