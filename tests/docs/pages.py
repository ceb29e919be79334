"""The repository's Markdown pages, and their code blocks."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
FOLDERS = "docs", "clients", "datasets", "experiments", "strategies"
PAGES = [
    str(path.relative_to(ROOT))
    for path in [
        ROOT / "README.md",
        *(p for f in FOLDERS for p in sorted((ROOT / f).rglob("*.md"))),
    ]
]
FENCE = re.compile(
    r"(?P<fragment><!-- fragment -->\s*)?^(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>.*?)^(?P=indent)```$",
    re.DOTALL | re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    code: str
    line: int

    @property
    def file(self):
        """The name under which the reader is to save it, if its first line gives one."""
        match = re.match(r"# ([\w-]+\.(?:py|yaml))\n", self.code)
        return match and match[1]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(page):
    return FENCE.sub("", text_of(page))


def blocks_of(page):
    """Without those that the line `<!-- fragment -->` comes before."""
    text = text_of(page)
    return [
        Block(m["language"], textwrap.dedent(m["code"]), text.count("\n", 0, m.start("code")) + 1)
        for m in FENCE.finditer(text)
        if not m["fragment"]
    ]
