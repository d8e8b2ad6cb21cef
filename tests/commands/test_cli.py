import ast
import inspect
import json
import re
import shlex
import subprocess
import sys
from dataclasses import MISSING
from pathlib import Path
from typing import Any

import pytest
from packaging.requirements import Requirement
from support.planted import plant
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit.api.command import COMMANDS
from probekit.api.config import save_config
from probekit.cli.endings import ending
from probekit.cli.main import main
from probekit.cli.usual import USUAL
from probekit.reports.page import Finding
from probekit.reports.pages.probe import ProbePage
from probekit.reports.summary import Results


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "probekit", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--max-new-tokens" in done.stdout
    assert "argparse" in imported
    assert not imported & {"numpy", "torch", "pandas", "tqdm"}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_about_a_dozen_options_and_says_how_to_see_the_rest(name, capsys):
    def shown(option):
        with pytest.raises(SystemExit, match="0"):
            main([name, option])
        text = capsys.readouterr().out
        return " ".join(text.split()), set(re.findall(r"^  (?:--)?([a-z][a-z-]*)", text, re.MULTILINE)) - {"json"}

    (text, few), (_, every) = shown("--help"), shown("--help-all")
    fields = {key.replace("_", "-"): item for key, item in COMMANDS[name].fields.items() if item.type is not Any}
    assert every == {*fields, "help-all"} and len(few - {"help-all"}) <= 12
    required = {key for key, item in fields.items() if item.default is MISSING}
    assert few == {*required, *USUAL[name].replace("_", "-").split(), "help-all"}
    assert few == every or f"--help-all` shows {len(every - few)} more" in text


def test_a_misspelt_option_is_corrected(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "builtin", "--model", "m", "--out", "t.jsonl", "--thinking-budjet", "9"])
    assert "Did you mean --thinking-budget? See `probekit generate --help-all`" in capsys.readouterr().err


@pytest.mark.heavy
def test_each_stage_ends_with_a_command_that_runs_the_next(guesser, picks, tmp_path, monkeypatch, capsys, no_umap):
    monkeypatch.chdir(tmp_path)
    words = ["generate", picks(range(10, 40)), "--model", str(guesser), "--out", "it's a.jsonl", "--samples", "4"]
    words += ["--max-new-tokens", "12", "--prompt-template", "{question}"]
    printed = {}
    for _ in range(5):
        fewer = {"extract": ["--signals", "mlp", "--layers", "0", "--pool", "mean"]}.get(words[0], [])
        assert main([*words, *fewer]) == 0
        printed[words[0]] = capsys.readouterr()
        if words[0] != "report":
            python, *_ = called = shlex.split(printed[words[0]].err.splitlines()[-1])
            assert python == sys.executable
            words = called[3:]
    assert list(printed) == ["generate", "grade", "extract", "probe", "report"]
    assert printed["generate"].out == "it's a.jsonl\n" and "holds 120 traces of 30 problems" in printed["generate"].err
    right = sum(each["correct"] is True for each in read_jsonl(tmp_path / "it's a-graded.jsonl"))
    assert f"could be judged, {right} are right" in printed["grade"].err
    finding = printed["probe"].out
    assert finding.splitlines()[-1].startswith("Next: ") and "  " not in finding and finding in printed["report"].err


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("more problems", "run --config out/config.json --limit 60"),
        ("more tokens", "run --config out/config.json --max-new-tokens 128 --out "),
        ("use", "monitor --model m --probe out/stacked-probe --prompt "),
        (None, "Open out/report.html"),
    ],
)
def test_the_command_to_paste_is_the_step_that_the_finding_advises(action, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    Path("out/report.html").touch()
    save_config(Path("out"), "run", {"limit": 30, "max_new_tokens": 64})
    monkeypatch.setattr(ProbePage, "finding", lambda _: Finding("", [], "", action))
    results = Results({"kind": "probe", "model": "m", "live": {"selected": {}}, "stack": {}}, Path("out"))
    assert expected in list(ending("run", {}, results))[-1]


def test_a_tuned_model_is_tested_beside_the_one_that_it_began_as(tmp_path, monkeypatch):
    save_config(tmp_path, "train", {"model": "untuned"})
    monkeypatch.setattr("probekit.papers.training.page.TrainPage.finding", lambda _: Finding("", [], "", "use"))
    *_, last = ending("train", {}, Results({"kind": "train", "model": str(tmp_path / "model")}, tmp_path))
    assert shlex.split(last)[-3:] == ["--model", "untuned", str(tmp_path / "model")]


def test_no_command_is_offered_that_the_store_cannot_serve(tmp_path):
    store = probekit.info(plant(tmp_path / "s.zarr", problems=4))
    changes = [{}, {"right": 0}, {"pending_traces": 1}, {"signals": {"mlp": {"layers": [0], "pools": ["steps"]}}}]
    offered = ["probe s --out" in "".join(ending("info", {"store": "s"}, store | each)) for each in changes]
    assert offered == [True, False, False, False]


def declared(path):
    """Each function's last declaration in a file."""
    functions = (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef))
    return {node.name: node for node in functions}


@pytest.mark.parametrize("name", COMMANDS)
def test_editors_are_shown_the_signature_that_a_call_is_checked_against(name):
    """If this fails after a change to the options, run `make stub`."""
    api = Path(probekit.__file__).parent / "api"
    node = (declared(api / "jobs.pyi") | declared(api / "files.py"))[name]
    shown = [(each, None, "POSITIONAL_OR_KEYWORD") for each in node.args.args]
    shown += [(*each, "KEYWORD_ONLY") for each in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)]
    signature = inspect.signature(getattr(probekit, name))
    assert [each.arg for each, _, _ in shown] == list(signature.parameters)
    assert ast.unparse(node.returns) == signature.return_annotation
    for (each, default, kind), real in zip(shown, signature.parameters.values(), strict=True):
        assert (ast.unparse(each.annotation), kind) == (real.annotation, real.kind.name)
        expected = ... if isinstance(real.default, Path) else real.default
        assert (ast.literal_eval(default) if default else real.empty) == expected, real.name


def test_run_takes_every_stages_options():
    own = {
        *COMMANDS["run"].fields,
        "problems",
        "traces",
        "requests",
        "response_column",
        "text_column",
        "tools_as_text",
        "stores",
        "transfer",
    }
    own |= {"shard"}  # its probe needs every shard
    own |= {"probe", "stop"}  # it trains the probe, and on whole traces
    assert all(COMMANDS[name].fields.keys() <= own for name in ("generate", "grade", "extract", "probe"))


def test_an_unknown_keyword_is_an_error():
    with pytest.raises(TypeError, match="sample"):
        probekit.generate("builtin", model="m", out="t.jsonl", sample=3)


def test_info_prints_json_or_text(tmp_path, capsys):
    store = str(plant(tmp_path / "s.zarr"))
    assert main(["info", store, "--json"]) == 0
    described = json.loads(capsys.readouterr().out)
    assert (described["format_version"], described["model"], described["traces"]) == (3, "planted-w", 360)
    assert described["signals"]["mlp"] == {"layers": [0, 1, 2, 3], "pools": ["mean"]}
    assert main(["info", store]) == 0
    assert "mlp        layers 0-3; pools mean" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("grade absent.jsonl --out o.jsonl", "absent.jsonl"),
        ("grade t.jsonl --out o.jsonl", "no reference answers"),
        ("grade t.jsonl --out o.jsonl --answer-column gold", "gold"),
        ("grade t.jsonl --out t.jsonl --limit 1", "would lose traces"),
        ("grade t.jsonl --out t.jsonl/o.jsonl", "t.jsonl"),
        ("grade t.jsonl --out s3://bucket/o.jsonl", "Only stores can be at a URL"),
        ("extract absent.jsonl --model nobody/nothing", "absent.jsonl"),
        ("extract t.jsonl --model ./absent", "./absent does not exist"),
        ("extract t.jsonl --model .", "Cannot load the model"),
        ("info absent.zarr", "absent.zarr does not exist"),
        ("probe . --out o", "not a probekit store"),
        ("report .", "holds no results.json"),
        ("compare . --out o", "only one run"),
        ("run --model m --train t.jsonl --out o", "no reference answers"),
        ("run --model m --train builtin --test builtin --out o", "both --train and --test"),
    ],
)
def test_a_mistake_gives_one_paragraph_and_status_2(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "t.jsonl", [{"question": "q", "response": "r"}])
    assert main(arguments.split()) == 2
    printed = capsys.readouterr()
    message = printed.err.splitlines()[-1]
    assert (printed.out, message[:7], cause in message) == ("", "error: ", True)
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == ["t.jsonl"]


def test_a_missing_extra_names_its_own_packages_and_this_python(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("probekit.papers.training.options.find_spec", lambda _: None)
    assert main(["train", "sft", "builtin", "--model", "any", "--out", str(tmp_path)]) == 2
    python, *words = shlex.split(capsys.readouterr().err.partition("Install them with: ")[2])
    assert (python, words[:3]) == (sys.executable, ["-m", "pip", "install"])
    assert {Requirement(word).name for word in words[3:]} == {"trl", "peft", "datasets", "transformers"}
