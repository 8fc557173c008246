"""Prints messages. The names in them are the user's, and may hold what a terminal would obey or cannot encode."""

import re

import typer

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Control characters as escapes such as `\\x1b`, and likewise the bytes of a file name that are not UTF-8."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1].replace("\\udc", "\\x"), str(text))


def echo(message: str, *, err: bool = False) -> None:
    typer.echo(printable(message), err=err)
