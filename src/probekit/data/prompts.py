"""Putting a question into the user's message."""

PLACEHOLDER = "{question}"
DEFAULT_TEMPLATE = PLACEHOLDER + "\n\nWork it out step by step, then give the final answer inside \\boxed{}."


def user_message(question: str, template: str | None) -> str:
    """The default template is left off a question that already asks for a box. Other braces stay as typed."""
    if template is None:
        template = PLACEHOLDER if "\\boxed{}" in question else DEFAULT_TEMPLATE
    return template.replace(PLACEHOLDER, question)
