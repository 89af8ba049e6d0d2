"""Turning an annotation file's bytes into text."""

import codecs
import unicodedata
from pathlib import Path

from egocache.support.errors import InputError


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 as Praat saves any text that is not ASCII. Every line ends in a line feed."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE)
    try:
        return unicodedata.normalize("NFC", path.read_text("utf-16" if is_utf16 else "utf-8-sig")) + "\n"
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
