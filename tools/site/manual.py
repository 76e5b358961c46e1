"""The pages that are not chapters: the front page, the start page and the docs."""

import re
import shlex
from itertools import groupby

from nbformat import NotebookNode

from tools.course import ROOT, chapter_sources
from tools.hosting import Addresses
from tools.site import api
from tools.site.chapters import fenced, raw
from tools.site.links import for_a_page
from tools.sources import about

CONTENTS = re.compile(r"(?:^## Part .*\n\n(?:\|.*\n)+\n)+", re.MULTILINE)
LISTED = re.compile(r"^\| \[[^\]]*\]\(([^)]*\.md)\)", re.MULTILINE)  # in the README's table


def pages(index: NotebookNode, addresses: Addresses) -> dict[str, str]:
    """The Markdown of each page, by its path. The README's first screen is the front page."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    docs = {path: (ROOT / path).read_text(encoding="utf-8") for path in LISTED.findall(readme)}
    opening, fence, rest = readme.partition("\n\n")[2].partition("```sh")
    start = index.cells[0].source.partition("\n\n")[2].partition("## What is installed here")[0]
    contents = "".join(CONTENTS.findall(start))
    start = CONTENTS.sub("", start).replace(
        "*Needs* below", "*Needs* of [the contents](../index.md)"
    )
    written = {
        path: api.link_names(for_a_page(text, path), "" if "reference" in path else "d2l.")
        for path, text in docs.items()
    }
    return written | {
        "index.md": _front(for_a_page(opening, "README.md"), contents, list(docs)),
        "start.md": "# Before you start\n\n" + for_a_page(start, "notebooks/index.ipynb"),
        "install.md": _install(for_a_page(fence + rest, "README.md"), addresses),
        "api.md": api.page(),
    }


def _front(opening: str, contents: str, docs: list[str]) -> str:
    pitch, _, rest = opening.partition("\n\n")
    first = chapter_sources()[0].stem
    links = {f"chapters/{first}": "Read chapter 01", "start": "Before you start"}
    links["install"] = "Run it on your laptop"
    buttons = "".join(f'<a href="{page}.html">{words}</a>' for page, words in links.items())
    # A row's three links to notebooks become one link, on its title.
    row = re.compile(r"^\| (\d\d\..*?)( \|.*\|) \[\w+\]\((.*?)\).*$", re.MULTILINE)
    contents = row.sub(r"| [\1](\3)\2", contents).replace(" Open in |", "")
    contents = for_a_page(contents.replace("|:--|\n", "|\n"), "notebooks/index.ipynb")
    trees = [_tree("", ["start", "install"])]
    for part, sources in groupby(chapter_sources(), lambda source: about(source)["part"]):
        trees.append(_tree(part, [f"chapters/{source.stem}" for source in sources]))
    trees.append(_tree("Manual", [*docs[:2], "api", *docs[2:]]))
    parts = ["# Efficient neural-network training", pitch, raw(f'<p class="buttons">{buttons}</p>')]
    return "\n\n".join([*parts, rest, contents, *trees])


def _tree(caption: str, pages: list[str]) -> str:
    options = [":hidden:", *([f":caption: {caption}"] if caption else []), ""]
    return fenced("{toctree}", "\n".join([*options, *pages]))


def _install(text: str, addresses: Addresses) -> str:
    opening = "In a copy of the course's repository:"
    if addresses.repository:
        clone = f"git clone {shlex.quote(addresses.repository)} d2l_local\ncd d2l_local\n"
        opening, text = "", text.replace("```sh\n", f"```sh\n{clone}", 1)
    return f"# Run it on your laptop\n\n{opening}\n\n{text}"
