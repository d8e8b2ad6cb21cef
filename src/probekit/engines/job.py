"""`generate`: the traces that a file should hold, and sampling those that it lacks."""

import copy
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from probekit.core.console import progress, say, warn
from probekit.core.errors import ProbekitError
from probekit.core.files import exclusive
from probekit.core.job import Job
from probekit.core.resources import ResourceEstimate
from probekit.data.problem_fields import with_problem_fields
from probekit.data.problems import Problem
from probekit.data.sets import load_problems
from probekit.data.shards import Shard
from probekit.data.trace_files import require_jsonl
from probekit.data.traces import Trace
from probekit.engines.engine import Engine
from probekit.engines.file import Record, TraceFile
from probekit.engines.interface import Completion, cut_off_at
from probekit.engines.options import GenerateOptions
from probekit.engines.registry import open_engine
from probekit.engines.requests import (
    OPTIONAL_SETTINGS,
    GenerationConfig,
    Requests,
    changed_since,
    checkpoint_settings,
    name_refusals,
)

_LINE_BYTES, _TOKEN_BYTES = 900, 12  # a line's settings; a token's id and text
_OF_SOME_ENGINES = ("engine", "steering", "stop")


class GenerationJob(Job[Path]):
    name = "generate"

    def __init__(
        self,
        engine: Engine,
        problems: Sequence[Problem],
        out: Path,
        generation: GenerationConfig,
        shard: Shard = Shard(),
        skips_refused: bool = False,
        is_users_file: bool = False,
    ) -> None:
        """Traces that a server refuses are left out. When the rest are done, that is an error unless it skips them.

        A file in a folder of results is left as a fresh job would leave it, and any other traces move to a file beside
        it. In a file that the user named, every trace keeps its place, so one that is not wanted is refused.
        """
        self._is_users_file, self._is_prepared = is_users_file, False
        require_jsonl(out)
        self._skips_refused, self.refused = skips_refused, dict[str, str]()  # why, by name
        self._engine, self.out, self._sampling, self._shard = engine, out, generation.sampling, shard
        self._requests = Requests(engine, problems, generation)
        self._settings, self._wanted = self._requests.settings, self._requests.wanted
        self._settings |= checkpoint_settings(engine.checkpoint)
        share = shard.share(problem.problem_id for problem in problems)
        self._own = [name for name, (problem, _) in self._wanted.items() if problem.problem_id in share]
        self._file = TraceFile(out, self._present)

    @classmethod
    @contextmanager
    def open(cls, options: GenerateOptions) -> Iterator[Self]:
        problems = load_problems(options.problems, options.sets, options.sampling.seed)
        generation, shard = GenerationConfig.of(options.sampling, options.reply), Shard.parse(options.array.shard)
        with open_engine(options) as engine:
            yield cls(engine, problems, options.out, generation, shard, is_users_file=True)

    def only(self, names: Container[str]) -> Self:
        """The same job for some of its traces."""
        part = copy.copy(self)
        part._own = [name for name in self._own if name in names]
        return part

    def longest_traces(self) -> list[tuple[int, int]]:
        """The prompt and response tokens of each missing trace, if it were to run to its limit."""
        context_length = self._engine.checkpoint.context_length
        prompts = map(self._requests.prompt_tokens, self._missing)
        return [(prompt, min(self._sampling.max_new_tokens, context_length - prompt)) for prompt in prompts]

    def estimate(self) -> ResourceEstimate:
        lengths = list(map(sum, self.longest_traces()))
        disk = sum(_LINE_BYTES + tokens * _TOKEN_BYTES for tokens in lengths)
        return replace(self._engine.memory(lengths), disk=disk, disk_is_a_limit=True)

    def lock(self) -> AbstractContextManager[object]:
        shard = self._shard
        return exclusive(self.out, f".{shard.index}-of-{shard.count}" if shard.count > 1 else "")

    def prepare(self) -> None:
        self._settings |= self._engine.fingerprint()
        self._is_prepared = True
        self._file = file = TraceFile(self.out, self._present)
        if file.unused:
            say(f"{len(file.unused)} earlier trace(s) are not among those asked for, and move to {file.unused_path}.")
            file.rewrite()
        if self._missing:
            file.take_back()

    def finished(self) -> str | None:
        return None if self._missing else f"these {len(self._own)} traces"

    def run(self) -> None:
        file, requests = self._file, {name: self._requests[name] for name in self._missing}
        tokens, tally = 0, _Tally(len(requests))
        if self._keeps_places:
            file.mark()
        with progress("generate", len(self._own), "trace", len(self._own) - len(requests)) as bar:
            for drawn, finished in self._engine.generate(requests, self._sampling):
                self.refused |= {name: each.refusal for name, each in finished.items() if each.refusal}
                traces = [self._requests.trace(name, each) for name, each in finished.items() if not each.refusal]
                if traces:
                    file.append({trace.id: trace.to_line() for trace in traces})
                tally.add(traces, finished)
                tokens += drawn
                bar.set_postfix(tokens=tokens, refresh=False)
                bar.update(len(traces))
        tally.warn()

    def finish(self) -> Path:
        file = self._file
        if self._shard.count > 1 or not self.out.exists():
            file.append({})  # to see what other shards have added. An empty share still leaves a file
        if self._keeps_places:
            file.rewrite([*file.before_mark(), *self._wanted])
            file.unmark()
        else:
            is_last = self._shard.count == 1 or self._wanted.keys() <= {*file.done, *self.refused}
            file.rewrite(self._wanted if is_last else ())
        refused = [(self._wanted[name][0], self.refused[name]) for name in self._missing if name in self.refused]
        if refused and not (self._skips_refused and file.done):
            raise ProbekitError(f"{name_refusals(refused)}\n{self.out} holds the other {len(file.done)} traces.")
        if refused:
            warn(name_refusals(refused))
        return self.out

    @property
    def _keeps_places(self) -> bool:
        return self._is_users_file and self._shard.count == 1

    @property
    def _missing(self) -> list[str]:
        return [name for name in self._own if name not in self._file.done]

    def _present(self, record: Record, where: str) -> Record | None:
        name, changed = record["id"], changed_since(record, self._settings, (*OPTIONAL_SETTINGS, *_OF_SOME_ENGINES))
        if changed:
            raise ProbekitError(
                f"{where} was sampled another way, from {record['sampling'].get('model')}: {changed}. "
                "Use the same model and settings, or give a new --out."
            )
        cause = self._why_unwanted(record)
        if not cause:
            return with_problem_fields(record, self._wanted[name][0])
        if not self._is_users_file:
            return None
        raise ProbekitError(
            f"{where} holds a trace that this command would not make, {name}: {cause}. Use the earlier set and "
            "options, move that problem's lines to another file, or give a new --out."
        )

    def _why_unwanted(self, record: Record) -> str | None:
        if record["id"] not in self._wanted:
            return "its problem was removed from the set or reworded, or --limit or --samples is smaller than before"
        if not self._requests.has_prompt(record):
            return "its prompt has changed, with its question, system message or another column"
        cut_at = cut_off_at(record.get("warnings", ()))
        if cut_at and self._is_prepared and cut_at < self._engine.context_limit():  # which may start the engine
            return f"it was cut off by a context of {cut_at} tokens, and there is now more room"
        return None


class _Tally:
    """What the user should be told of the new traces."""

    def __init__(self, total: int) -> None:
        self._total, self._cut_off, self._unclear, self._warnings = total, 0, 0, Counter[str]()
        self._at_budget = self._stopped = self._still_thinking = 0

    def add(self, traces: Sequence[Trace], completions: Mapping[str, Completion]) -> None:
        for trace in traces:
            self._warnings.update(completions[trace.id].warnings)
            self._cut_off += trace.cut_off and not completions[trace.id].extra.get("abandoned")
            self._at_budget += bool(completions[trace.id].extra.get("budget_reached"))
            self._stopped += bool(completions[trace.id].extra.get("stopped_thinking"))
            self._still_thinking += trace.reply is None
            self._unclear += not trace.extra.get("chosen_priority", True)

    def warn(self) -> None:
        new = f"of {self._total} new traces"
        if self._at_budget:
            say(f"{self._at_budget} {new} reached the thinking budget. Each says so under `budget_reached`.")
        if self._stopped:
            say(f"The probe stopped the thinking of {self._stopped} {new}. Each says so under `stopped_thinking`.")
        for warning, affected in self._warnings.items():
            warn(f"in {affected} {new}, {warning}. Each says so under `warnings`.")
        if self._unclear:
            warn(f"in {self._unclear} {new}, the metacognition block was not closed or named no priority.")
        if self._cut_off > self._total / 4:
            budget = ", or a --thinking-budget" if self._still_thinking else ""
            warn(f"{self._cut_off} {new} were cut off. Consider a larger --max-new-tokens{budget}.")
