"""The pages' links, and the pages that must agree with the code."""

import importlib
import re
import runpy
import tomllib

import pytest
from docs.pages import PAGES, ROOT, prose_of, text_of

from fedpersonal.registry import METHODS, METRICS


def anchors(page):
    """As GitHub makes them."""
    found = []
    for heading in re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE):
        found.append(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-"))
    return {f"{a}-{n}" if (n := found[:at].count(a)) else a for at, a in enumerate(found)}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose_of(page))
    return [target for target in targets if not re.match(r"\w+:", target)]


def resolves(folder, target):
    name, _, anchor = target.partition("#")
    return (folder / name).exists() and (not anchor or anchor in anchors(folder / name))


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    path = ROOT / page
    targets = [path.name * link.startswith("#") + link for link in links(page)]
    assert [target for target in targets if not resolves(path.parent, target)] == []


def test_pages_that_the_source_names_exist():
    folders = "src", "clients", "experiments", "strategies"
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.*")]
    texts = [path.read_text() for path in files if path.suffix in (".py", ".yaml", ".sh")]
    named = re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", "\n".join(texts))
    assert named
    assert [target for target in named if not resolves(ROOT, target)] == []


def test_the_readme_lists_every_page():
    assert {page for page in PAGES if page.startswith("docs/")} <= set(links("README.md"))


def test_the_settings_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/generate_settings.py"))["page"]()
    assert text_of("docs/settings.md") == page, "run: python docs/generate_settings.py"


def test_every_method_and_metric_is_described():
    methods = text_of("docs/methods.md") + text_of("docs/advpl.md")
    assert [name for name in METHODS.built_in if f"`{name}`" not in methods] == []
    assert [
        name for name in METRICS.built_in if f"`{name}`" not in text_of("docs/metrics.md")
    ] == []


def test_the_promised_names_are_the_exported_ones():
    promised, module = {}, None
    for first, names in re.findall(
        r"^\| (?:`(\S+)` )?\| (`.*?) \|", text_of("docs/compatibility.md"), re.MULTILINE
    ):
        module = first or module
        promised.setdefault(module, set()).update(re.findall(r"`(\w+)`", names))
    parts = "", ".methods", ".datasets", ".strategies", ".clients"
    modules = [importlib.import_module(f"fedpersonal{part}") for part in parts]
    assert promised == {module.__name__: set(module.__all__) for module in modules}


def test_the_layers_are_listed_as_they_are_checked():
    contract = tomllib.loads(text_of("pyproject.toml"))["tool"]["importlinter"]["contracts"][0]
    checked = [set(layer.split(" | ")) for layer in contract["layers"] if layer != "__main__"]
    table = text_of("docs/development.md").partition("## Layers")[2]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    assert [set(re.findall(r"`(\w+)(?:/|\.py)`", row)) for row in rows] == checked
