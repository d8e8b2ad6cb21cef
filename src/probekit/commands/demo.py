"""`demo`: the whole job, small enough for a laptop."""

from typing import Any

from probekit.commands.options import DemoOptions
from probekit.commands.run import run
from probekit.commands.schema import command


@command(DemoOptions)
def demo(options: DemoOptions) -> dict[str, Any]:
    """Run every stage on SmolLM2-135M-Instruct and easy built-in problems, and return the results."""
    return run(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        train=["builtin:easy"],
        test=["builtin:shifted"],
        out=options.out,
        limit=32,
        samples=4,
        max_new_tokens=112,
        temperature=0.7,
        prompt_template="{question}",  # a model this small is only confused by an instruction to box its answer
    )
