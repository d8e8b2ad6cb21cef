"""Each family's way of marking its thinking. The real chat templates are those that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support.probes import exit_probe
from support.tiny import CHAT, make_tokenizer, read_jsonl, save_model, write_jsonl

import probekit
from probekit.data.prompts import Chat
from probekit.data.steps import ANSWER_CUE, StepSplitter
from probekit.data.traces import Trace
from probekit.engines.interface import Sampling
from probekit.engines.kinds.local import LocalEngine
from probekit.engines.requests import mode_request
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.inference.monitoring.tracker import EarlyStop
from probekit.models.extraction.encoding import Encoder
from probekit.models.model import Model
from probekit.models.modes import ThinkingMode
from probekit.models.text import decode, thinking_format

THOUGHT, REPLY = "The answer is 3. No, wait.", "The answer is 17."
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
# By template: what the model writes before its thinking, and between that and its reply.
WRITES = {
    "gptoss": (ANALYSIS, f"<|end|><|start|>assistant{FINAL}"),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "gemma4_v2": ("<|channel>thought\n", "<channel|>"),
    "mistral_medium_3_5": ("[THINK]", "[/THINK]"),
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "qwen3_5_think": ("", "\n</think>\n\n"),
    "olmo3_think": ("", "\n</think>\n\n"),
    "nemotron_3_nano": ("", "\n</think>\n\n"),
    "deepseek_r1_distill": ("", "\n</think>\n\n"),
    "glm4moe": ("<think>\n", "\n</think>\n\n"),
    "seed": ("<seed:think>", "</seed:think>"),
}


@pytest.fixture(scope="module", params=WRITES)
def family(request, tmp_path_factory):
    if request.param == "seed":  # TRL has none for Seed, whose own ends a prompt as ours does
        template = CHAT + "{# <seed:think> #}"
    elif spec := find_spec("trl"):
        template = (Path(spec.origin).parent / "chat_templates" / f"{request.param}.jinja").read_text()
    else:
        pytest.skip("the real chat templates come with TRL, which is not installed")
    template = "{% set bos_token = '<s>' %}" + template
    return Model(save_model(tmp_path_factory.mktemp("m"), template=template)), *WRITES[request.param]


def asked(model, mode):
    return mode_request(ThinkingMode(mode, "Be brief."), model.tokenizer, Chat("What is 8 + 9?"))


def covered(model, trace, pool):
    spans = Encoder(model, 4)(trace).spans
    ids = np.concatenate([spans.prompt, spans.response])
    return decode(model.tokenizer, ids[spans.positions(pool)].tolist()).strip()


def test_grading_cut_offs_and_pools_follow_the_format(family, tmp_path):
    model, opening, closing = family
    common = {"question": "What is 8 + 9?", "answer": "17", "prompt": asked(model, "full")[0]}
    responses = [opening + THOUGHT + closing + REPLY, opening + REPLY, opening + REPLY + closing + "3"]
    path = write_jsonl(tmp_path / "t.jsonl", [common | {"response": each} for each in responses])
    assert [each["correct"] for each in read_jsonl(probekit.grade(path, out=path))] == [True, None, False]
    trace = Trace("t", "p", response=responses[0], **common)
    assert (covered(model, trace, "think"), covered(model, trace, "answer")) == (THOUGHT, "17")
    assert THOUGHT.startswith(covered(model, trace, "first"))
    apart = Trace("t", "p", response=REPLY, reasoning=THOUGHT, **common)  # as a server returns it
    assert Encoder(model, 4)(apart).text[1].lstrip() == responses[0]


def test_each_mode_begins_the_turn_in_the_models_own_format(family):
    model, opening, closing = family
    for mode in ("none", "priority"):
        prompt = asked(model, mode)[0]
        assert Trace("t", "p", "q", REPLY, prompt=prompt).reply == (REPLY if mode == "none" else None)
    assert prompt.endswith(opening + "Be brief.")
    assert Trace("t", "p", "q", THOUGHT + closing + REPLY, prompt=prompt).reply == REPLY
    assert asked(model, "none")[0] != asked(model, "full")[0]


@pytest.mark.heavy
def test_every_mode_is_right_on_every_template_that_can_think():
    if not (spec := find_spec("trl")):
        pytest.skip("the real chat templates come with TRL, which is not installed")
    tokenizer, checked = make_tokenizer(), 0
    for file in (Path(spec.origin).parent / "chat_templates").glob("*.jinja"):
        tokenizer.chat_template = "{% set bos_token = '<s>' %}" + file.read_text()
        marks = thinking_format(tokenizer)
        if "training" in file.name or (marks.sign or marks.open) not in tokenizer.chat_template:
            continue
        modes = ("full", "none", "priority", "metacognition")
        full, none, priority, block = (
            mode_request(ThinkingMode(m, "Be brief."), tokenizer, Chat("Why?"))[0] for m in modes
        )
        assert full != none and not full.rstrip().endswith(marks.close), file.name
        assert Trace("t", "p", "q", REPLY, prompt=none).reply == REPLY, file.name
        assert Trace("t", "p", "q", REPLY, prompt=priority).reply is None, file.name
        assert marks.close not in priority.rpartition("Why?")[2] + block.rpartition("Be brief.")[2], file.name
        checked += 1
    assert checked > 40


def test_no_text_is_begun_outside_a_channel(tmp_path):
    model = save_model(tmp_path / "m", template="{{ messages[-1].content }}<|start|>assistant{# <|channel|> #}")
    options = {"model": model, "limit": 1, "samples": 1, "max_new_tokens": 2}
    (drawn,) = read_jsonl(probekit.generate("builtin", out=tmp_path / "a.jsonl", prefill="It is", **options))
    assert drawn["prompt"].endswith(f"assistant{FINAL}It is")
    (drawn,) = read_jsonl(probekit.generate("builtin", out=tmp_path / "b.jsonl", thinking="metacognition", **options))
    assert f"assistant{ANALYSIS}<meta_cognition>" in drawn["prompt"] and Trace.from_record(drawn).reply is None


def test_the_monitor_sees_the_span_and_closes_it(family, monkeypatch):
    model, opening, closing = family
    live, text = StepSplitter(asked(model, "full")[0]), opening + THOUGHT + closing + REPLY
    inside = "".join(letter for letter in text if (live.thinking, live.add(letter))[0])
    assert inside.strip() == (THOUGHT + closing).strip()
    add = StepSplitter.add
    monkeypatch.setattr(StepSplitter, "add", lambda *given: add(*given) or True)  # a random model writes no steps
    observer = ProbeObserver(exit_probe(model, 0.0), model.checkpoint, EarlyStop("think", 0.0))
    (done,) = LocalEngine(model).with_observer(observer).complete([asked(model, "priority")[1]], Sampling(99))
    assert decode(model.tokenizer, done.token_ids[done.extra["thinking_closed_at"] :]).startswith(closing + ANSWER_CUE)


@pytest.mark.parametrize(
    ("response", "reply"),
    [
        (f"{FINAL}17", "17"),
        (f"{ANALYSIS}3<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>17", "17"),
        ("analysisWe get 3.assistantfinal17", "17"),
        ("analysisWe get 3.", None),
        ("analysisthe sum is 3", None),
        ("analysis我们得到 3", None),
        ("analysis shows 17", "analysis shows 17"),
        ("Write [THINK] to begin. 17", "Write [THINK] to begin. 17"),
        ("<think>They end with [/THINK], so 3.</think>17", "17"),
        ("[THINK]They end with </think>, so 3.[/THINK]17", "17"),
    ],
)
def test_the_text_alone_shows_the_format(response, reply):
    assert Trace("t", "p", "q", response).reply == reply


def test_the_users_own_tags_stay_with_the_traces(model, tmp_path):
    tags, rows = ["<reason>", "</reason>"], [f"<reason>{THOUGHT}</reason>17", f"<reason>{REPLY}"]
    path = write_jsonl(tmp_path / "t.jsonl", [{"question": "Q", "answer": "17", "response": each} for each in rows])
    graded = probekit.grade(path, out=tmp_path / "g.jsonl", thinking_tags=tags)
    assert [each["correct"] for each in read_jsonl(graded)] == [True, None]
    store = probekit.extract(graded, model=model, out=tmp_path / "s.zarr", signals="mlp", pool="think")
    assert np.isfinite(store.features("mlp", 1, "think")).all() and store.traces["cut_off"].sum() == 1
    options = {"limit": 1, "samples": 1, "max_new_tokens": 3, "thinking": "priority", "thinking_tags": tags}
    (drawn,) = read_jsonl(probekit.generate("builtin", model=model, out=tmp_path / "d.jsonl", **options))
    assert "<reason>" in drawn["prompt"] and Trace.from_record(drawn).reply is None
    with pytest.raises(probekit.ProbekitError, match="two different tags"):
        probekit.grade(path, out=tmp_path / "g.jsonl", thinking_tags="<reason>")
