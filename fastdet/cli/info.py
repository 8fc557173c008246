"""`fastdet info`."""

import typer


def info() -> None:
    """Print what was built and what will run."""
    from fastdet.diagnostics import describe_installation

    for topic, text in describe_installation().items():
        typer.echo(f"{topic:<14}{text}")
