"""Text and numbers, made fit for a terminal or a line of a log."""


def printable(text: str) -> str:
    r"""With each control character, line break and lone surrogate spelled out, as in `\r` and `\x1b`."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def in_ascii(text: str) -> str:
    """With Corral's own symbols spelled out. Any other character stays."""
    return text.replace("±", "+/-").replace("·", "-")


def score_text(value: float) -> str:
    """With enough digits to tell small returns apart, and no sign on a zero."""
    return f"{value:,.1f}" if 10 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"


def duration_text(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
