"""The one exception that means "the input needs changing", as opposed to a fault in probekit."""


class ProbekitError(ValueError):
    """A mistake that the user can mend. Its message names the cause and says what to do next."""


def missing_extra(purpose: str, extra: str) -> ProbekitError:
    return ProbekitError(
        f"{purpose} needs probekit's '{extra}' extra. In your clone of probekit, run: pip install '.[{extra}]'"
    )
