"""`fastdet check`."""

from typing import Annotated

import typer


def check(
    device: Annotated[
        str | None, typer.Option(help="The device to check: cpu, cuda or cuda:N. By default the CPU and every GPU.")
    ] = None,
    graphs: Annotated[bool, typer.Option(help="Also checks CUDA graphs, which need torch's caching allocator.")] = True,
) -> None:
    """Checks every op, a training step and CUDA graphs on this machine, and fails on a mismatch."""
    import torch

    from fastdet.devices import pick_device
    from fastdet.diagnostics import check_ops

    names = [device] if device else ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    outcomes = []
    for name in names:
        for outcome in check_ops(pick_device(name), graphs):
            typer.echo(f"{'ok' if outcome.passed else 'FAILED':<8}{name:<8}{outcome.name:<66}{outcome.detail}")
            outcomes.append(outcome.passed)
    typer.echo(f"{sum(outcomes)} of {len(outcomes)} checks agree with the reference.")
    if not all(outcomes):
        raise typer.Exit(1)
