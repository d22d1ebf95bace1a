"""HTML in which everything is escaped unless it was built here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    pass


def tag(name: str, *children: object, **attributes: str) -> Markup:
    listed = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inner = "".join(each if isinstance(each, Markup) else escape(shown(each)) for each in children)
    return Markup(f"<{name}{listed}>{inner}</{name}>")


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def table(header: Sequence[object] | None, rows: Iterable[Sequence[object]]) -> Markup:
    def row(cell: str, values: Sequence[object]) -> Markup:
        return tag("tr", *(tag(cell, each, style="text-align:left") for each in values))

    return tag("table", *([row("th", header)] if header else []), *(row("td", each) for each in rows))


def shown(value: object) -> str:
    if isinstance(value, dict) and "type" in value:
        settings = ", ".join(f"{name}={shown(each)}" for name, each in value.items() if name != "type" and each)
        return f"{value['type']}({settings})"
    if isinstance(value, list):
        return ", ".join(map(shown, value[:20])) + (f" and {len(value) - 20:,} more" if len(value) > 20 else "")
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) and not isinstance(value, bool) else str(value)
