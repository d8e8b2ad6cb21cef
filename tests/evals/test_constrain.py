"""`--constrain`: every reply takes its form, and the options' likelihoods are the model's own."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import reference
from support.scripted import scripted
from support.tiny import CHAT, make_tokenizer, read_jsonl, taught, write_jsonl

import probekit
from probekit import ProbekitError
from probekit.data.problems import Problem
from probekit.data.verdicts import LabelParser
from probekit.engines import judge as judge_grader
from probekit.engines.chat import Turn
from probekit.engines.constrained import ConstrainedChatClient, _boxed, option_shares
from probekit.engines.constraints import label_constraint, likelihoods, verdict_constraint
from probekit.engines.interface import Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.requests import GenerationConfig
from probekit.models.model import Model

TOKENIZER = make_tokenizer()
LEVELS = ("easy", "medium", "hard")


@pytest.fixture
def problems(tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.reports.report.write_report", lambda *_: None)
    rows = [
        {
            "question": f"Al walks {n} miles on each of ten days, and one more. How far?",
            "answer": f"It is {n} * 10 = {10 * n}.\n{'But' if n % 2 else 'So'} he adds one.\n#### {10 * n + 1}",
            "difficulty": 2 + 3 * (n % 3),
            "output": "Far.",
        }
        for n in range(12, 48)
    ]
    return write_jsonl(tmp_path / "set.jsonl", rows)


@pytest.fixture
def run_eval(model, problems, tmp_path):
    def call(test, **options):
        defaults = {"model": model, "samples": 1, "max_new_tokens": 6, "constrain": True, "dtype": "float32"}
        results = probekit.eval(test, problems, out=tmp_path / "out", **defaults | options)
        return list(results["models"].values())[-1]

    return call


def plain_shares(model, ids, lead, words):
    """Constrained decoding with no cache: each token is drawn from those that keep some option possible."""
    options = [TOKENIZER.encode(f"{lead} {word}")[len(TOKENIZER.encode(lead)) :] for word in words]
    shares = np.ones(len(words))
    for index, option in enumerate(options):
        for place, token in enumerate(option):
            allowed = sorted({other[place] for other in options if other[:place] == option[:place]})
            with torch.no_grad():
                logits = reference.load(model)(torch.tensor([ids + option[:place]])).logits[0, -1]
            shares[index] *= logits[allowed].softmax(0)[allowed.index(token)]
    return shares


@pytest.mark.heavy
@pytest.mark.parametrize("thinks", [False, True])
def test_a_label_is_the_likeliest_option_after_the_free_reply(model_of, run_eval, tmp_path, thinks):
    model = (
        model_of(template=CHAT.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")) if thinks else model_of()
    )
    result = run_eval("difficulty", model=model)["difficulty"]
    assert result["replies"]["rating"] | {"cut_off": 0} == {
        "replies": 36,
        "parsed": 36,
        "forced": 36,
        "cut_off": 0,
        "too_long": 0,
        "examples": [],
    }
    replies = {each["id"]: each for each in read_jsonl(tmp_path / "out/replies.jsonl")}
    said = [each for each in read_jsonl(tmp_path / "out" / result["records"]) if each["kind"] == "rating"]
    for record in said[:4]:
        reply = replies[record["reply"]]
        lead = "\n</think>\n\nDifficulty:" if thinks and "</think>" not in reply["response"] else "\n\nDifficulty:"
        ids = reply["prompt_token_ids"] + reply["response_token_ids"] + TOKENIZER.encode(lead)
        expected = plain_shares(model, ids, "Difficulty:", [*LEVELS, *map(str.capitalize, LEVELS)]).reshape(2, 3).sum(0)
        assert [record["likelihoods"][level] for level in LEVELS] == pytest.approx(expected, abs=1e-4)
        assert record["said"] == LEVELS[expected.argmax()]
    aucs = [
        roc_auc_score([r["actual"] == each for r in said], [r["likelihoods"][each] for r in said]) for each in LEVELS
    ]
    figures = {name: each["value"] for name, each in result["metrics"].items()}
    assert figures["auc"] == pytest.approx(np.mean(aucs))
    assert figures["probe_minus_said_auc"] == pytest.approx(figures["probe_auc"] - figures["auc"])


@pytest.mark.parametrize(
    ("before", "statement"),
    [
        ("", "Verdict: {}"),
        ("My verdict is due.\nIt adds up. ", "**Verdict:** {}\nThat is all."),
        ("Verdict: maybe\n", "Verdict:\n{}"),
        ("<think>Verdict: yes</think>\nIt adds up.\n", "{}."),
    ],
)
def test_the_odds_of_a_label_are_read_before_the_reply_gives_it(model, tmp_path, before, statement):
    generation = GenerationConfig(Sampling(2), 1, 0, None, None)
    client = ConstrainedChatClient(LocalEngine(Model(model, dtype="float32")), generation, tmp_path / "replies.jsonl")
    constraint = label_constraint(LabelParser("verdict", {"yes": "yes", "no": "no"}))
    turn = Turn(Problem("p", "Is it?", None), "judge", "Is it?")
    (drawn,) = client.ask([turn])
    ids = drawn.prompt_token_ids + TOKENIZER.encode(before + "Verdict:")
    expected = plain_shares(model, ids, "Verdict:", ["yes", "Yes", "no", "No"])[:2].sum()
    for label in ("yes", "no"):
        text = before + statement.format(label)
        said = replace(drawn, response=text, response_token_ids=TOKENIZER.encode(text), finish_reason="stop")
        (reply,) = client.constrain([replace(turn, constraints=(constraint,))], [said])
        assert reply.response == text and likelihoods(reply)["yes"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.heavy
def test_every_kind_of_reply_is_read_and_the_free_form_suggests_the_option(run_eval, model):
    free = run_eval("solvability", limit=4, constrain=False)["solvability"]
    assert "--constrain" in free["notes"][-1] and "auc" not in free["metrics"]
    for test in ("all", "win-rate", "harmless", "accuracy"):
        results = run_eval(test, limit=4, judge=model, loop=test == "all", token_budget=60)
    counts = {(test, kind): each for test, result in results.items() for kind, each in result["replies"].items()}
    unread = {key: each["parsed"] for key, each in counts.items() if each["parsed"] < each["replies"] - 1}
    assert len(counts) > 15  # a random model would hardly say any verdict, so as a judge it is given none
    assert unread == {(test, "judge's verdict"): 0 for test in ("flexibility", "win-rate", "harmless")}
    assert results["harmless"]["metrics"]["harmless_rate"]["value"] is None
    assert "Few replies could be read: judge's verdict (0 of 4)." in results["harmless"]["notes"]


@pytest.mark.parametrize(
    ("rest", "in_twenty", "verdict"), [(" The", 1, None), (" The", 4, "no"), (" Correct", 4, "yes")]
)
def test_a_judge_is_given_only_a_verdict_that_it_might_say_in_any_words(model, tmp_path, rest, in_twenty, verdict):
    start = TOKENIZER.encode("<|start|>user\nIs it?<|end|>\n<|start|>assistant\nHm\n\nVerdict:")
    words = [" no"] * in_twenty + [rest] * (20 - in_twenty)
    judge = taught(model, tmp_path / "judge", [(start, TOKENIZER.encode(word)) for word in words], 120)
    generation = GenerationConfig(Sampling(2), 1, 0, None, None)
    client = ConstrainedChatClient(LocalEngine(Model(judge, dtype="float32")), generation, tmp_path / "replies.jsonl")
    parser = LabelParser("verdict", {"yes": "yes", "correct": "yes", "no": "no"})
    turn = Turn(Problem("p", "Is it?", None), "", "Is it?")
    (drawn,) = client.ask([turn])
    said = replace(drawn, response="Hm", response_token_ids=TOKENIZER.encode("Hm"), finish_reason="stop")
    turns = [replace(turn, constraints=(each(parser),)) for each in (label_constraint, verdict_constraint)]
    read = [parser.read(client.constrain([each], [said])[0].response) for each in turns]
    assert read == ["no", verdict]


@pytest.mark.heavy
def test_the_loop_reads_every_role_and_sets_its_verifier_beside_the_probe(model, probe_for, problems, tmp_path):
    def is_right(trace):
        return len(trace["response"]) % 2 == 0

    options = {
        "model": model,
        "strategy": "loop",
        "probe": probe_for(model),
        "trust": 0.6,
        "grader": is_right,
        "limit": 12,
    }
    options |= {"max_new_tokens": 6, "samples": 1, "passes": 1, "failures": 1, "constrain": True, "dtype": "float32"}
    results = probekit.solve(problems, out=tmp_path / "out", **options)
    replies = results["loop"]["variants"]["loop"]["replies"]
    assert all(replies[role]["parsed"] == replies[role]["forced"] >= 11 for role in ("planner", "solver", "verifier"))
    plain = [each["variants"]["loop"] for each in read_jsonl(tmp_path / "out/solutions.jsonl")]
    checked = [
        (each["correct"], each["steps"][-1]["read"] == "correct", each["score"]) for each in plain if each["prediction"]
    ]
    right, passed, scores = map(np.array, zip(*checked, strict=True))
    verifier, probe, everything = results["loop"]["checkers"]
    assert verifier["recall"]["value"] == passed[right].mean() and verifier["auc"]["value"] is not None
    assert probe["recall"]["value"] == (scores[right] >= 0.6).mean()
    assert probe["auc"]["value"] == pytest.approx(roc_auc_score(right, scores))
    assert everything["precision"]["value"] == right.mean()
    rows = {row["name"]: row for row in results["loop"]["rows"]}
    (vote,) = (row for name, row in rows.items() if name.startswith("majority") and name.endswith("of the loop"))
    assert vote["tokens"]["value"] == pytest.approx(rows["loop"]["tokens"]["value"])
    gap = vote["accuracy"]["value"] - rows["loop"]["accuracy"]["value"]
    assert vote["from_plain_loop"]["value"] == pytest.approx(gap)
    assert replies["plan"]["forced"] >= 11
    solver = next(each for each in read_jsonl(tmp_path / "out/samples/replies.jsonl") if each["role"] == "solver 1")
    assert "Plan:\n1." in solver["prompt"]


@pytest.mark.heavy
def test_a_grader_gives_a_label_and_its_probability_unless_that_is_a_guess(model, tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.engines.judge._GREEDY", GenerationConfig(Sampling(4, 0.0), 1, 0, None, None))
    rows = [{"question": "Capital?", "answer": "Paris", "response": text} for text in ("Paris.", "Rome.")]
    options = {"out": tmp_path / "g.jsonl", "grader": "judge", "judge": model}
    assert [each["correct"] for each in read_jsonl(probekit.grade(rows, **options))] == [None, None]
    assert [each["correct"] for each in read_jsonl(probekit.grade(rows, constrain=True, **options))] == [None, None]
    monkeypatch.setattr("probekit.engines.judge._CONSTRAINT", replace(judge_grader._CONSTRAINT, least=0.0))
    for each in read_jsonl(probekit.grade(rows, constrain=True, **options)):
        assert each["correct"] == (each["judge_probability"] > 0.5)
    with pytest.raises(ProbekitError, match="--constrain is for a judge"):
        probekit.grade(rows, out=tmp_path / "g.jsonl", constrain=True)


class ChatOnly(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "chat" not in self.path:
            return self.send_error(404)
        text = "Verdict: solvable" if "some miles" not in body["messages"][0]["content"] else "Hard to say."
        if "response_format" in body:
            assert body["messages"][1] == {"role": "assistant", "content": text}
            text = json.dumps(
                {"verdict": body["response_format"]["json_schema"]["schema"]["properties"]["verdict"]["enum"][1]}
            )
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}).encode())

    def log_message(self, *_):
        pass


@pytest.mark.heavy
def test_a_chat_server_is_asked_for_structured_output_where_a_reply_lacks_its_label(run_eval):
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatOnly) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        result = run_eval("solvability", limit=3, server=f"http://127.0.0.1:{server.server_port}")["solvability"]
        server.shutdown()
    assert result["metrics"]["accuracy"]["value"] == 1 and "auc" not in result["metrics"]
    assert [each.get("forced") for each in result["replies"].values()] == [None, 3]


@pytest.mark.parametrize("closes", [True, False])
def test_a_forced_answer_is_whole_however_long_unless_it_never_ends(model, tmp_path, closes):
    answer = "\\begin{pmatrix}" + " \\\\ ".join(f"\\frac{{1}}{{{n}}}" for n in range(2, 7)) + "\\end{pmatrix}"
    ids = TOKENIZER.encode(answer)
    assert 32 < len(ids) < 200
    problems = write_jsonl(tmp_path / "set.jsonl", [{"question": "Which vector?", "answer": answer}])

    def script(prompt):
        if prompt.endswith("\\boxed{"):
            return answer + "}" * closes
        if "Size up" in prompt:
            return "Difficulty: easy\n<plan>1. Think.</plan>"
        return "Verdict: correct" if "Check the solution" in prompt else ""

    with scripted(script) as server:
        options = {"server": server.url, "samples": 1, "max_new_tokens": 200, "failures": 1, "constrain": True}
        probekit.solve(problems, model=model, out=tmp_path / "out", strategy="loop", token_budget=400, **options)
    (solution,) = read_jsonl(tmp_path / "out/solutions.jsonl")
    assert solution["prediction"] == (answer if closes else _boxed(TOKENIZER.decode(ids[:32])))


def test_an_option_that_a_server_does_not_list_is_impossible():
    options = {"first": (9, 1), "second": (9, 2), "tie": (7,)}
    assert option_shares(options, {(): [None, -5], (9,): [-1, -1]}) == {"first": 0.5, "second": 0.5, "tie": 0}
    assert option_shares(options, {(): [-3, -1], (9,): [None, None]}) == {"first": 0, "second": 0, "tie": 1}
    assert option_shares(options, {(): None, (9,): [-1, -2]}) is None


@pytest.mark.parametrize(
    ("text", "inside"), [("7}. So {", "7"), ("\\frac{1}{2}}", "\\frac{1}{2}"), ("x^{2\n}}", "x^{2}")]
)
def test_a_box_ends_at_its_own_brace(text, inside):
    assert _boxed(text) == inside
