"""The HTML page: one file, which needs no network."""

import base64
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from probekit.core.files import write_bytes
from probekit.reports import downloads, glossary, wording
from probekit.reports.page import Page

PAGE_BYTES = 9_900_000
_TAG_BYTES = 300  # around each embedded file
_TEMPLATES = Path(__file__).parent / "templates"


class _Image(NamedTuple):
    least_width: int
    png: str = ""  # in base64; empty if the page has no room for it
    pdf: str = ""


class _Script(NamedTuple):
    source: str
    digest: str  # the page runs no script but the one with this


class _Sections(NamedTuple):
    html: Markup
    headings: list[tuple[str, Markup]]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _with_anchors(body: str) -> _Sections:
    """Users' text is escaped by now, so every heading is ours."""
    headings = list[tuple[str, Markup]]()

    def anchored(found: re.Match[str]) -> str:
        headings.append((re.sub(r"\W+", "-", found[1].lower()).strip("-"), Markup(found[1])))
        return f'<h2 id="{headings[-1][0]}">{found[1]}</h2>'

    return _Sections(Markup(re.sub("<h2>(.*?)</h2>", anchored, str(body))), headings)


def _with_code(text: str) -> Markup:
    return Markup(re.sub("`(.*?)`", r"<code>\1</code>", str(escape(text))))


def write_page(page: Page[Any], widths: Mapping[str, int]) -> Path:
    """`widths` has each figure that was drawn, with the least at which its text can be read."""
    folder, results = page.folder, page.results
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([page.template.parent, _TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"base64": _base64, "with_anchors": _with_anchors, "with_code": _with_code}
    source = (_TEMPLATES / "viewer.js").read_text("utf-8")
    modules = {each.__name__.rpartition(".")[2]: each for each in (downloads, glossary, wording, *page.helpers)}
    template = environment.get_template(page.template.name, globals=modules)
    content = {"page": page, "results": results, "finding": page.finding()}

    def rendered(images: Mapping[str, _Image]) -> bytes:
        script = _Script(source, _base64(hashlib.sha256(source.encode()).digest()))
        return template.render(content, images=images, script=script).encode(errors="replace")

    images = {name: _Image(width) for name, width in widths.items()}
    room = PAGE_BYTES - len(rendered(images))
    for kind in ("png", "pdf"):
        for path in sorted(
            (folder / f"figures/{name}.{kind}" for name in widths), key=lambda each: each.stat().st_size
        ):
            size = 4 * path.stat().st_size // 3 + _TAG_BYTES
            if size <= room:
                encoded: Any = {kind: _base64(path.read_bytes())}
                images[path.stem], room = images[path.stem]._replace(**encoded), room - size
    write_bytes(folder / "report.html", rendered(images))
    return folder / "report.html"
