"""A generation job: the traces that a file should hold, and sampling those that it lacks."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from probekit.console import progress, say, warn
from probekit.data.problems import Problem, digest
from probekit.data.prompts import user_message
from probekit.data.shards import Shard
from probekit.data.traces import Trace
from probekit.errors import ProbekitError, differences
from probekit.files import exclusive
from probekit.generation.file import TraceFile
from probekit.generation.interface import Completion, Generator, Request, Sampling
from probekit.models.budget import Capacity, Estimate
from probekit.models.text import chat_messages, decode, encode, render_prompt

_LINE_BYTES, _TOKEN_BYTES = 900, 12  # a line's settings; a token's id and text


class Job:
    """Making a job checks the prompts and the file. Only `run` loads the model's weights."""

    def __init__(
        self,
        generator: Generator,
        problems: Sequence[Problem],
        out: Path,
        sampling: Sampling,
        *,
        samples: int,
        seed: int,
        system: str | None,
        template: str | None,
        shard: Shard,
    ) -> None:
        if out.suffix.lower() != ".jsonl":
            raise ProbekitError(f"Traces are written as JSON lines, so --out must end in .jsonl, unlike {out}.")
        self._generator, self._out, self._sampling, self._seed, self._shard = generator, out, sampling, seed, shard
        self._checkpoint = checkpoint = generator.checkpoint
        self._prompts: dict[str, tuple[str, Request]] = {}
        for problem in problems:
            message = user_message(problem.question, template)
            text = render_prompt(checkpoint.tokenizer, message, system)
            ids = tuple(encode(checkpoint.tokenizer, text))
            if len(ids) >= checkpoint.context:
                raise ProbekitError(
                    f"The problem that begins {problem.question[:60]!r} is too long: {len(ids)} tokens leave no "
                    f"room to answer in the context of {checkpoint.name} ({checkpoint.context}). Remove or shorten it."
                )
            self._prompts[problem.problem_id] = text, Request(ids, 0, chat_messages(message, system))
        self._settings = asdict(sampling) | {"seed": seed, "system": system, "prompt_template": template}
        self._settings |= generator.settings() | {
            "config": digest(json.dumps(checkpoint.behaviour, sort_keys=True)),
            "chat_template": digest(str(checkpoint.tokenizer.chat_template)),
        }
        self._wanted = {f"{p.problem_id}-{sample}": (p, sample) for p in problems for sample in range(samples)}
        share = shard.share(self._prompts)
        self._own = [name for name, (problem, _) in self._wanted.items() if problem.problem_id in share]
        done = TraceFile(out, self._check).done
        self._missing = [name for name in self._own if name not in done]

    def longest_traces(self) -> list[tuple[int, int]]:
        """The prompt and response tokens of each missing trace, if it were to run to its limit."""
        prompts = [len(self._prompt(name)[1].prompt_ids) for name in self._missing]
        return [(prompt, min(self._sampling.max_new_tokens, self._checkpoint.context - prompt)) for prompt in prompts]

    def estimate(self) -> tuple[Estimate, Capacity]:
        lengths = list(map(sum, self.longest_traces()))
        memory, capacity = self._generator.memory(lengths)
        disk = sum(_LINE_BYTES + tokens * _TOKEN_BYTES for tokens in lengths)
        return replace(memory, disk=disk, disk_is_a_limit=True), capacity

    def run(self) -> None:
        shard = self._shard
        with exclusive(self._out, f".{shard.index}-of-{shard.count}" if shard.count > 1 else ""):
            self._settings["weights"] = self._generator.fingerprint()
            file = TraceFile(self._out, self._check)
            if missing := sum(name not in file.done for name in self._own):
                self._sample(file, missing)
            else:
                say(f"{self._out} already holds these {len(self._own)} traces.")
                file.append({})  # an empty share still leaves a file
            if shard.count > 1 or not self._generator.in_order:
                file.sort(self._wanted)

    def _sample(self, file: TraceFile, missing: int) -> None:
        recorded = {"model": self._checkpoint.name, "revision": self._checkpoint.revision} | self._settings
        tokens = cut_off = 0
        warnings = Counter[str]()

        def count(drawn: int) -> None:
            nonlocal tokens
            tokens += drawn
            bar.set_postfix(tokens=tokens, refresh=False)
            bar.update(0)

        with progress("generate", len(self._own), "trace", len(self._own) - missing) as bar:
            for completions in self._generator.complete(self._batches(set(file.done)), self._sampling, count):
                traces = [
                    self._trace(name, each, recorded) for name, each in completions.items() if name not in file.done
                ]
                file.append({trace.id: trace.to_line() for trace in traces})
                cut_off += sum(trace.cut_off for trace in traces)
                warnings.update(warning for each in completions.values() for warning in each.warnings)
                bar.update(len(traces))
        for warning, affected in warnings.items():
            warn(f"in {affected} of {missing} new traces, {warning}. Each says so under `warnings`.")
        if cut_off > missing / 4:
            warn(f"{cut_off} of {missing} new traces were cut off. Consider a larger --max-new-tokens.")

    def _batches(self, done: set[str]) -> Iterator[dict[str, Request]]:
        """Rounding depends on the batch, so a resumed job forms the same batches as an unbroken one."""
        size = self._generator.batch_size(len(self._own))
        for start in range(0, len(self._own), size):
            names = self._own[start : start + size]
            if missing := [name for name in names if name not in done]:
                torn = missing == names[-len(missing) :]  # as a kill in the middle of a write leaves it
                yield {name: self._request(name) for name in (names if torn else missing)}

    def _prompt(self, name: str) -> tuple[str, Request]:
        return self._prompts[self._wanted[name][0].problem_id]

    def _request(self, name: str) -> Request:
        return replace(self._prompt(name)[1], seed=int(digest("sample", self._seed, name), 16))

    def _trace(self, name: str, completion: Completion, settings: dict[str, Any]) -> Trace:
        (problem, sample), (prompt, request) = self._wanted[name], self._prompt(name)
        tokenizer = self._checkpoint.tokenizer
        warnings = {"warnings": list(completion.warnings)} if completion.warnings else {}
        return Trace(
            id=name,
            problem_id=problem.problem_id,
            question=problem.question,
            response=decode(tokenizer, completion.token_ids) if completion.text is None else completion.text,
            answer=problem.answer,
            prompt=decode(tokenizer, completion.prompt_ids) if completion.prompt_ids else prompt,
            reasoning=completion.reasoning,
            prompt_token_ids=completion.prompt_ids or list(request.prompt_ids),
            response_token_ids=completion.token_ids,
            finish_reason=completion.finish_reason,
            choices=problem.choices,
            extra=problem.extra | {"sample": sample, "sampling": settings} | warnings,
        )

    def _check(self, record: dict[str, Any], where: str) -> None:
        stored, settings = record["sampling"], self._settings
        if changed := differences({key: stored.get(key) for key in settings}, settings):
            raise ProbekitError(
                f"{where} was sampled another way, from {stored.get('model')}: {changed}. "
                "Use the same model and settings, or give a new --out."
            )
        problem = self._wanted[record["id"]][0] if record["id"] in self._wanted else None
        if problem is None or (problem.question, problem.answer) != (record["question"], record.get("answer")):
            raise ProbekitError(
                f"{where} holds a trace that this command would not make: the set has changed, or --limit or "
                "--samples is smaller than before. Use the earlier set and options, or give a new --out."
            )
