"""Saving a probe anywhere, with its card. The Hub here is a stand-in on this machine."""

import base64
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

import probekit
from probekit import ProbekitError
from probekit.probes import storage

COMMIT = "c" * 40
ON_THE_HUB = """
import sys, probekit
from huggingface_hub import constants
from probekit.inference.monitoring.options import ScoreOptions

probe = probekit.load_probe(sys.argv[1])
for address in ("hf://me/one", "hf://me/one", "hf://me/two@main/in/here"):
    probe.save(address, public="two" in address)
    again = probekit.load_probe(ScoreOptions.of({"probe": address, "traces": "t", "out": "o", "model": "m"}).probe)
    assert (again.fingerprint, again.card) == (probe.fingerprint, probe.card)
for call in (lambda: probe.save("hf://me/model"), lambda: probekit.load_probe("hf://me/absent"), lambda: probe.save("hf://me")):
    try:
        call()
    except probekit.ProbekitError as error:
        print(error)
constants.HF_HUB_OFFLINE = True
assert probekit.load_probe("hf://me/one").card == probe.card
"""


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, reply = self.rfile.read(int(self.headers["Content-Length"])), {}
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            self.server.created.append(asked)
            reply = {"url": f"{self.server.url}/{asked['organization']}/{asked['name']}"}
        elif "/preupload/" in self.path:
            reply = {
                "files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]]
            }
        elif found := re.fullmatch("/api/models/(.+)/commit/main", self.path):
            for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"):
                self.server.files[found[1], file["path"]] = base64.b64decode(file["content"])
            reply = {"commitUrl": f"{self.server.url}/{found[1]}/commit/{COMMIT}", "commitOid": COMMIT}
        self.reply(200, json.dumps(reply).encode())

    def do_GET(self):
        found = re.fullmatch(f"/(.+)/resolve/(?:main|{COMMIT})/(.+)", self.path)
        content = self.server.files.get(found and found.groups())
        self.reply(200, content) if content else self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, content, headers=()):
        self.send_response(status)
        usual = {"Content-Length": len(content), "ETag": f'"{sha1(content).hexdigest()}"', "X-Repo-Commit": COMMIT}
        for name, value in (usual | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)


@pytest.mark.heavy
def test_the_hubs_own_client_saves_and_loads_it(trained, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.url, hub.created = f"http://127.0.0.1:{hub.server_port}", []
        hub.files = {("me/model", "README.md"): b"Mine."}
        Thread(target=hub.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not re.search("^HF_|^HUGGING|_PROXY", name, re.I)}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "none", "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(
            [sys.executable, "-c", ON_THE_HUB, trained / "probe"], env=env, capture_output=True, text=True
        )
        hub.shutdown()
    assert done.returncode == 0, done.stderr
    assert re.search("no probe's.*\n.*failed on hf://me/absent.*\n.*names no repository", done.stdout)
    assert [each["visibility"] for each in hub.created[:3]] == ["private", "private", "public"]
    assert hub.files["me/model", "README.md"] == b"Mine."
    assert hub.files["me/two", "in/here/probe.json"] == (trained / "probe/probe.json").read_bytes()


def test_a_probe_and_its_card_go_to_a_folder_or_a_url(trained, thinker, tmp_path):
    probe, results = probekit.load_probe(trained / "probe"), json.loads((trained / "results.json").read_text())
    row = [{"question": "Pick 100", "response": "\\boxed{1}"}]
    for path in (tmp_path / "a/b", f"memory://{tmp_path.name}/probe"):
        probe.save(path)
        again = probekit.load_probe(path)
        assert (again.fingerprint, again.card) == (probe.fingerprint, probe.card)
    scored = probekit.score(row, model=thinker, probe=path, out=tmp_path / "s.jsonl").read_text()
    assert json.loads(scored)["score"] == probekit.Scorer(probe)(row)[0]
    for fact in (thinker, "160 of 40 problems", f"{results['evaluations'][0]['auc']:.2f}", "'{question}'"):
        assert fact in probe.card
    replace(probe, head=probe.head.rescaled(2, 0)).save(tmp_path / "a/b")
    assert "None were recorded" in probekit.load_probe(tmp_path / "a/b").card
    (tmp_path / "README.md").write_text("Mine.")
    with pytest.raises(ProbekitError, match="folder of its own"):
        probe.save(tmp_path)


def test_text_that_differs_in_every_trace_is_not_shared(model, tmp_path):
    rows = [
        {"system": f"Patient {n} is here.", "question": f"Sum {n}?", "response": f"It is {n}.", "correct": n % 2 == 0}
        for n in range(14)
    ]
    store = probekit.extract(rows[:12], model=model, out=tmp_path / "s.zarr", signals="mlp", layers=1, pool="mean")
    folder = probekit.probe(store, out=tmp_path / "out").folder / "probe"
    assert "Patient" in str(store.sampling) and not any(b"Patient" in each.read_bytes() for each in folder.iterdir())
    found = probekit.Scorer(folder)(rows)
    assert found[:12] == pytest.approx(probekit.load_probe(folder).scores(store), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "kind", "unit", "problems", "finding"),
    [
        ("smollm3-first-error", "step", "step", 875, "the probe's F1 is"),
        ("smollm3-exit", "exit", "step", 499, "The exit probe saves"),
        ("smollm3-correctness", "linear", "trace", 486, "its pooled AUC is"),
    ],
)
def test_a_shipped_probe_is_the_one_that_its_card_and_the_manual_describe(name, kind, unit, problems, finding):
    probe = probekit.load_probe(name)
    assert (probe.head.kind, probe.unit, probe.recipe["model"]) == (kind, unit, "HuggingFaceTB/SmolLM3-3B")
    assert len(probe.problem_keys) >= problems
    assert probe.recipe["revision"] is None  # a mirror's commit may be unknown to the Hub; the weights are checked
    assert f"fingerprint: {probe.fingerprint}" in probe.card
    figure = re.search(rf"{finding} (.*?\])", probe.card)[1]
    assert figure in (Path(__file__).parents[2] / "docs/results.md").read_text()


def test_a_probe_that_comes_with_probekit_needs_only_its_name(trained, monkeypatch):
    monkeypatch.setattr(storage, "SHIPPED", trained)
    assert probekit.load_probe("stacked-probe").head.kind == "stacked"
    with pytest.raises(ProbekitError, match=r"comes with probekit: .*stacked-probe"):
        probekit.load_probe("stacked")
