"""A command's last lines: what it made, and a command to paste. A finding's own sentences come from its `Page`."""

import json
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from probekit.api.config import saved_options
from probekit.core.vocabulary import VECTOR_POOLS
from probekit.probes.results import runs_live
from probekit.reports.registry import page_of
from probekit.reports.summary import Results
from probekit.store.results import EXIT_PROBE, LIVE_PROBE, MODEL, PROBE, STACKED_PROBE, read_results
from probekit.store.summary import StoreInfo

_QUESTION = "Ann has 7 pens and buys 5 more. How many pens does she have now?"


def ending(name: str, given: Mapping[str, Any], result: Any) -> Iterator[str]:
    if isinstance(result, Results):
        yield from _after_results(name, result)
    elif name == "report":
        yield Results(read_results(result.parent)).summary()
        yield f"Open {result} in a browser for the tables and figures."
    elif name in ("generate", "grade", "score"):
        yield from _after_traces(name, result)
    elif name == "extract":
        yield from _after_store(result.path, result.describe())
    elif name == "info":
        yield from _after_store(given["store"], result)
    elif name == "export":
        yield f"{result} holds the store's signals, labels and texts."
        yield f"Open it with h5py.File({str(result)!r}), and begin at its groups `traces` and `features`."
    elif name == "templates":
        yield f"Edit the prompts in {result}, and then add --templates {shlex.quote(str(result))} to a command."


def _to(purpose: str, *words: object) -> str:
    """It calls probekit as the user did, since after `make demo` it is not on the path."""
    called, found = Path(sys.argv[0]), shutil.which("probekit")
    program = [str(called)] if called.name == "probekit" else [sys.executable, "-m", "probekit"]
    if found and called.exists() and called.samefile(found):
        program = ["probekit"]
    return f"\nTo {purpose}:\n    {shlex.join([*program, *map(str, words)])}"


def _after_results(name: str, results: Results) -> Iterator[str]:
    folder, action = Path(results), page_of(results).finding().action
    saved, has_report = saved_options(folder), (folder / "report.html").exists() and name != "probe"
    again, limit, tokens = (name, "--config", folder / "config.json"), saved.get("limit"), saved.get("max_new_tokens")
    if has_report:
        yield f"\nOpen {folder / 'report.html'} in a browser for the tables and figures."
    else:
        yield _to("draw the report, with its tables and figures", "report", folder)
    if action == "more problems" and limit:
        yield _to("double the problems, if the set has that many", *again, "--limit", 2 * limit)
    elif action == "more tokens" and tokens:
        longer = f"{folder.resolve()}-longer"
        yield _to("allow responses twice as long", *again, "--max-new-tokens", 2 * tokens, "--out", longer)
    elif action == "use" and name == "train" and saved:
        test = ("eval", "accuracy", "builtin:shifted", "--limit", 50, "--out", folder / "eval")
        yield _to("set it beside the model that it began as", *test, "--model", saved["model"], folder / MODEL)
    elif (action == "use" or name == "demo") and (probe := _live_probe(results)):
        stop = ("--stop", "think") if probe.name == EXIT_PROBE else ()
        watch = ("monitor", "--model", results["model"], "--probe", probe, *stop, "--prompt", _QUESTION)
        yield _to("watch the probe score new answers", *watch, *("--samples", 8) * (name == "demo"))


def _live_probe(results: Results) -> Path | None:
    if "early_exit" in results:
        return Path(results) / EXIT_PROBE
    if not results.get("live") or results.get("label"):
        return None
    if "stack" in results:
        return Path(results) / STACKED_PROBE
    return Path(results) / (PROBE if runs_live(results["selected"]["pool"]) else LIVE_PROBE)


def _after_traces(name: str, path: Path) -> Iterator[str]:
    counts, problems, model = Counter[str](), set(), None
    with path.open("rb") as file:
        for trace in (json.loads(line) for line in file if line.endswith(b"}\n")):  # another shard may be mid-line
            problems.add(trace.get("problem_id"))
            counts["all"] += 1
            counts["cut off"] += trace.get("finish_reason") == "length"
            counts["references"] += bool(trace.get("answer"))
            counts["labelled"] += trace.get("correct") is not None
            counts["right"] += trace.get("correct") is True
            counts["scored"] += trace.get("score") is not None or any(key.endswith("scores") for key in trace)
            model = model or (trace["sampling"].get("model") if isinstance(trace.get("sampling"), dict) else None)
    held = f"{path} holds {counts['all']:,} traces of {len(problems):,} problems"
    if name == "score":
        yield f"{held}, and {counts['scored']:,} of them have a score."
        yield f"Sort or filter them by it, as after pandas.read_json({str(path)!r}, lines=True)."
        return
    if name == "generate":
        yield f"{held}. {counts['cut off']:,} of them reached the token limit."
    else:
        yield f"{held}. Of the {counts['labelled']:,} that could be judged, {counts['right']:,} are right."
    if name == "generate" and counts["references"]:
        yield _to("mark each right or wrong", "grade", path, "--out", path.with_stem(f"{path.stem}-graded"))
    elif counts["all"]:
        which = "" if model else ", with the model that wrote them in place of MODEL"
        yield _to(f"store the model's internal values for them{which}", "extract", path, "--model", model or "MODEL")


def _after_store(path: object, store: StoreInfo) -> Iterator[str]:
    grids = [grid for first in store["signals"].values() for grid in (first, *first.get("also", ()))]
    if store["pending_traces"] or store["unfinished_signals"]:
        yield "\nThe store is unfinished. Run `probekit extract` on its traces, or wait for the other shards."
    elif all(grid["pools"] and set(grid["pools"]).isdisjoint(VECTOR_POOLS) for grid in grids):
        yield (
            "\nThe store has steps or tokens, and no vector for a whole trace. Give `probekit probe` --unit, "
            "--method attention or --early-exit."
        )
    elif store["right"] and store["wrong"]:
        yield _to("train a probe on it", "probe", path, "--out", Path("runs", Path(str(path)).stem))
    else:
        yield (
            "\nA probe of correctness needs both right and wrong traces, which this store lacks. Extract graded "
            "traces, or give `probekit probe` a --label-column."
        )
