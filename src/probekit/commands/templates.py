"""`templates`: probekit's prompts, as files to edit."""

from pathlib import Path

from probekit.commands.options import TemplatesOptions
from probekit.commands.schema import command
from probekit.core.files import create
from probekit.data.prompts import TEMPLATES


@command(TemplatesOptions)
def templates(options: TemplatesOptions) -> Path:
    """Copy each prompt into `out`, unless a file of its name is there, and return the folder."""
    for path in TEMPLATES.glob("*.txt"):
        create(options.out / path.name, path.read_bytes())
    return options.out
