import re
import runpy

import pytest

from tests.conftest import REPOSITORY

DOCS = REPOSITORY / "docs"


def test_the_settings_page_is_current():
    assert (DOCS / "settings.md").read_text() == runpy.run_path(str(DOCS / "generate_settings.py"))["page"]()


@pytest.mark.parametrize("page", ["training.md", "policies.md", "runs.md", "off-policy.md"])
def test_a_pages_python_trains(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "snippet"}
    for snippet in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(snippet, names)
    assert names["trainer"].steps > 0


@pytest.mark.parametrize("page", [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
