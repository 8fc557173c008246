"""Annotation files to values, with errors that name the file."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from fastdet.data.dataset import Id
from fastdet.errors import FastdetError

MAX_TEXT_BYTES = 256 << 20
MAX_JSON_BYTES = 16 << 30
MAX_MAGNITUDE = 1e15

T = TypeVar("T")

_END_BYTES = 1 << 16
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_INVISIBLE = re.compile(r"[\ufeff\u200b]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Turns a failure to make sense of some part of a file into an error that says where it is."""
    try:
        yield
    except FastdetError:
        raise
    except KeyError as error:
        raise FastdetError(f"{where}: {error} is missing") from error
    except UnicodeError as error:
        raise FastdetError(f"{where}: not UTF-8 text; save it as UTF-8") from error
    except RecursionError as error:
        raise FastdetError(f"{where}: nested too deeply") from error
    except OSError as error:
        raise FastdetError(f"{where}: {error.strerror or error}") from error
    except (ValueError, OverflowError) as error:
        raise FastdetError(f"{where}: {error}") from error
    except (TypeError, AttributeError) as error:
        raise FastdetError(f"{where}: not laid out as the format requires ({error})") from error


def each(where: str, entries: Iterable[Any], parse: Callable[[Any], T]) -> list[T]:
    """Every entry parsed. An error names `where` and the entry's number."""
    parsed: list[T] = []
    try:
        parsed.extend(map(parse, entries))
    except Exception:
        with reading(f"{where} {len(parsed) + 1}"):
            raise
    return parsed


def each_line(path: Path, parse: Callable[[str], T]) -> list[T]:
    """Every line parsed, but for blank ones and comments. An error names the line."""
    parsed = []
    for row, line in read_lines(path):
        if values := f" {line} ".partition(" # ")[0].strip():
            with reading(f"{path}, line {row}"):
                parsed.append(parse(values))
    return parsed


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    if not path.is_file():
        raise FastdetError(f"{path}: no such file")
    if path.stat().st_size > limit:
        raise FastdetError(f"{path}: larger than the limit of {limit >> 20:,} MiB for a file of its kind")
    with reading(path):
        return path.read_bytes()


def read_ends(path: Path) -> bytes:
    """Enough of a file's start and end, in lower case, to tell its format: a set's files can run to gigabytes."""
    with reading(path), path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(len(start), path.stat().st_size - _END_BYTES))
        ends = start.removeprefix(b"\xef\xbb\xbf") + file.read(_END_BYTES)
    return ends.replace(b"\0", b"").replace(b"\r", b"\n").lower()


def read_text(path: Path) -> str:
    with reading(path):
        return read_bytes(path).decode("utf-8-sig")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The stripped lines that are not blank, with their numbers from 1."""
    return [(row, text) for row, line in enumerate(read_text(path).splitlines(), 1) if (text := line.strip())]


def read_list(path: Path) -> list[tuple[int, str]]:
    """As `read_lines`, without comments."""
    return [(row, line.partition(" # ")[0].rstrip()) for row, line in read_lines(path) if line[0] != "#"]


def read_xml(path: Path) -> Any:
    """The root element, in the encoding that the file declares. Tags are in lower case, without their namespace."""
    from lxml import etree

    content = read_bytes(path).lstrip()
    with reading(path):
        if b"<!ENTITY" in content.replace(b"\0", b""):
            raise ValueError("declares XML entities, which annotations never need and which can expand without bound")
        parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
        try:
            root = etree.fromstring(content, parser)
        except etree.XMLSyntaxError as error:
            if error.code in (etree.ErrorTypes.ERR_INVALID_ENCODING, etree.ErrorTypes.ERR_UNSUPPORTED_ENCODING):
                raise ValueError("not UTF-8, and not in an encoding that it declares; save it as UTF-8") from error
            raise ValueError(f"not well-formed XML: {error.msg}") from error
        for element in root.iter(etree.Element):
            element.tag = element.tag.rpartition("}")[2].lower()
    return root


def read_json(path: Path) -> Any:
    with reading(path):
        try:
            return json.loads(read_bytes(path, MAX_JSON_BYTES))
        except json.JSONDecodeError as error:
            raise ValueError(f"not valid JSON: {error}") from error


def parse_number(value: object) -> float:
    """A finite number, from itself or from text. A decimal comma counts where it cannot be a thousands mark."""
    if type(value) is float and abs(value) < MAX_MAGNITUDE:
        return value
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(text := value.strip()):
        if _THOUSANDS.fullmatch(text):
            raise ValueError(f"{value!r} is ambiguous; use a decimal point and no thousands separator")
        value = text.replace(",", ".")
    try:
        number = float(value) if isinstance(value, str | int | float) and not isinstance(value, bool) else math.nan
    except ValueError:
        number = math.nan
    if not abs(number) < MAX_MAGNITUDE:
        raise ValueError(f"{value!r:.40} is not a usable number")
    return number


def parse_flag(value: object) -> bool:
    """0 or 1, true or false, yes or no; absent is false."""
    if value is None or isinstance(value, bool | int | float):
        return bool(value)
    word = str(value).strip().lower()
    if word in ("", "false", "no", "unspecified", "none", "true", "yes"):
        return word in ("true", "yes")
    return parse_number(value) != 0


def parse_name(value: object) -> str:
    """A class name, without the padding and the Unicode variations that cannot be seen."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("a class name is empty or is not text")
    name = " ".join(_INVISIBLE.sub("", str(value)).split())
    if _CONTROL.search(name):
        raise ValueError(f"the class name {name!r} holds a control character")
    return unicodedata.normalize("NFC", name)


def parse_id(value: object) -> Id:
    """An id as the file has it, whole number or text."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(f"{value!r:.40} is not an id")
    return value


def id_key(value: object) -> str:
    """What two spellings of one id have in common, such as 7 and "7"."""
    return str(parse_id(value)).strip()


def parse_size(height: object, width: object) -> tuple[int, int] | None:
    """`(height, width)`, or None where a tool wrote nothing or zero."""
    if type(height) is int and type(width) is int and 0 < height < MAX_MAGNITUDE and 0 < width < MAX_MAGNITUDE:
        return height, width
    if any(side is None or str(side).strip() == "" for side in (height, width)):
        return None
    size = round(parse_number(height)), round(parse_number(width))
    return size if min(size) > 0 else None


def parse_xywh(values: Any) -> tuple[float, float, float, float]:
    """Corners from COCO's `[x, y, width, height]`."""
    if not isinstance(values, list) or len(values) != 4:
        raise ValueError(f"bbox must be [x, y, width, height], not {values!r:.60}")
    x, y, width, height = map(parse_number, values)
    return x, y, x + width, y + height
