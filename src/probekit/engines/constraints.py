"""What a reply can be made to end in, such as a label."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from probekit.data.traces import Trace
from probekit.data.verdicts import LabelParser

_LEAST_FOR_A_VERDICT = 0.1


@dataclass(frozen=True)
class OutputConstraint:
    """After `lead` comes the likeliest of the `options`, or else what the model writes, up to `closing`."""

    name: str
    lead: str
    is_met: Callable[[Trace], bool]  # by a reply as it is
    options: Mapping[str, str] = field(default_factory=dict)  # each label's word
    closing: str = ""
    limit: int = 256  # of the tokens that the model writes
    # The end of a reply that meets it, from where its label is given. Without this, such a reply gets no likelihoods.
    statement: Callable[[str], str] | None = None
    synonyms: Mapping[str, str] = field(default_factory=dict)  # the label of each other word that counts towards one
    least: float = 0.0  # no option is chosen unless they have this probability together

    @property
    def is_boxed(self) -> bool:
        return self.lead.endswith("\\boxed{")


def label_constraint(parser: LabelParser) -> OutputConstraint:
    """Each label is offered by its first word."""
    options = {label: word for word, label in reversed(list(parser.words.items()))}
    lead = f"{parser.key.capitalize()}:"
    return OutputConstraint(
        parser.key,
        lead,
        lambda reply: bool(not reply.cut_off and parser.read(reply.reply)),
        dict(sorted(options.items())),
        statement=parser.statement,
    )


def verdict_constraint(parser: LabelParser, always_likelihoods: bool = False) -> OutputConstraint:
    """For a judge, whose label measures something else. Odds among words that it would hardly say are no verdict."""
    statement = parser.statement if always_likelihoods else None
    return replace(label_constraint(parser), statement=statement, synonyms=parser.words, least=_LEAST_FOR_A_VERDICT)


def forced(reply: Trace) -> list[str]:
    """The names of the constraints that the reply did not meet by itself."""
    return reply.extra.get("forced", [])


def likelihoods(reply: Trace) -> dict[str, float] | None:
    """Each label's probability, out of those offered, before the reply gives one."""
    return reply.extra.get("likelihoods")
