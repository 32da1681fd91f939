import io
import sys

import pytest

from corral.cli.output import prepare_output


@pytest.mark.parametrize(
    ("encoding", "chosen", "expected"),
    [
        ("cp1252", "", "1 +/- 2 in größe 学".encode()),
        ("cp1252", "cp1252", "1 ± 2 in größe ?".encode("cp1252")),
        ("utf-8", "", "1 ± 2 in größe 学".encode()),
    ],
)
def test_piped_output_is_readable(encoding, chosen, expected, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setenv("PYTHONIOENCODING", chosen)
    monkeypatch.setattr(sys, "stdout", pipe)
    prepare_output()
    print("1 ± 2 in größe 学", end="", flush=True)
    assert pipe.buffer.getvalue() == expected
