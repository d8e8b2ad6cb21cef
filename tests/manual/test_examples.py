"""The manual's examples and the notebooks, as they are written. A tiny model stands in under the real ones' names."""

import inspect
import json
import random
import re
import shlex
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support.tiny import make_tokenizer, taught

import probekit
from probekit.api.command import COMMANDS
from probekit.api.pipeline import demo
from probekit.cli.main import _parser, main
from probekit.data.builtin import builtin_problems
from probekit.models.signals.registry import BUILT_IN

ROOT = Path(__file__).parents[2]
FIRST = [ROOT / "docs/python.md", ROOT / "README.md", ROOT / "docs/data.md"]  # they make the others' files
PAGES = FIRST + sorted(set(ROOT.glob("docs/*.md")) - set(FIRST))
OTHERS = [ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"] + [
    page for folder in ("activations", "benchmarks", "experiments") for page in (ROOT / folder).rglob("*.md")
]
_EXAMPLE = re.compile(r"^```python\n(.*?)^```|^    (?:\.venv/bin/)?probekit ((?:[^\n]*\\\n)*[^\n]*)", re.M | re.S)
_NEEDS_MORE = re.compile(
    r"Qwen|SmolLM3|\b(SET|M|MODEL|DIR)\b|\[--|\.\./shared"
)  # a large model, the reader's own names, public data


@pytest.fixture(scope="module")
def home(model_of, tmp_path_factory):
    """A working folder. Its model answers sums with a guess that is sometimes right."""
    folder, tokenizer, generator = tmp_path_factory.mktemp("home"), make_tokenizer(), random.Random(0)
    messages = [problem.question for problem in builtin_problems("easy")[:12] + builtin_problems("shifted")[:8]]
    messages += [f"Take {n} from {n + 6}." for n in range(8)]
    rows = [
        (
            tokenizer.encode(f"<|start|>user\n{message}<|end|>\n<|start|>assistant\n"),
            tokenizer.encode(f"It is {generator.choice('4668')}.<|end|>"),
        )
        for message in messages
    ]
    direct = "<|start|>system\n<|end|>\n<|start|>user\n{}<|end|>\n<|start|>assistant\nAnswer: "  # as the demo asks
    rows += [
        (tokenizer.encode(direct.format(each)), tokenizer.encode(f"{generator.choice('4668')}."))
        for each in messages[:12]
    ]
    taught(model_of(), folder / "HuggingFaceTB/SmolLM2-135M-Instruct", rows, 40)
    (folder / "problems.csv").write_text(
        "question,answer\n" + "".join(f"Take {n} from {n + 6}.,6\n" for n in range(20))
    )
    for name, verb in (("cities", "is"), ("neg_cities", "is not")):
        rows = (f"Town {n} {verb} {'big' if n % 2 else 'old'}.,{(n + len(verb) // 6) % 2}\n" for n in range(40))
        (folder / f"{name}.csv").write_text("statement,label\n" + "".join(rows))
    (folder / "texts.csv").write_text((folder / "cities.csv").read_text().replace("statement", "text"))
    with (folder / "solutions.jsonl").open("w") as file:
        for n in range(30):
            steps, wrong = [f"{n} + 1 = {n + 1}.", f"{n + 1} + 1 = {n + 2}.", "Done."], n % 3 - 1
            steps = ["No idea." if place == wrong else step for place, step in enumerate(steps)]
            print(json.dumps({"question": f"What is {n} + 2?", "steps": steps, "label": wrong}), file=file)
    return folder


@pytest.mark.slow
def test_every_example_runs(home, monkeypatch, no_umap):
    monkeypatch.chdir(home)
    monkeypatch.setattr("probekit.models.signals.registry._SIGNALS", {signal.name: signal for signal in BUILT_IN})
    monkeypatch.setattr("probekit.models.extensions._ARCHITECTURES", {})
    monkeypatch.setattr(demo, "_SETTINGS", demo._SETTINGS | {"limit": 40, "samples": 4})
    names, ran, failed = {}, 0, []
    for page in PAGES:
        for code, line in _EXAMPLE.findall(page.read_text()):
            arguments = shlex.split(line.replace("\\\n", " "), comments=True)
            if code:
                exec(compile(code, page.name, "exec"), names)
            elif not _NEEDS_MORE.search(line):
                failed += [f"{page.name}: {line}"] if main(arguments) else []
            elif "[--" not in line:
                values = vars(_parser().parse_args(arguments))
                COMMANDS[values.pop("command")].options.of(values)
            ran += 1
        if page == FIRST[0]:
            names["store"].traces.assign(reward=lambda frame: frame.index % 5).to_csv("rewards.csv")
            assert main(["demo"]) == 0
    assert not failed and ran > 20


def test_every_link_leads_somewhere():
    for page in PAGES + OTHERS:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else ()
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_code_names_only_pages_that_exist():
    patterns = [f"{folder}/**/*.py" for folder in ("src", "tests", "benchmarks", "experiments")]
    for path in (
        path for pattern in (*patterns, "experiments/Makefile", "notebooks/*.ipynb") for path in ROOT.glob(pattern)
    ):
        for name in re.findall(r"\bdocs/[\w-]+\.md", path.read_text()):
            assert (ROOT / name).exists(), f"{path}: {name}"


def test_every_page_is_listed_and_every_figure_shown():
    readme, text = (ROOT / "README.md").read_text(), "".join(page.read_text() for page in PAGES + OTHERS)
    assert [page.name for page in ROOT.glob("docs/*.md") if f"| [{_title(page)}](docs/{page.name})" not in readme] == []
    assert [figure.name for figure in ROOT.glob("figures/*") if f"figures/{figure.name})" not in text] == []


def _title(page):
    return page.read_text().partition("\n")[0].removeprefix("# ")


def test_every_option_in_the_prose_exists():
    known = {
        field.replace("_", "-") for name in COMMANDS for field in inspect.signature(getattr(probekit, name)).parameters
    }
    known |= {"help", "help-all", "json"}
    for page in PAGES:
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
        named = {flag for code in re.findall(r"`([^`\n]+)`", prose) for flag in re.findall(r"--([a-z][\w-]*)", code)}
        assert named <= known, page.name


def _for_the_stand_in(cell):
    source = cell.source.replace('360M-Instruct", 20', '135M-Instruct", 1').replace("../../shared/data/truth", ".")
    return source.replace('"smollm3-first-error"', '"stand-in/probe"')


@pytest.mark.slow
def test_every_notebook_runs_and_keeps_its_real_outputs(home):
    """In one kernel, emptied between them, since imports take longer than the work."""
    model = home / "HuggingFaceTB/SmolLM2-135M-Instruct"
    probekit.run(unit="step", train=home / "solutions.jsonl", model=model, signals="residual", out=home / "stand-in")
    embed = "lambda points, _: dict.fromkeys(['t-SNE', 'UMAP'], points[:, :2])"  # as `no_umap`
    cells = [
        nbformat.v4.new_code_cell(
            f"import probekit.reports.study.geometry\nprobekit.reports.study.geometry.embed = {embed}"
        )
    ]
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        own = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        assert all(cell.execution_count for cell in own) and any(cell.outputs for cell in own), path.name
        cells += [nbformat.v4.new_code_cell(source) for source in ("%reset -f", *map(_for_the_stand_in, own))]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": home}}).execute()
    for cell in notebook.cells:
        kinds = {kind for output in cell.outputs for kind in output.get("data", ())}
        assert ("image/png" in kinds) == (".plot(" in cell.source), cell.source
    assert sum("text/html" in output.get("data", ()) for cell in notebook.cells for output in cell.outputs) >= 6
