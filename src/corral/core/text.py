"""Text from a simulator or a file, made fit for a terminal or a line of a log."""


def printable(text: str) -> str:
    r"""With each control character, line break and lone surrogate spelled out, as in `\r` and `\x1b`."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
