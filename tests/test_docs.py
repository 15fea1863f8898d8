"""The docs name only source paths that exist, and their relative links resolve."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]  # Importing it from conftest.py would load torch.
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("benchmarks/**/README.md")),
    *sorted(ROOT.glob("docs/*.md")),
]
FOLDERS = (
    r"\.ci|benchmarks|deploy|docs|examples|paceline|protos|refit|rollout_svc|tests|trainer_svc"
)
SOURCE_PATH = re.compile(rf"(?<![\w./-])(?:{FOLDERS})/(?:[\w./-]*[\w/])?")
BENCHMARK = re.compile(r"python -m benchmarks\.(\w+)")
NOT_SOURCE = {"refit/bytes", "deploy/.env"}  # A metric, and a file that the user writes.

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def missing_paths(text):
    paths = {*SOURCE_PATH.findall(text)} - NOT_SOURCE
    modules = {f"benchmarks/{name}" for name in BENCHMARK.findall(text)}
    paths |= {f"{module}.py" for module in modules if not (ROOT / module).is_dir()}
    return sorted(path for path in paths if not (ROOT / path).exists())


def prose(page):
    """Returns a page without its code blocks, whose comments would pass for headings."""
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """Returns the anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@every_page
def test_every_source_path_exists(page):
    assert not missing_paths(page.read_text("utf-8"))


@every_page
def test_every_relative_link_resolves(page):
    assert not broken_links(page)


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert not [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme]


def test_a_missing_path_is_noticed():
    text = "`refit/gone.py`, refit/plan.py. runs/benchmarks/x; python -m benchmarks.gone"
    assert missing_paths(text) == ["benchmarks/gone.py", "refit/gone.py"]


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b` & c\n```sh\n# code\n```\n"
        "[1](#a-b--c) [2](page.md#code) [3](gone.md) [4](https://example.com) [5](page.md)"
    )
    assert broken_links(page) == ["page.md#code", "gone.md"]
