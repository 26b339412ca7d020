"""HTML from parts. Every string is escaped unless it was made here.

Styles are inline and take the page's own colours, so they suit light and dark notebooks alike.
"""

from collections.abc import Iterable, Sequence

from markupsafe import Markup

FAINT = "rgba(128,128,128,.16)"
_CELL = (
    "text-align:left;vertical-align:top;padding:2px 14px 2px 0;border:0;color:inherit;"
    "background:none;white-space:normal;max-width:none"
)


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    given = Markup().join(
        Markup(' {}="{}"').format(key.strip("_").replace("_", "-"), str(value))
        for key, value in attributes.items()
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, given, Markup().join(children))


def page(title: str, *parts: str) -> str:
    return str(
        tag(
            "div",
            tag("div", title, style="font-size:15px;font-weight:600;margin-bottom:6px"),
            *parts,
            # Notebooks would otherwise typeset whatever lies between two dollar signs.
            class_="tex2jax_ignore mathjax_ignore",
            style="font:13px/1.45 system-ui,sans-serif;max-width:900px;overflow-wrap:anywhere",
        )
    )


def section(title: str, *parts: str) -> Markup:
    heading = tag("div", title, style="font-weight:600;margin-bottom:4px")
    rule = "border-top:1px solid rgba(128,128,128,.35);margin-top:10px;padding-top:8px"
    return tag("div", heading, *parts, style=rule)


def note(text: str) -> Markup:
    return tag("div", text, style="opacity:.75;font-size:12px")


def unbroken(text: str) -> Markup:
    return tag("span", text, style="white-space:nowrap")


def labelled(rows: Iterable[Sequence[str]]) -> Markup:
    """A table with a label at the start of each row."""
    label = f"{_CELL};opacity:.75;white-space:nowrap;width:1%"
    return _table(
        [tag("td", first, style=label), *(tag("td", each, style=_CELL) for each in rest)]
        for first, *rest in rows
    )


def headed(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    top = [
        tag("th", each, style=f"{_CELL};opacity:.75;font-weight:400;white-space:nowrap")
        for each in header
    ]
    return _table([top, *([tag("td", each, style=_CELL) for each in row] for row in rows)])


def code(text: str) -> Markup:
    style = (
        f"background:{FAINT};color:inherit;font:12px/1.35 ui-monospace,monospace;padding:8px;"
        "margin:4px 0;max-height:26em;overflow:auto;white-space:pre;border-radius:3px;"
        "scrollbar-color:gray transparent"
    )
    return tag("pre", text, style=style)


def folded(summary: str, *parts: str) -> Markup:
    return tag("details", tag("summary", summary, style="cursor:pointer;display:list-item"), *parts)


def side_by_side(parts: Iterable[str]) -> Markup:
    return tag("div", *parts, style="display:flex;flex-wrap:wrap;gap:4px 22px;margin:4px 0")


def _table(rows: Iterable[Sequence[Markup]]) -> Markup:
    body = tag("tbody", *(tag("tr", *cells, style="background:none") for cells in rows))
    style = (
        "border-collapse:collapse;table-layout:auto;width:100%;margin:0;font:inherit;color:inherit"
    )
    return tag("table", body, style=style)
