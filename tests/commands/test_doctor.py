import json

import pytest
from support.families import save_family, small_config

import probekit
from probekit import ProbekitError
from probekit.cli.main import main
from probekit.models.runners import cache
from probekit.models.signals import attributions


def test_a_config_alone_is_checked_and_timed(tmp_path, capsys):
    small_config("qwen3_5").save_pretrained(tmp_path)
    assert main(["doctor", "--model", str(tmp_path), "--random-weights", "--lengths", "32", "64", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    checks = {check["name"]: check for check in found["checks"]}
    assert (found["runner"], found["ok"], checks["attention"]["layers"]) == ("stock", True, [1, 3])
    assert checks.keys() == {"topk", "mlp", "neurons", "residual", "attention", "ig", "sampler"}
    assert [row["tokens"] for row in found["timings"]] == [32, 64]
    assert all(value > 0 for row in found["timings"] for value in row.values())
    with pytest.raises(ProbekitError, match="holds 256 tokens"):
        probekit.doctor(model=tmp_path, random_weights=True, lengths=300)


def forget_windows(patch):
    """A fault that only a trace longer than the window shows."""
    patch.setattr("probekit.models.runners.masks.LazyMask.window", lambda *_: None)


def read_padding(patch):
    patch.setattr(cache.KVCache, "positions", property(lambda self: self._padding[:, None].expand(-1, self.length)))


def lose_a_gradient(patch):
    def halved(*arguments, value=attributions._Path._value):
        found, gradients = value(*arguments)
        return found, [each / 2 for each in gradients]

    patch.setattr(attributions._Path, "_value", halved)


@pytest.mark.parametrize(
    ("fault", "wrong"),
    [
        (lambda _: None, set()),
        (forget_windows, {"topk", "mlp", "residual", "attention", "ig", "sampler"}),
        (read_padding, {"sampler"}),
        (lose_a_gradient, {"ig"}),
    ],
)
def test_a_fault_is_found_and_named(tmp_path, monkeypatch, capsys, fault, wrong):
    folder = save_family(tmp_path, "gpt_oss")
    fault(monkeypatch)
    assert main(["doctor", "--model", folder, "--lengths", "16", "--dtype", "float32"]) == 2 * bool(wrong)
    printed = capsys.readouterr().out
    assert {line.split()[0] for line in printed.splitlines() if "WRONG" in line} == wrong
    assert "packed runner" in printed and "neurons    not in this model" in printed
