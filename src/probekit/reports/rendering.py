"""The HTML page: one file, which needs no network."""

import base64
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from probekit.core.files import write_bytes
from probekit.reports import downloads, glossary, wording
from probekit.reports.page import Page

PAGE_BYTES = 9_900_000
_TAG_BYTES = 300  # around each embedded file
_TEMPLATES = Path(__file__).parent / "templates"


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _with_anchors(body: str) -> tuple[Markup, list[tuple[str, Markup]]]:
    """The body, and each open section's anchor and heading. `<h2 folded>` starts one that opens when it is touched.

    Users' text is escaped by now, so every heading is ours.
    """
    headings = list[tuple[str, Markup]]()

    def section(found: re.Match[str]) -> str:
        folded, title, content = found.groups()
        anchor = re.sub(r"\W+", "-", title.lower()).strip("-")
        heading = f'<h2 id="{anchor}">{title}</h2>'
        if folded:
            return f'<details class="section"><summary>{heading}</summary>{content}</details>'
        headings.append((anchor, Markup(title)))
        return heading + content

    return Markup(re.sub(r"<h2( folded)?>(.*?)</h2>(.*?)(?=<h2|\Z)", section, str(body), flags=re.S)), headings


def _with_code(text: str) -> Markup:
    return Markup(re.sub("`(.*?)`", r"<code>\1</code>", str(escape(text))))


def write_page(page: Page[Any], widths: Mapping[str, int]) -> Path:
    """`widths` has each figure that was drawn, with the least at which its text can be read."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([page.template.parent, _TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"base64": _base64, "with_anchors": _with_anchors, "with_code": _with_code}
    environment.filters["feature_name"] = wording.feature_name
    modules = {each.__name__.rpartition(".")[2]: each for each in (downloads, glossary, wording, *page.helpers)}
    template = environment.get_template(page.template.name, globals=modules)
    script = (_TEMPLATES / "viewer.js").read_text("utf-8")
    digest = _base64(hashlib.sha256(script.encode()).digest())  # the page runs no script but the one with this
    content = {"page": page, "results": page.results, "finding": page.finding(), "script": script, "digest": digest}

    # Figures are embedded for as long as there is room: pictures before PDFs, and the smallest first.
    images: dict[str, dict[str, object]] = {name: {"least_width": width} for name, width in widths.items()}
    room = PAGE_BYTES - len(template.render(content, images=images).encode(errors="replace"))
    for kind in ("png", "pdf"):
        files = {name: _base64((page.folder / f"figures/{name}.{kind}").read_bytes()) for name in widths}
        for name in sorted(files, key=lambda name: len(files[name])):
            size = len(files[name]) + _TAG_BYTES
            if size <= room:
                images[name][kind] = files[name]
                room -= size
    path = page.folder / "report.html"
    write_bytes(path, template.render(content, images=images).encode(errors="replace"))
    return path
