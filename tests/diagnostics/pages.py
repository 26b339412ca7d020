"""Reading the HTML forms back."""

import re
from collections import Counter
from xml.etree import ElementTree

HOSTILE = "<script>alert(1)</script><img src=x onerror='a'>\"&amp;"


def parsed(shown):
    """Strictly, so that an unescaped character or an unclosed element is an error."""
    return ElementTree.fromstring(shown._repr_html_())


def text_of(element):
    return " ".join(element.itertext())


def maps(page):
    """For each map, the kind of each square by its row and column."""
    found = []
    for picture in page.iter("svg"):
        if picture.get("aria-label").startswith("chunks"):
            found.append(
                {
                    (int(row), int(column) + step): path.findtext("title")
                    for path in picture.iter("path")
                    for column, row, length in re.findall(r"M(\d+) (\d+)\.5h(\d+)", path.get("d"))
                    for step in range(int(length))
                }
            )
    return found


def kinds(squares):
    return Counter(squares.values())


def assert_inert(page):
    """It runs nothing and fetches nothing."""
    containers = {"div", "span", "pre", "details", "summary", "svg", "path", "title"}
    for element in page.iter():
        assert element.tag in containers | {"table", "tbody", "tr", "td", "th"}
        for name, value in element.items():
            assert not name.startswith("on") and name not in ("src", "href")
            assert "url(" not in value
