"""Numbers and names as people read them."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} PB"


def rate(bytes_per_second: float | None) -> str:
    return "" if bytes_per_second is None else f"{size(bytes_per_second)}/s"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 600:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def one_line(text: str) -> str:
    """Text that can neither start a line of its own nor command a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def first(items: Sequence[T], limit: int, noun: str) -> tuple[Sequence[T], list[str]]:
    """The items to show, and a line that counts the others if there are any."""
    others = len(items) - limit
    return items[:limit], [f"and {counted(others, f'more {noun}')}"] if others > 0 else []
