"""A font that can draw a class name, in whatever script it is."""

from collections.abc import Iterator
from functools import cache


@cache
def drawable(text: str) -> tuple[str, str]:
    """The text to draw and the file of a font that has all its characters.

    If no installed font does, the missing characters become escapes such as `\\u732b`, which still tell names apart.
    """
    for file in _font_files():
        if _characters(file).issuperset(map(ord, text)):
            return text, file
    file = next(_font_files())
    return "".join(letter if ord(letter) in _characters(file) else ascii(letter)[1:-1] for letter in text), file


def _font_files() -> Iterator[str]:
    from matplotlib import font_manager  # slow to import, and it may scan the system's fonts

    yield str(font_manager.findfont("DejaVu Sans"))
    # Colour and last-resort fonts claim characters that they cannot draw here.
    fonts = [font for font in font_manager.fontManager.ttflist if not {"Emoji", "Resort"} & set(font.name.split())]
    yield from (font.fname for font in sorted(fonts, key=lambda f: (f.style != "normal", f.weight != 400, f.fname)))


@cache
def _characters(file: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        return frozenset(FT2Font(file).get_charmap())
    except (OSError, RuntimeError):  # matplotlib's list of fonts outlives the files
        return frozenset()
