"""The stages of the study in experiments/early_exit that follow its sampling."""

import shutil

import pandas as pd
import pytest
from support.tiny import read_jsonl, write_jsonl

from experiments.early_exit.alternatives import compare
from experiments.early_exit.analyse import CALIBRATING, train_exit_probe
from experiments.early_exit.check import check
from experiments.early_exit.replay import FORCED, replay
from experiments.early_exit.sample import Protocol, Study
from probekit import ProbekitError
from probekit.core.files import read_json


def test_real_stops_agree_with_the_replay_and_only_held_out_problems_are_checked(ponderer, tmp_path, capsys):
    sampling = {"samples": 1, "max_new_tokens": 96, "prompt_template": "{question}", "temperature": 0.6}
    sampling["thinking_budget"] = 30
    protocol, kept, out = Protocol(ponderer, {"first": 60, "second": 4}, sampling), tmp_path / "kept", tmp_path / "out"
    for name, start in (("first", 100), ("second", 200)):
        (tmp_path / name).mkdir()
        write_jsonl(
            tmp_path / name / "test.jsonl", [{"question": f"Pick {start + n}", "answer": "1"} for n in range(60)]
        )
    study = Study(protocol, tmp_path, kept, out)
    study.write_traces()
    with pytest.raises(ProbekitError, match="nothing to replay"):
        replay(protocol, kept, out)
    study.sample()
    study.write_traces()
    replay(protocol, kept, out)
    forced = pd.read_csv(kept / FORCED).groupby("id")
    assert len(forced) == 64 and set(forced["forced_answer"].first()) == {0} and forced["settled"].last().all()
    with pytest.raises(ProbekitError, match="Not every trace"):
        train_exit_probe(Protocol(ponderer, {"first": 61, "second": 4}, sampling), kept, out)
    with pytest.raises(ProbekitError, match="no exit probe"):
        check(protocol, tmp_path, kept, out)

    train_exit_probe(protocol, kept, out, risk=0.2)
    calibrating = list(pd.read_csv(kept / CALIBRATING, dtype=str)["problem_id"])
    steps = pd.DataFrame(read_jsonl(out / "exit/predictions.jsonl"))
    assert sorted(set(steps["problem_id"][steps["set"] == "calibration problems"])) == calibrating

    saved = compare(protocol, kept, out, [0.2]).set_index("rule")["saved"]
    assert saved["the probe"] == read_json(kept / "exit.json")["early_exit"]["sets"][0]["rules"][0]["saved"]
    assert saved["an oracle of settled steps"] > 0

    shutil.rmtree(out)
    found = check(protocol, tmp_path, kept, out)
    assert "30 of 30 real responses" in "".join(capsys.readouterr())
    assert found["real stops on first: tokens"].ci[1] < 0 and len(found) == 7
    reported = read_json(kept / "exit.json")["early_exit"]["sets"][0]
    left = (1 - found["real stops on first: thinking saved"].value) * reported["full"]["tokens"]
    assert pytest.approx(left, abs=1e-3) in [tokens for tokens, _ in reported["rules"][1]["curve"]]
    assert len(read_jsonl(kept / "thinking_off/tokens.jsonl")) == 34
