"""In Python, messages name keywords. On the command line, they name flags."""

import ast
import pickle
import re
from pathlib import Path

import pytest

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.core import spelling
from probekit.core.console import warn
from probekit.core.spelling import spelled


@pytest.fixture(autouse=True)
def in_python(monkeypatch):
    monkeypatch.setattr(spelling, "in_shell", False)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Give a new --out.", "Give a new `out`."),
        ("--stop think needs --top-p 0.95, or --transfer.", '`stop="think"` needs `top_p=0.95`, or `transfer=True`.'),
        ("Use --signals topk mlp or --layers -1.", 'Use `signals=["topk", "mlp"]` or `layers=-1`.'),
        ("Give --probe DIR/exit-probe here.", 'Give `probe="DIR/exit-probe"` here.'),
        ("The probe's --limit is the traces' --samples", "The probe's `limit` is the traces' `samples`"),
        ("give it as `--probe`, with `--stop think`.", 'give it as `probe`, with `stop="think"`.'),
        ("Run `probekit extract` with --pool steps.", 'Run `probekit.extract` with `pool="steps"`.'),
    ],
)
def test_a_flag_becomes_its_keyword(message, expected):
    assert spelled(message) == expected == spelled(expected)


@pytest.mark.parametrize(
    "text",
    [
        "`probekit run --early-exit --out DIR`",
        repr("What does tar --out do?"),
        repr("It's --limit 3"),
        repr('He said "it\'s --limit 3"'),
        "runs/--out and --out.jsonl and --out/x",
        "vLLM's --max-model-len, pip's --upgrade, and --dtype=float16",
    ],
)
def test_quoted_text_commands_and_other_programs_flags_stay(text):
    assert spelled(f"{text} needs --seed.") == f"{text} needs `seed`."


def test_an_example_on_its_own_line_and_a_quotation_that_was_cut_short_stay():
    text = "For example:\n  t1: use --out\nnot 'a --seed"
    assert spelled(text) == text


def test_one_mistake_is_spelt_for_whoever_made_it(capsys):
    with pytest.raises(ProbekitError, match=r"^`top_p` must be above 0") as caught:
        probekit.generate("builtin", model="m", out="t.jsonl", top_p=2)
    assert main(["generate", "builtin", "--model", "m", "--out", "t.jsonl", "--top-p", "2"]) == 2
    warn("raise --max-new-tokens.")
    assert re.fullmatch(r"error: --top-p must be .*\nwarning: raise `max_new_tokens`\.\n", capsys.readouterr().err)
    with spelling.shell_spelling():  # as from a worker
        assert str(pickle.loads(pickle.dumps(caught.value))).startswith("--top-p")


def test_help_in_python_has_keywords_choices_and_defaults():
    assert "bfloat16 | float16] (default: auto)" in probekit.run.__doc__
    assert "`early_exit=True`" in probekit.run.__doc__ and " --early-exit," not in probekit.run.__doc__


def test_no_error_in_the_source_keeps_one_of_our_flags_outside_a_shell_command():
    """A stray quotation mark or backtick in a message would hide the flags after it."""
    seen, left = 0, []
    for path in Path(probekit.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("ProbekitError", "warn") and node.args:
                parts = getattr(node.args[0], "values", node.args)
                text = "".join(str(part.value) if isinstance(part, ast.Constant) else "x" for part in parts)
                flags = re.findall(r"--([a-z-]+)", re.sub(r"`[a-z]+ [^`]*`", "", spelled(text)))
                left += [(path.name, text) for flag in flags if flag.replace("-", "_") in spelling.CHOICES]
                seen += "--" in text
    assert seen > 100 and not left
