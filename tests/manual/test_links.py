"""Every relative link leads somewhere, and the README leads to every page."""

import pytest

from tests.manual.pages import PAGES, ROOT, anchors, links, read, section


def broken(page, text):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        is_ours = target.exists() and target.resolve().is_relative_to(ROOT.resolve())
        return is_ours and (not anchor or anchor in anchors(target.read_text()))

    return [link for link in links(text) if "://" not in link and not leads_somewhere(link)]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_anchor_leads_somewhere(page):
    assert broken(page, read(page)) == []


def test_a_missing_file_or_anchor_is_noticed():
    text = "[a](api.md#routes) [b](api.md#roots) [c](#errors) [d](#errs) [`e`](none.md) [f](../LICENSE)"
    assert broken("docs/api.md", text) == ["api.md#roots", "#errs", "none.md"]


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(links(section("README.md", "Documentation"))) == {"README.md"}
