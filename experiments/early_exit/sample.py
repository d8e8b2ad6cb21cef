"""Sample the study's traces, or rebuild them from the token ids that are kept beside this file.

python -m experiments.early_exit.sample DATA OUT [--count N | --no-sampling]

Each response's ids are kept as it ends, and a second call samples only the rest. OUT/traces/NAME.jsonl is then what
`probekit generate` writes for OUT/sets/NAME.jsonl.
"""

import argparse
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal, TypedDict

from probekit.core.console import progress, say
from probekit.core.digests import digest
from probekit.core.errors import ProbekitError
from probekit.core.files import exclusive, read_json, write_bytes, write_json
from probekit.data.options import SetOptions
from probekit.data.sets import load_problems
from probekit.data.traces import Trace
from probekit.engines.engine import Engine
from probekit.engines.interface import Completion
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.options import SamplingOptions
from probekit.engines.requests import OPTIONAL_SETTINGS, GenerationConfig, Requests, checkpoint_settings
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.inference.monitoring.tracker import EarlyStop
from probekit.models.model import Model
from probekit.probes.saved import Probe
from probekit.store.settings import differences

TOKENS, SETTINGS = "tokens.jsonl", "settings.json"


@dataclass(frozen=True)
class Protocol:
    model: str
    sets: Mapping[str, int]  # by the folder of its test.jsonl, how many problems
    sampling: Mapping[str, Any]  # keywords of `generate`
    dtype: str = "float32"


STUDY = Protocol(
    "HuggingFaceTB/SmolLM3-3B",
    {"mmlu_stem": 500, "gsm8k": 100},
    {
        "samples": 1,
        "seed": 0,
        "temperature": 0.6,
        "top_p": 0.95,
        "thinking_budget": 1024,
        "max_new_tokens": 2048,
        "batch_size": 40,  # about what the KV cache holds with 24 GB of memory
    },
    "bfloat16",
)


class Kept(TypedDict):
    """A response, without its problem."""

    id: str
    prompt_digest: str
    finish_reason: Literal["stop", "length"]
    fields: dict[str, Any]
    token_ids: list[int]


class Study:
    """Making one loads no weights. It refuses kept responses that this protocol and these sets would not give."""

    def __init__(
        self,
        protocol: Protocol,
        data: Path,
        folder: Path,
        out: Path,
        only: Collection[str] | None = None,
        stop_by: tuple[Probe, float] | None = None,
    ) -> None:
        """`only` has the ids of problems, and `stop_by` is an exit probe and its threshold."""
        options, self._folder, self._out = SamplingOptions.of(protocol.sampling), folder, out
        self._generation = GenerationConfig.of(options)
        engine: Engine = LocalEngine(Model(protocol.model, dtype=protocol.dtype), options.batch_size)
        if stop_by:
            probe, threshold = stop_by
            engine = engine.with_observer(ProbeObserver(probe, engine.checkpoint, EarlyStop("think", threshold)))
        self._engine = engine
        self._sets = {
            name: load_problems(
                _lettered(data / name / "test.jsonl", out / f"sets/{name}.jsonl"), SetOptions(limit=count), options.seed
            )
            for name, count in protocol.sets.items()
        }
        asked = [each for own in self._sets.values() for each in own if only is None or each.problem_id in only]
        self._requests = Requests(engine, asked, self._generation)
        self._add_settings(checkpoint_settings(engine.checkpoint))
        self.kept: dict[str, Kept] = {each["id"]: each for each in map(json.loads, self._whole_lines())}
        for name, each in self.kept.items():
            if name not in self._requests.wanted or not self._requests.has_prompt(each):
                raise ProbekitError(f"{name}, in {folder / TOKENS}, was sampled for another problem or prompt.")

    def sample(self, count: int | None = None) -> None:
        """In the order of the ids, which are hashes, so that the first few are a fair part of both sets."""
        wanted = self._requests.wanted
        missing = {name: self._requests[name] for name in sorted(wanted)[:count] if name not in self.kept}
        if not missing:
            return
        self._add_settings(self._engine.fingerprint())
        write_json(self._folder / SETTINGS, self._requests.settings)
        tokens, whole = 0, sum(map(len, self._whole_lines()))
        with (
            (self._folder / TOKENS).open("ab") as file,
            progress("sample", len(wanted), "trace", len(self.kept)) as bar,
        ):
            file.truncate(whole)
            for drawn, finished in self._engine.generate(missing, self._generation.sampling):
                for name, done in finished.items():
                    prompt = digest(*missing[name].prompt_ids)
                    self.kept[name] = Kept(
                        id=name,
                        prompt_digest=prompt,
                        finish_reason=done.finish_reason,
                        fields=done.fields,
                        token_ids=done.token_ids,
                    )
                    file.write(json.dumps(self.kept[name], separators=(",", ":")).encode() + b"\n")
                    file.flush()
                    os.fsync(file.fileno())
                tokens += drawn
                bar.set_postfix(tokens=tokens, refresh=False)
                bar.update(len(finished))

    def write_traces(self) -> dict[str, list[Trace]]:
        written = {}
        for name, problems in self._sets.items():
            ids = {problem.problem_id for problem in problems}
            wanted = [sample for sample, (problem, _) in self._requests.wanted.items() if problem.problem_id in ids]
            written[name] = traces = [
                self._requests.trace(
                    each["id"], Completion(each["token_ids"], each["finish_reason"], extra=each["fields"])
                )
                for each in filter(None, map(self.kept.get, wanted))
            ]
            write_bytes(self._out / f"traces/{name}.jsonl", b"".join(trace.to_line() for trace in traces))
            reached, cut_off = (
                sum(each.extra.get("budget_reached", False) for each in traces),
                sum(each.cut_off for each in traces),
            )
            say(f"{name}: {len(traces)} of {len(wanted)} traces, {reached} at the budget, {cut_off} cut off.")
        return written

    def _add_settings(self, more: Mapping[str, Any]) -> None:
        """Those that were kept must agree, and they fill in what is not known here."""
        path, settings = self._folder / SETTINGS, self._requests.settings
        settings |= more
        kept = read_json(path) if path.exists() else settings
        if changed := differences(kept, settings, [*settings, *OPTIONAL_SETTINGS]):
            raise ProbekitError(f"{self._folder / TOKENS} was sampled another way: {changed}.")
        settings |= kept

    def _whole_lines(self) -> list[bytes]:
        """A kill may have cut the last one short."""
        path = self._folder / TOKENS
        return [line for line in path.read_bytes().splitlines(True) if line.endswith(b"\n")] if path.exists() else []


def _lettered(source: Path, out: Path) -> str:
    """A copy with the right choice's letter for its index, which probekit refuses where it could be a choice too."""
    rows = map(json.loads, source.read_bytes().splitlines())
    lettered = (row | {"answer": ascii_uppercase[row["answer"]]} if "choices" in row else row for row in rows)
    write_bytes(out, "".join(f"{json.dumps(row)}\n" for row in lettered).encode())
    return str(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the sets")
    parser.add_argument("out", type=Path, help="the folder for the traces, and the sets as they were read")
    parser.add_argument("--count", type=int, help="sample only the first N problems, to do the study in parts")
    parser.add_argument("--no-sampling", action="store_true", help="rebuild what is kept; it needs no weights")
    given, folder = parser.parse_args(), Path(__file__).parent
    if given.no_sampling:
        Study(STUDY, given.data, folder, given.out).write_traces()
        return
    with exclusive(folder / TOKENS):
        study = Study(STUDY, given.data, folder, given.out)
        study.sample(given.count)
        study.write_traces()


if __name__ == "__main__":
    main()
