import contextlib
from collections import OrderedDict

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.core.errors import InputError
from corral.core.yaml_files import MAX_BYTES, MAX_DEPTH, format_yaml, parse_yaml, read_text, read_yaml

LOOKALIKES = [
    "1e3",
    "1E-3",
    "-.5",
    "08",
    "010",
    "0x1f",
    "1_000",
    "on",
    "No",
    "1:30",
    "2024-01-02",
    "~",
    "=",
    "<<",
    "",
]
TEXT = st.sampled_from(LOOKALIKES) | st.text("0189.eE+-_:x") | st.text()
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=12,
)
PIECES = [
    "a",
    "1",
    ": ",
    "- ",
    "\n",
    "  ",
    "[",
    "]",
    "{",
    "}",
    ", ",
    "&x ",
    "*x",
    "<<",
    "? ",
    "'",
    '"',
    "\\",
    "\0",
]
TAGS = [f"!!{tag} " for tag in ("int", "float", "bool", "timestamp", "binary", "set", "omap", "map", "merge")]


@settings(max_examples=150)
@given(DATA)
def test_what_is_written_reads_back_here_and_in_pyyaml(data):
    text = format_yaml(data)
    assert repr(parse_yaml(text, "text")) == repr(yaml.safe_load(text)) == repr(data)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES + TAGS), max_size=12).map("".join))
def test_any_text_is_read_or_refused_plainly(text):
    with contextlib.suppress(InputError):
        data = parse_yaml(text, "text")
        assert repr(data) == repr(parse_yaml(text, "text"))


def test_numbers_read_as_people_mean_them():
    found = parse_yaml("[1e-3, !!float 1e5, 1_000, 010, 0x10, .0, 1:30, 2024-01-02]", "text")
    assert repr(found) == repr([0.001, 100_000.0, 1000, 10, 16, 0.0, "1:30", "2024-01-02"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(tmp_path, encoding, ending):
    (tmp_path / "a.yaml").write_bytes(f"name: Zoë{ending}{ending}size: 2{ending}".encode(encoding))
    assert read_yaml(tmp_path / "a.yaml") == {"name": "Zoë", "size": 2}


@given(st.text("a: \n#\xa0éß°€\u2013±", max_size=6), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
def test_short_files_of_symbols_are_not_misread(tmp_path_factory, text, encoding):
    path, data = tmp_path_factory.getbasetemp() / "short.txt", text.encode(encoding)
    path.write_bytes(data)
    is_also_utf8 = encoding == "cp1252" and "\ufffd" not in data.decode(errors="replace")
    assert read_text(path) == (data.decode() if is_also_utf8 else text)


def test_another_encoding_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_bytes("a: 1 # 地図、北".encode("shift_jis"))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_yaml(tmp_path / "a.yaml")


def test_no_break_spaces_indent_and_separate(tmp_path):
    (tmp_path / "a.yaml").write_text("a:\n\xa0\xa0b:\xa0[1,\xa02]\nc: x\xa0y", "utf-8")
    assert read_yaml(tmp_path / "a.yaml") == {"a": {"b": [1, 2]}, "c": "x\xa0y"}


def test_a_merged_key_may_be_replaced():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}", "text")["b"] == {"x": 3, "y": 2}


def chain(link, length):
    return "k0: &k0 [x]\n" + "".join(f"k{i + 1}: &k{i + 1} {link.replace('@', f'*k{i}')}\n" for i in range(length))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("a: 1\na: 2", "line 2.*given twice", id="repeat"),
        pytest.param("a:\n\tb: 2", "line 2.*not tabs", id="tab"),
        pytest.param("[" * 100_000, "nests deeper", id="deep"),
        pytest.param(chain("[@]", MAX_DEPTH), "nests deeper", id="deep through aliases"),
        pytest.param(chain("[@, @, @, @, @]", 20), "expands to more", id="wide through aliases"),
        pytest.param("a: &a [*a]", "expands to more", id="circle"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than the limit", id="large"),
        pytest.param("!!python/object/apply:builtins.len [[]]", "not valid YAML", id="python"),
    ],
)
def test_refusals_name_their_cause(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_yaml(tmp_path / "a.yaml")


def test_the_deepest_allowed_nesting_is_read():
    assert str(parse_yaml("[" * MAX_DEPTH + "]" * MAX_DEPTH, "text")).count("[") == MAX_DEPTH


def test_the_tags_that_yaml_dump_gives_to_plain_data_are_read_as_data():
    dumped = yaml.dump(OrderedDict(b=(1, (2, 3)), a=OrderedDict(), c=OrderedDict(kind=OrderedDict)))
    assert parse_yaml(dumped, "x") == {"b": (1, (2, 3)), "a": {}, "c": {"kind": "collections.OrderedDict"}}


@pytest.mark.parametrize(
    "text",
    [
        *(f"!!python/object/apply:collections.OrderedDict {body}" for body in ("3", "[3]", "[[[a]]]", "[[], []]")),
        "!!python/object/apply:collections.OrderedDict [[[a, 1], [a, 2]]]",
        "!!python/object/apply:collections.OrderedDict [[[[a], 1]]]",
        "!!python/tuple {a: 1}",
        "!!python/object/new:collections.Counter []",
        "!!python/module:this ''",
    ],
)
def test_other_python_tags_and_malformed_ones_are_refused(text):
    with pytest.raises(InputError, match="not valid YAML"):
        parse_yaml(text, "x")
