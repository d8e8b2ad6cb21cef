"""A generation job: the traces that a file should hold, and appending those that it lacks."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from probekit.console import progress, say, warn
from probekit.data.problems import Problem, digest
from probekit.data.prompts import user_message
from probekit.data.traces import FORMAT_VERSION, Trace
from probekit.errors import ProbekitError
from probekit.files import check_version, exclusive
from probekit.generation.interface import Completion, Request, Sampling
from probekit.generation.local import LocalGenerator
from probekit.models.budget import Estimate
from probekit.models.model import Model
from probekit.models.text import decode, encode, render_prompt

_LINE_START = b'{"format_version"'
_LINE_BYTES, _TOKEN_BYTES = 900, 12  # a line's settings; a token's id and text


class Job:
    """Making a job checks the prompts and the file. Only `run` loads the model's weights."""

    def __init__(
        self,
        model: Model,
        problems: Sequence[Problem],
        out: Path,
        sampling: Sampling,
        *,
        samples: int,
        seed: int,
        system: str | None,
        template: str | None,
    ) -> None:
        if out.suffix.lower() != ".jsonl":
            raise ProbekitError(f"Traces are written as JSON lines, so --out must end in .jsonl, unlike {out}.")
        self._model, self._out, self._sampling, self._seed = model, out, sampling, seed
        self._settings = asdict(sampling) | {
            "seed": seed,
            "system": system,
            "prompt_template": template,
            "dtype": model.dtype_name,
        }
        self._prompts: dict[str, tuple[str, tuple[int, ...]]] = {}
        for problem in problems:
            text = render_prompt(model.tokenizer, user_message(problem.question, template), system)
            ids = tuple(encode(model.tokenizer, text))
            if len(ids) >= model.context:
                raise ProbekitError(
                    f"The problem that begins {problem.question[:60]!r} is too long: {len(ids)} tokens leave no "
                    f"room to answer in the context of {model.name} ({model.context}). Remove or shorten it."
                )
            self._prompts[problem.problem_id] = text, ids
        self._wanted = {f"{p.problem_id}-{sample}": (p, sample) for p in problems for sample in range(samples)}
        self._generator = LocalGenerator(model)
        done, _ = self._finished(self._settings)
        self._missing = [name for name in self._wanted if name not in done]

    def longest_traces(self) -> list[tuple[int, int]]:
        """The prompt and response tokens of each missing trace, if it were to run to its limit."""
        prompts = [len(self._prompts[self._wanted[name][0].problem_id][1]) for name in self._missing]
        return [(prompt, min(self._sampling.max_new_tokens, self._model.context - prompt)) for prompt in prompts]

    def estimate(self, batch_size: int | None) -> Estimate:
        model, generator, traces = self._model, self._generator, self.longest_traces()
        longest, rows = max(map(sum, traces), default=0), min(len(traces), batch_size or generator.batch_size)
        logits = 3 * 4 * model.config.vocab_size
        return Estimate(
            disk=sum(_LINE_BYTES + (prompt + response) * _TOKEN_BYTES for prompt, response in traces),
            disk_is_a_limit=True,
            weights=model.weight_bytes,
            working=int(1.25 * min(rows * longest, generator.room) * model.sizes.cache_bytes)
            + rows * logits
            + min(rows * longest, max(longest, model.batch_tokens)) * model.sizes.block_bytes,
            least_working=logits,
        )

    def run(self, batch_size: int | None) -> None:
        model = self._model
        settings = self._settings | {"weights": model.fingerprint}
        with exclusive(self._out):
            done, whole_bytes = self._finished(settings)
            missing = [name for name in self._wanted if name not in done]
            if not missing:
                say(f"{self._out} already holds these {len(done)} traces.")
                return
            size = batch_size or self._generator.batch_size
            recorded = {"model": model.name, "revision": model.revision} | settings
            tokens = cut_off = 0

            def count(drawn: int) -> None:
                nonlocal tokens
                tokens += drawn
                bar.set_postfix(tokens=tokens, refresh=False)
                bar.update(0)

            with (
                self._out.open("ab") as file,
                progress("generate", len(self._wanted), "trace", len(done)) as bar,
            ):
                file.truncate(whole_bytes)
                for start in range(0, len(missing), size):
                    names = missing[start : start + size]
                    completions = self._generator.generate(list(map(self._request, names)), self._sampling, count)
                    for name, completion in zip(names, completions, strict=True):
                        trace = self._trace(name, completion, recorded)
                        file.write(trace.to_line())
                        file.flush()
                        cut_off += trace.cut_off
                        bar.update()
                    os.fsync(file.fileno())
        if cut_off > len(missing) / 4:
            warn(f"{cut_off} of {len(missing)} new traces were cut off. Consider a larger --max-new-tokens.")

    def _request(self, name: str) -> Request:
        problem, _ = self._wanted[name]
        return Request(self._prompts[problem.problem_id][1], int(digest("sample", self._seed, name), 16))

    def _trace(self, name: str, completion: Completion, settings: dict[str, Any]) -> Trace:
        problem, sample = self._wanted[name]
        prompt, prompt_ids = self._prompts[problem.problem_id]
        return Trace(
            id=name,
            problem_id=problem.problem_id,
            question=problem.question,
            response=decode(self._model.tokenizer, completion.token_ids),
            answer=problem.answer,
            prompt=prompt,
            prompt_token_ids=list(prompt_ids),
            response_token_ids=completion.token_ids,
            finish_reason=completion.finish_reason,
            choices=problem.choices,
            extra=problem.extra | {"sample": sample, "sampling": settings},
        )

    def _finished(self, settings: dict[str, Any]) -> tuple[set[str], int]:
        """The ids in the file, and its size without a last line that a kill cut short."""
        done: set[str] = set()
        size = 0
        if self._out.exists():
            with self._out.open("rb") as file:
                for number, line in enumerate(file, 1):
                    if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                        break
                    size += len(line)
                    if line.strip():
                        done.add(self._own_id(line, f"{self._out}, line {number}", settings))
        return done, size

    def _own_id(self, line: bytes, where: str, settings: dict[str, Any]) -> str:
        try:
            record = json.loads(line)
            name, question, stored = record["id"], record["question"], dict(record["sampling"])
        except (ValueError, KeyError, TypeError):
            raise ProbekitError(f"{where} is not a trace that `generate` wrote. Give a new --out.") from None
        check_version(record, FORMAT_VERSION, where)
        if changed := [key for key, value in settings.items() if stored.get(key) != value]:
            differences = "; ".join(f"{key} {stored.get(key)!r} there, {settings[key]!r} here" for key in changed)
            raise ProbekitError(
                f"{where} was sampled another way, from {stored.get('model')}: {differences}. "
                "Use the same model and settings, or give a new --out."
            )
        problem = self._wanted[name][0] if name in self._wanted else None
        if problem is None or (problem.question, problem.answer) != (question, record.get("answer")):
            raise ProbekitError(
                f"{where} holds a trace that this command would not make: the set has changed, or --limit or "
                "--samples is smaller than before. Use the earlier set and options, or give a new --out."
            )
        return name
