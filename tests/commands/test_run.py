import gc
import re
import weakref

import pytest
from support.tiny import read_jsonl, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.models.checkpoints import Checkpoint
from probekit.probes import parallel

pytestmark = pytest.mark.heavy


def problems(path, numbers, answer):
    return write_jsonl(path, [{"text": f"Pick {number}", "gold": answer} for number in numbers])


@pytest.fixture
def options(guesser, tmp_path):
    return {
        "model": guesser, "out": tmp_path / "out", "samples": 4, "max_new_tokens": 20, "prompt_template": "{question}",
        "train": problems(tmp_path / "ones.jsonl", range(10, 40), "1"), "question_column": "text", "layers": [1],
    }  # fmt: skip


def test_one_command_goes_from_problems_to_a_report_and_resumes(options, tmp_path, capsys, no_umap):
    test, out = problems(tmp_path / "impossible.jsonl", range(40, 45), "3"), options["out"]
    arguments = [
        "run",
        "--test",
        str(test),
        "--signals",
        "topk",
        "mlp",
        "attention",
        "ig",
        "--ig-steps",
        "2",
        "--layers",
        "1",
    ]
    del options["layers"]
    arguments += [str(each) for name, value in options.items() for each in ("--" + name.replace("_", "-"), value)]
    assert main(arguments) == 0
    printed = capsys.readouterr().out
    assert "one class only: all 20 traces are wrong" in printed
    graded = read_jsonl(out / "graded/ones.jsonl")
    assert [trace["correct"] for trace in graded if trace["response"] == "\\boxed{1}"].count(True) > 30
    assert [trace["correct"] for trace in graded if trace["response"] == "\\boxed{2}"].count(False) > 30
    saved = probekit.load_probe(out / "probe")
    assert saved.sampling[0]["prompt_template"] == "{question}"
    assert "The AUC is undefined here" in (out / "report.html").read_text()

    def written():
        kept = [path for path in out.rglob("*.*") if path.suffix not in (".html", ".png", ".pdf", ".lock")]
        return {path: path.stat().st_mtime_ns for path in kept}

    before = written()
    assert main(arguments) == 0
    assert capsys.readouterr().out == printed
    assert written() == before


def test_run_fits_each_feature_once_though_it_then_stores_step_ends(options, monkeypatch):
    fitted, fit = [], parallel.fit_candidate
    monkeypatch.setattr(parallel, "fit_candidate", lambda *given: fitted.append(given[0]) or fit(*given))
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    monkeypatch.setattr("probekit.api.pipeline.run.BLANK_LINE", re.compile("boxed"))  # these replies have only one step
    results = probekit.run(**options, signals="mlp", pool=["last", "mean"])
    assert len(fitted) == len(results["features"]) == 2
    assert "steps" in probekit.info(options["out"] / "activations/ones.zarr")["signals"]["mlp"]["pools"]


def test_a_corrected_label_survives_more_samples(options, monkeypatch):
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    probekit.run(**options)
    path = options["out"] / "graded/ones.jsonl"
    graded = read_jsonl(path)
    corrected = not graded[0]["correct"]
    write_jsonl(path, [graded[0] | {"correct": corrected}, *graded[1:]])
    probekit.run(**options | {"samples": 5})
    labels = probekit.open_store(options["out"] / "activations/ones.zarr").traces["correct"]
    assert (len(labels), labels[0]) == (150, corrected)


def test_a_set_with_one_class_keeps_its_traces_and_store(options, tmp_path):
    with pytest.raises(ProbekitError, match="one class only"):
        probekit.run(**options | {"train": problems(tmp_path / "threes.jsonl", range(10, 14), "3")})
    assert probekit.info(options["out"] / "activations/threes.zarr")["traces"] == 16


@pytest.mark.parametrize(
    ("change", "message"),
    [({"test": "absent.csv"}, "file not found"), ({"layers": [5]}, "no layer 5"), ({"pool": "tokens"}, "one vector")],
)
def test_every_stage_is_checked_before_the_weights_load(options, no_weights, change, message):
    no_weights()
    with pytest.raises(ProbekitError, match=message):
        probekit.run(**options | change)
    assert not options["out"].exists()


def test_the_model_is_gone_before_the_probes_and_the_viewer_need_the_memory(options, monkeypatch):
    networks, load = [], Checkpoint.load_weights

    def watched(*arguments):
        networks.append(weakref.ref(network := load(*arguments)))
        gc.collect()  # so that it is old, as after a long job
        return network

    def probe(_):
        assert networks and not any(each() for each in networks)
        raise KeyboardInterrupt

    monkeypatch.setattr("probekit.models.model._WORTH_RELEASING", 0)
    monkeypatch.setattr(Checkpoint, "load_weights", watched)
    monkeypatch.setattr("probekit.api.pipeline.run.RunJob._probe", probe)
    with pytest.raises(KeyboardInterrupt):
        probekit.run(**options, limit=4)
