"""The options for reading problems and traces."""

from collections.abc import Iterable
from pathlib import Path

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option, seed_option
from probekit.data.memory import MemoryTable
from probekit.data.prompts import PLACEHOLDER

SET = (
    "a file (JSONL, JSON, CSV, TSV, Parquet, Excel), a folder, a glob, a Hub data set, or a name such as gsm8k:train "
    "or builtin:easy"
)
SETS = f"{SET}; several make one set"


def joined_names(sources: Iterable[object]) -> str:
    return " ".join(map(str, sources))


class ColumnOptions(Options):
    limit: int | None = option(
        "use only this many problems of each set, chosen by --seed; a larger limit keeps those of a smaller one",
        None,
        least=1,
    )
    question_column: str | None = option(
        "the column of questions, or a dotted path such as doc.text; the usual names need no option", None
    )
    answer_column: str | None = option(
        "the column of reference answers, or a dotted path; the usual names need no option", None
    )
    context_column: tuple[str, ...] | None = option(
        "columns to put before the question, beside the usual ones such as passage; 'none' leaves those out", None
    )
    answer_lists: str | None = option(
        "whether a list in the column of references holds answers of which any is accepted, or the parts of one, "
        "which all must be given; by default the question decides",
        None,
        choices=("any", "all"),
    )

    @property
    def named(self) -> tuple[str | None, ...]:
        return self.question_column, self.answer_column, *(self.context_column or ())


class ThinkingTagOptions(Options):
    thinking_tags: tuple[str, ...] | None = option(
        "the opening and closing tags of thinking, for a format that probekit does not know", None
    )

    def check(self) -> None:
        if self.thinking_tags and (len(self.thinking_tags) != 2 or not all(map(str.strip, self.thinking_tags))):
            raise ProbekitError("--thinking-tags takes two different tags, such as '<reason>' '</reason>'.")


class TraceOptions(Options):
    traces: tuple[Path | MemoryTable, ...] = option("one or more files of traces, folders or globs", positional=True)
    response_column: str | None = option(
        "the column of responses, or a dotted path; the usual names need no option", None
    )
    text_column: str | None = option("a column of plain texts, which get no question and no chat template", None)
    requests: Path | MemoryTable | None = option(
        "for an OpenAI batch's output: its input, or a table of its questions", None
    )
    tools_as_text: bool = option(
        "write a chat's tool calls into its turns as JSON, for a chat template that would leave them out; likewise "
        "the tools' definitions and results, unless the template takes both",
        False,
    )
    sets: ColumnOptions = ColumnOptions()
    marks: ThinkingTagOptions = ThinkingTagOptions()
    seed: int = seed_option()

    def check(self) -> None:
        if self.text_column and (self.response_column or self.requests or self.sets.question_column):
            raise ProbekitError("--text-column reads texts that have no question or response. Name no such column.")

    @property
    def name(self) -> str:
        return joined_names(self.traces)


class PromptOptions(Options):
    system: str | None = option("a system message, in place of any that the set has; it may name a {column}", None)
    prompt_template: str | None = option(
        f"the user's message, with {PLACEHOLDER} and any {{column}}; in sampling, the default asks for a box",
        None,
    )

    def check(self) -> None:
        if self.prompt_template is not None and PLACEHOLDER not in self.prompt_template:
            raise ProbekitError(f"--prompt-template must hold {PLACEHOLDER}, where the question goes.")


class SetOptions(ColumnOptions):
    """A column that the prompt names tells two problems apart, so reading a set takes the prompt's options too."""

    prompting: PromptOptions = PromptOptions()


class TemplatesOptions(Options):
    """Copy probekit's prompts into a folder, to edit and then give as --templates."""

    out: Path = option("the folder; files that are already there are kept")
