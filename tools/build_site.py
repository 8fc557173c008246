"""Builds the manual into build/site, and fails on a broken link or anchor. Needs the `docs` extra.

Zensical reads one folder, and some pages link to files outside docs/. So this script first copies the pages to
build/pages, adds those from the repository's root, and adjusts the links to match.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
STAGED = ROOT / "build" / "pages"
ROOT_PAGES = {ROOT / "CHANGELOG.md": DOCS / "changelog.md", ROOT / "CONTRIBUTING.md": DOCS / "contributing.md"}
LOCATIONS = ROOT_PAGES | {ROOT / "README.md": DOCS / "index.md"}
RELATIVE_LINK = re.compile(r"\[([^\[\]]*)\]\((?!\w+:)([^)#\s]+)(#[^)\s]*)?\)")


def stage(page: Path) -> None:
    """Writes the page to its place in the site, with its links relative to that place."""
    location = LOCATIONS.get(page, page)

    def adjust(link: re.Match[str]) -> str:
        text, path, anchor = link.groups("")
        target = (page.parent / path).resolve()
        if not target.exists():
            return link[0]  # Zensical reports it, unless it is code that only looks like a link.
        target = LOCATIONS.get(target, target)
        if target.is_relative_to(DOCS):
            return f"[{text}]({os.path.relpath(target, location.parent)}{anchor})"
        name = f"`{target.relative_to(ROOT)}`"  # The site has no copy of source files, so it gives their paths.
        return name if text.strip("`") == name.strip("`") else f"{text} ({name})"

    staged = STAGED / location.relative_to(DOCS)
    staged.write_text(RELATIVE_LINK.sub(adjust, page.read_text(encoding="utf-8")), encoding="utf-8")


def main() -> int:
    shutil.rmtree(STAGED, ignore_errors=True)
    shutil.copytree(DOCS, STAGED)
    for page in [*DOCS.rglob("*.md"), *ROOT_PAGES]:
        stage(page)
    return subprocess.call([sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
