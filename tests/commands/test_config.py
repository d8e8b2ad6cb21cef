"""`--config`, and the config that each folder of results gets."""

import json

import pandas as pd
import pytest
from support.planted import plant

import probekit
from probekit import ProbekitError
from probekit.api.command import COMMANDS
from probekit.api.config import read_config, save_config
from probekit.cli.main import main


@pytest.fixture
def store(tmp_path):
    return plant(tmp_path / "s.zarr", problems=12, samples=4, signal=2, topk=False)


@pytest.mark.heavy
def test_a_saved_config_reruns_the_study_and_flags_override_it(store, tmp_path):
    first = probekit.probe(store, out=tmp_path / "first", layers=[1, 2], seed=3, method="mass-mean")
    config = str(tmp_path / "first/config.json")
    assert main(["probe", "--config", config, "--out", str(tmp_path / "again")]) == 0
    assert json.loads((tmp_path / "again/results.json").read_text()) == first
    assert probekit.probe(config=config, seed=4)["options"] == first["options"] | {"seed": 4}
    assert json.loads((tmp_path / "first/config.json").read_text())["seed"] == 4


@pytest.mark.heavy
def test_an_object_is_asked_for_again_and_a_users_own_file_stays(store, tmp_path, capsys):
    labels = pd.DataFrame({"problem_id": range(12), "label": [0, 1] * 6})
    results = probekit.probe(store, out=tmp_path / "out", layers=0, labels=labels)
    with pytest.raises(ProbekitError, match="could not save labels"):
        probekit.probe(config=tmp_path / "out/config.json")
    (tmp_path / "out/config.json").rename(tmp_path / "saved.json")
    (tmp_path / "out/config.json").write_text("mine")
    assert probekit.probe(config=tmp_path / "saved.json", labels=labels) == results
    assert (tmp_path / "out/config.json").read_text() == "mine" and "not probekit's own" in capsys.readouterr().err


@pytest.mark.parametrize("command", [name for name, each in COMMANDS.items() if "config" in each.fields])
def test_every_commands_defaults_come_back_from_a_config(command, tmp_path):
    options, fields = COMMANDS[command]
    needed = {"folders": ["a", "b"], "strategy": "majority", "test": "accuracy", "recipe": "sft", "prompt": "?"}
    given = {name: needed.get(name, "x") for name, item in fields.items() if str(item.default).endswith(">")}
    checked = options.of(given | {"prompt": "?"})
    save_config(tmp_path, command, {name: value for name, value in checked.keywords().items() if name in fields})
    assert options.of(read_config(tmp_path / "config.json", command, fields, {})) == checked


def test_a_typed_config_and_its_mistakes(store, tmp_path, capsys):
    (path := tmp_path / "study.TOML").write_text(
        f'\ufeff# mine\nStores = "{store}"\n"--cut-off" = "wrong"\nlayers = 2\n'
    )
    assert main(["probe", f"--config={path}", "--out", str(tmp_path / "out"), "--dry-run"]) == 0
    for text, cause in {
        '{"stores": "s"}': "lacks --out",
        '{"layer": 2}': "Did you mean layers?",
        '{"command": "run"}': "options of `probekit run`",
        '{"seed": 1, "Seed": 2}': "seed twice",
        '{"stores": "s", "out": "o", "seed": "x"}': "--seed takes a value of type int",
        '{"format_version": 2}': "Upgrade probekit",
        "[1]": "name and value",
        "{": "not valid JSON",
    }.items():
        (path := tmp_path / "c.json").write_text(text)
        assert main(["probe", "--config", str(path)]) == 2 and cause in capsys.readouterr().err


def test_a_key_is_never_saved(tmp_path):
    save_config(tmp_path, "run", {"vllm_options": ("max-num-batched-tokens=8", "api-key=secret")})
    assert "secret" not in (tmp_path / "config.json").read_text()


def test_a_switch_is_turned_off_in_a_config_or_over_one(store, tmp_path, capsys):
    def crosses(in_file, *flags):
        (path := tmp_path / "c.toml").write_text(f"cross = {in_file}")
        status = main(["probe", str(store), "--config", str(path), "--out", str(tmp_path / "out"), "--dry-run", *flags])
        assert (status == 2) == ("--cross" in capsys.readouterr().err)  # which needs two stores
        return status == 2

    assert crosses("true") and crosses("false", "--cross")
    assert not crosses("false") and not crosses("true", "--no-cross")
