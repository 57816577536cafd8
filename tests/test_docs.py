import re
from pathlib import Path

import pytest

import voxelith as vx

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_print_what_their_comments_say(page, capsys):
    code = "".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    exec(compile(code, str(page), "exec"), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)


def test_the_reference_names_every_operator():
    page = (ROOT / "docs/operators.md").read_text("utf-8")
    operators = [name for name in vx.__all__ if hasattr(getattr(vx, name), "__wrapped__") or name.endswith("_size")]
    assert operators and [name for name in operators if not re.search(rf"`{name}[(`]", page)] == []
