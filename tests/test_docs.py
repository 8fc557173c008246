"""Runs every ```python block of the docs, a page at a time, and checks that the manual is complete."""

import re
from pathlib import Path

import pytest

import fastdet

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, name(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_is_in_the_navigation():
    listed = set(re.findall(r'"([^"]+\.md)"', (ROOT / "zensical.toml").read_text(encoding="utf-8")))
    pages = {str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md")}
    assert listed == pages | {"changelog.md", "contributing.md"}


def test_every_public_name_has_an_api_page():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.md"))
    documented = set(re.findall(r"^::: fastdet\.(\w+)", text, re.MULTILINE))
    assert set(fastdet.__all__) - documented == {"patch", "unpatch"}  # which are on the page of fastdet.patching
    for op in fastdet.ops.__all__:
        shares_its_modules_name = (ROOT / f"fastdet/ops/{op}.py").exists()
        assert f"::: fastdet.ops.{f'{op}.{op}' if shares_its_modules_name else op}\n" in text


def test_the_table_of_ops_has_every_op():
    page = (ROOT / "docs/ops/README.md").read_text(encoding="utf-8")
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| \[(.*?)\]", page, re.MULTILINE)))
    assert sorted(listed) == sorted(["RoIAlign", *filter(str.islower, fastdet.ops.__all__)])
