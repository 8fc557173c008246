"""`fastdet data`: what a data set holds, and whether it is fit to train on."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.box import SIMPLE
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fastdet.cli import options
from fastdet.cli.text import echo, printable

if TYPE_CHECKING:
    from fastdet.data import Summary
    from fastdet.data.summary import Remark

_NAMED_FILES = 5


def data(
    path: Annotated[str, typer.Argument(help="A data set's folder, one annotation file, or demo.")],
    split: Annotated[
        str | None, typer.Option(help="The split to summarise, or all for every image. By default each split in turn.")
    ] = None,
    classes: options.Classes = None,
    rename: options.Rename = None,
    subset: options.Subset = None,
    val_fraction: options.ValFraction = None,
    data_seed: options.DataSeed = 0,
    image_folder: options.ImageFolder = None,
    format: options.Format = None,
    skip_bad_images: options.SkipBadImages = False,
    check_images: Annotated[bool, typer.Option(help="Decodes every image, and fails if any cannot be used.")] = True,
    as_json: Annotated[
        bool, typer.Option("--json", help="Prints the summary as JSON, with full lists of files.")
    ] = False,
) -> None:
    """Summarises a data set: its images, its boxes per class, and what was left out and why."""
    from fastdet.data import DataSource, summarize

    source = DataSource(
        path,
        options.data_options(classes, rename, subset, val_fraction, data_seed, image_folder, format, skip_bad_images),
    )
    summaries = {}
    for name in [split] if split else source.overview_splits():
        summaries[name] = summarize(source.open(name), read_images=check_images)
        if not as_json:
            print_summary(summaries[name], name)
    if as_json:
        echo(json.dumps({name: _plain(summary) for name, summary in summaries.items()}, indent=2, default=str))
    elif source.splits and not split:
        echo(f"Splits: {', '.join(source.splits)}")
    for summary in summaries.values():
        summary.raise_on_problems()


def print_summary(summary: "Summary", title: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(
        f"{printable(title)}: {summary.images:,} images ({summary.empty_images:,} without objects),"
        f" {summary.boxes:,} boxes, {summary.format} format"
    )
    numbers = (Column(header, justify="right") for header in ("Id", "Images", "Boxes", "Difficult", "Crowds"))
    table = Table(Column("Class", overflow="fold"), *numbers, box=SIMPLE)
    for name, category_id, *counts in summary.classes:
        table.add_row(Text(printable(name)), Text(printable(category_id)), *(f"{count:,}" for count in counts))
    console.print(table)
    print_remarks(summary.remarks, console)


def print_remarks(remarks: list["Remark"], console: Console | None = None) -> None:
    """By default on the standard error stream."""
    console = console or Console(stderr=True, markup=False, highlight=False, emoji=False)
    for reason, amount, files in remarks:
        more = [f"and {len(files) - _NAMED_FILES:,} more files"] if len(files) > _NAMED_FILES else []
        lines = [f"{reason} ({amount:,})", *files[:_NAMED_FILES], *more]
        console.print("\n  ".join(map(printable, lines)), soft_wrap=True)
    if remarks:
        console.print()


def _plain(summary: "Summary") -> dict[str, Any]:
    classes, remarks = [row._asdict() for row in summary.classes], [row._asdict() for row in summary.remarks]
    return vars(summary) | {"classes": classes, "remarks": remarks}
