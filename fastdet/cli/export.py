"""`fastdet export`."""

from pathlib import Path
from typing import Annotated

import typer

from fastdet.cli.options import Checkpoint


def export(
    checkpoint: Checkpoint,
    out: Annotated[Path, typer.Argument(help="The .onnx file to write.", show_default=False)],
    size: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="HEIGHT WIDTH", help="A Cascade R-CNN's input. By default its largest in landscape."),
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Images per call.")] = 1,
) -> None:
    """Writes a detector as standard ONNX, from pixels through NMS."""
    import fastdet
    from fastdet.interop import export_onnx

    model = fastdet.load(checkpoint)
    inputs = export_onnx(model, out, size, batch)
    typer.echo(f"Wrote {model.name} to {out}")
    typer.echo(f"Inputs: {', '.join(f'{name} {shape}' for name, shape in inputs.items())}; images are RGB in 0 to 1")
    typer.echo(f"Outputs: boxes, scores and labels, padded to {model.config.max_detections}, and counts")
