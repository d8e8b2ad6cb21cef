"""Putting a question into the user's message, and the template files of every other prompt."""

import re
from collections.abc import Mapping
from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.core.files import create
from probekit.data.tables import read_text

PLACEHOLDER = "{question}"
DEFAULT_TEMPLATE = PLACEHOLDER + "\n\nWork it out step by step, then give the final answer inside \\boxed{}."
TEMPLATES = Path(__file__).with_name("templates")
_SOLVE_IT = re.compile(r"Please reason step by step,? and put your final answer within \\boxed\{\}\.?\s*$")
_FIELD = re.compile(r"(?<!\\boxed)\{([a-z_]{3,})\}")


def user_message(question: str, template: str | None) -> str:
    """The default template is left off a question that already asks for a box. Other braces stay as typed."""
    if template is None:
        template = PLACEHOLDER if "\\boxed{}" in question else DEFAULT_TEMPLATE
    return template.replace(PLACEHOLDER, question)


def fill(template: str, values: Mapping[str, str]) -> str:
    """In one pass, so that braces within a value stay text."""
    return _FIELD.sub(lambda field: values.get(field[1], field[0]), template)


class Templates:
    """probekit's prompts, but for those that a file of the same name in `folder` replaces."""

    def __init__(self, folder: Path | None = None) -> None:
        self.texts = {path.stem: read_text(path).strip() for path in TEMPLATES.glob("*.txt")}
        self.replaced: list[str] = []
        if folder is None:
            return
        if not (paths := sorted(folder.glob("[!.]*.[tT][xX][tT]"))):
            raise ProbekitError(f"{folder} holds no .txt files. Fill it with `probekit templates --out {folder}`.")
        for path in paths:
            if (name := path.stem.lower()) not in self.texts:
                listed = ", ".join(f"{name}.txt" for name in sorted(self.texts))
                raise ProbekitError(f"{path} is no template's name. Remove it, or use one of: {listed}.")
            text = read_text(path).strip()
            if lost := set(_FIELD.findall(self.texts[name])) - set(_FIELD.findall(text)):
                raise ProbekitError(f"{path} lacks {{{min(lost)}}}. Put it where that text should go.")
            if text != self.texts[name]:
                self.texts[name] = text
                self.replaced.append(name)

    def __call__(self, name: str, **values: str) -> str:
        """A set's own request for a solution is left off the question, since it may contradict the prompt."""
        if "question" in values:
            values["question"] = _SOLVE_IT.sub("", values["question"]).rstrip()
        return fill(self.texts[name], values)


def copy_templates(out: Path) -> Path:
    for path in TEMPLATES.glob("*.txt"):
        create(out / path.name, path.read_bytes())
    return out
