"""Finds credentials in arguments and in text, so that no file and no message holds one."""

import functools
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

MARKER = "<not saved: credential"  # how the text that is stored in place of one begins
_STARS = "***"
_SHORTEST_KNOWN = 3  # characters; to blank out a shorter one wherever it occurs would garble messages

# Patterns for an argument's name, in lower case with `_` between its words.
_CERTAIN = (
    r"pass_?(word|wd|phrase|code)|api_?(key|secret|token)|authori[sz]ation|credential|client_?secret"
    r"|(auth|access|refresh|bearer|session)_?token"
    r"|(access|secret|private|licen[cs]e|auth|session|subscription|signing|encryption|account|client|app|service"
    r"|server|ssh|aws|azure|gcp|hf|openai|anthropic|wandb)_?key"
)
_NAMES = {  # by the values that such a name makes a credential of; the first two make one of any
    "password": r"pass_?(word|wd|phrase|code)s?$",
    "any": rf"({_CERTAIN})s?$",
    "text": rf"({_CERTAIN})_|(^|_)cookies?$",
    "code": r"(^|_)pin(_?code|_number)?$",
    "text or code": r"(token|secret|(^|_)(pass|pwd|pw|auth|creds|jwt|bearer|otp|sig|signature|secrets))$",
    "key": r"(^|_)key$",
}
_ABOUT_ONE = (  # these describe a credential, or mean another kind of key or token
    r"^(n|num|max|min|use|has)_"
    r"|_(file|path|dir|env|var|name|header|field|url|type|mode|len|length|size|count|chars|alphabet|hint|prompt)$"
    r"|(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|player|agent|render|forward|obs|observation|goal"
    r"|image|pixels?|state|action|reward|info|sort|cache|seed|p?rng|tls|ssl|public|fire|jump|left|right|up|down)"
    r"_(key|token|pass|pin)$"
)
_NO_VALUE = r"(?is)|none|null|true|false|off|auto|value|\.+|\*+|<not saved: .*"
_FILE = r"\S*\.(pem|key|crt|p12|json|txt|ya?ml)"

# In each, the group `secret` is a credential whatever surrounds it. The limits keep a search of long text quick.
_SHAPES = (
    r"://[^\s/:@]*:(?!\d+(/|\s|$))(?P<secret>\S{1,2048})@",
    r"(?i)\b(https?|wss?|g?rpc|ray)://(?P<secret>[^\s/:@]+)@",
    r"(?<![\w./:-])[\w.-]+:(?P<secret>[^\s/@]{1,2048})@(?!sha256)[\w\[]",
    r"\b[Bb]earer +(?P<secret>[\w.~+/=-]+)",
    r"(?<![\w-])(?P<secret>(sk-|gh[pousr]_|github_pat_|hf_|glpat-|xox[abp]-|AIza|eyJ)(?=[a-z_-]*[A-Z\d])[\w.-]{20,})",
    r"\b(?P<secret>AKIA[A-Z\d]{16})\b",
    r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>.+)",
)
# A name and what leads to its value: `name=`, `--name `, `'--name', `, `"name": ` and a header's `Name: `.
_NAMED = (
    r"""(?m)(?<![\w.-])(?:(?P<flag>--?[\w.-]+)(?:['"],)? +(?!-)|(?P<name>[\w.-]+)(?:=|['"]: *))"""
    r"""|(?:^|(?<=['"]))(?P<header>[\w-]+): +"""
)
_known: set[str] = set()


class Hidden(str):
    """The marker that is stored in place of a credential. In this process it also holds the `value` that it hides."""

    value: Any

    @classmethod
    def of(cls, value: Any, rest: str = "") -> Self:
        """`rest` is what surrounds the credential, such as the address that it was a part of."""
        self = cls(f"{MARKER} in {rest}>" if rest else f"{MARKER}>")
        self.value = value
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def is_marker(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(MARKER)


@functools.lru_cache(1024)
def _kind(name: str) -> str | None:
    """How strongly a name suggests a credential."""
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if re.search(_ABOUT_ONE, words):
        return None
    return next((kind for kind, pattern in _NAMES.items() if re.search(pattern, words)), None)


def is_credential(name: Any, value: Any) -> bool:
    """Whether an argument of this name and value is one. Counts, switches and paths of key files are not."""
    if (kind := _kind(str(name))) is None:
        return False
    if isinstance(value, Mapping | list | tuple):
        return any(is_credential(name, item) for item in (value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real) or re.fullmatch(_NO_VALUE, str(value)):
        return False
    if kind != "password" and re.fullmatch(_FILE, str(value)):
        return False
    is_text, is_code = isinstance(value, str), re.fullmatch(r"\d{3,}", str(value)) is not None
    if kind == "key":  # more often the name of an entry in a dict, which is made of lower-case words
        return is_code or (is_text and not re.fullmatch(r".{1,2}|[a-z_./ -]{1,24}", str(value)))
    return {"text": is_text, "code": is_code, "text or code": is_text or is_code}.get(kind, True)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the text holds credentials."""
    for shape in _SHAPES:
        yield from (match.span("secret") for match in re.finditer(shape, text))
    read = 0
    for match in re.finditer(_NAMED, text):
        start, name = match.end(), match["flag"] or match["name"] or match["header"]
        if start < read or _kind(name) is None:
            continue
        if (quote := text[start : start + 1]) in ("'", '"'):
            start += 1
            pattern = rf"(?:\\.|[^{quote}\\])*"
        else:
            pattern = r"""[^\n'"]*""" if match["header"] else r"[^\s&]*"
        found = re.compile(pattern).match(text, start)
        value = found[0] if found else ""
        if len(value) > 200:  # not again for each name within it, which could take minutes
            read = start + len(value)
        if quote not in ("'", '"') and value.strip("."):
            value = value.rstrip("""'",.)]}""")
        number = float(value) if re.fullmatch(r"\d+\.\d+|\d\d?", value) else None
        if not value.startswith("<not") and is_credential(name, value if number is None else number):
            yield start, start + len(value)


def _starred(text: str, spans: list[tuple[int, int]]) -> str:
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], _STARS]
        done = max(done, end)
    return "".join(parts) + text[done:]


def _learn(value: Any) -> None:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _learn(item)
    elif len(text := str(value)) >= _SHORTEST_KNOWN and not re.fullmatch(_NO_VALUE, text):
        _known.update((text, repr(text)[1:-1], re.sub(r"(?i)^(bearer|basic|token) +(?=\S{3})", "", text)))


def hidden(value: Any, name: Any = "") -> Any:
    """A copy of the arguments with a `Hidden` in place of each credential. `scrubbed` knows those from then on."""
    if is_marker(value):
        return value
    if is_credential(name, value):
        _learn(value)
        return Hidden.of(value)
    if isinstance(value, str) and (spans := list(_spans(value))):
        _learn([value[start:end] for start, end in spans])
        return Hidden.of(value, _starred(value, spans))
    if isinstance(value, Mapping):
        if any(any(_spans(key)) for key in value if isinstance(key, str)):
            return Hidden.of(value)
        return {key: hidden(item, key) for key, item in value.items()}
    return _hidden_items(value) if type(value) in (list, tuple) else value


def _hidden_items(items: list[Any] | tuple[Any, ...]) -> Any:
    """An item may be named by the one before it, as in a list of flags or a header's pair."""
    is_pair = len(items) == 2 and isinstance(items[0], str)
    is_header = is_pair and re.search(r"(?i)authorization|cookie|-", items[0]) is not None
    names = [item if isinstance(item, str) and (is_header or item.startswith("-")) else "" for item in items]
    names = ["" if "=" in name or " " in name else name for name in names]
    result = [hidden(item, name) for item, name in zip(items, ["", *names], strict=False)]
    if any(isinstance(item, Hidden) for item in result):  # then the whole list is given again, which is easier to write
        rest = (item.removeprefix(MARKER)[4:-1] or _STARS if is_marker(item) else item for item in result)
        return Hidden.of(items, f"[{', '.join(map(str, rest))}]")
    return type(items)(result)


def revealed(value: Any) -> Any:
    """With each credential that this process was given in its place again."""
    if isinstance(value, Hidden):
        return value.value
    if type(value) is dict:
        return {key: revealed(item) for key, item in value.items()}
    return type(value)(map(revealed, value)) if type(value) in (list, tuple) else value


def markers_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    """Each marker, after the keys and indices that lead to it."""
    if is_marker(value):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from markers_in(item, (*path, key))


def holds_credential(arguments: Any) -> bool:
    return any(markers_in(hidden(arguments)))


def _as_pattern(secret: str) -> str:
    """A short credential may be a part of a word, or a word of the message. Stars there would give it away."""
    if len(secret) >= 8:
        return re.escape(secret)
    before = r"""(?:(?<=['"=:])|(?<=: ))""" if re.fullmatch("[a-z]+", secret) else r"(?<![^\W_])"
    return rf"{before}{re.escape(secret)}(?![^\W_])"


def scrubbed(text: str) -> str:
    """The text with stars for each credential: those that it names as such, and those that `hidden` has seen."""
    spans = list(_spans(text))
    for secret in tuple(_known):
        if secret in text:
            spans += [match.span() for match in re.finditer(_as_pattern(secret), text)]
    return _starred(text, spans)
