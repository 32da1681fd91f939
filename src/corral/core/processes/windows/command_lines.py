"""Words of a command, where a backslash is a part of a path and only double quotes are understood by every shell."""

import re
import shlex


def quote(word: str) -> str:
    return word if re.fullmatch(r"[\w+=:./\\-]+", word) else f'"{word}"'


def split_words(text: str) -> list[str]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    return list(words)
