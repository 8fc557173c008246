"""`fastdet info`."""

import typer


def info() -> None:
    """Prints which kernels were built, and which will run on this machine."""
    from fastdet.diagnostics import describe_installation

    for topic, text in describe_installation().items():
        typer.echo(f"{topic:<14}{text}")
