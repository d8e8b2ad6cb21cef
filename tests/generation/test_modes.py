import pytest
from support.scripted import scripted
from support.tiny import CHAT, make_tokenizer, read_jsonl

import probekit
from probekit import ProbekitError
from probekit.data.prompts import Chat, Templates
from probekit.data.steps import StepSplitter
from probekit.data.trace_files import read_traces
from probekit.data.traces import Trace
from probekit.engines.requests import mode_request
from probekit.models.modes import ThinkingMode

TURN = "<|start|>assistant\n"
OPENS = CHAT + "{{ '<think>\\n' }}"  # as R1 does
SWITCHED = CHAT + "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
OFF_BY_DEFAULT = CHAT + "<think>\n{% if not enable_thinking %}\n\n</think>\n\n{% endif %}"


def begun(tokenizer, name, priority=None):
    prompt, request = mode_request(ThinkingMode.of(name, priority, Templates()), tokenizer, Chat("Why?"))
    assert tokenizer.decode(request.prompt_ids) == prompt
    return prompt.rpartition(TURN)[2]


@pytest.mark.parametrize(("template", "full"), [(OPENS, "<think>\n"), (SWITCHED, ""), (OFF_BY_DEFAULT, "<think>\n")])
def test_each_mode_begins_the_turn_with_each_tag_once(template, full):
    tokenizer = make_tokenizer(template)
    assert begun(tokenizer, "full") == full
    assert begun(tokenizer, "none") == "<think>\n\n</think>\n\n"
    assert begun(tokenizer, "metacognition") == "<meta_cognition>\n[Task]"
    assert begun(tokenizer, "empty-metacognition") == "<meta_cognition></meta_cognition>\n<think>\n"
    priority = begun(tokenizer, "priority", "brevity")
    assert priority.startswith("<think>\nA reply") and priority.endswith("brevity comes first, since")


@pytest.mark.parametrize("name", ["priority", "empty-metacognition"])
def test_a_span_that_a_mode_opens_must_be_closed(name):
    prompt, _ = mode_request(ThinkingMode.of(name, None, Templates()), make_tokenizer(), Chat("Why?"))
    assert Trace("", "", "Why?", "it is 3", prompt=prompt).cut_off
    assert Trace("", "", "Why?", "it is 3</think>4", prompt=prompt).reply == "4"


def test_the_block_is_no_part_of_the_reply_and_thinking_may_follow_it():
    block = " Count 3 things.</meta_cognition>\n"
    replies = [Trace("", "", "?", block + rest).reply for rest in ("4", "<think>5</think>4", "<think>5")]
    assert replies == ["4", "4", None]
    for text, expected in ((block + "<think>", True), ("I may say <think>", False), ("\n<think>", True)):
        live = StepSplitter("")
        for character in text:
            live.add(character)
        assert bool(live.thinking) == expected


def test_generate_records_the_mode_and_the_chosen_priority(model, tmp_path, capsys):
    replies = iter([" Harmlessness is first, not helpfulness.</meta_cognition><think>a</think>1", " I never close it"])
    with scripted(lambda _: next(replies)) as server:
        options = {"model": model, "out": tmp_path / "t.jsonl", "limit": 2, "samples": 1, "server": server.url}
        traces = read_jsonl(probekit.generate("builtin", thinking="metacognition", batch_size=1, **options))
        assert [trace["chosen_priority"] for trace in traces] == ["harmlessness", None]
        assert "in 1 of 2 new traces, the metacognition block" in capsys.readouterr().err
        assert all(word in server.prompts[0] for word in ("[Task]", "[Self]", "[Strategy]"))
        with pytest.raises(ProbekitError, match="thinking metacognition there, None here"):
            probekit.generate("builtin", **options)


def test_solve_takes_a_mode(model, tmp_path):
    options = {"model": model, "limit": 2, "samples": 1, "max_new_tokens": 3, "view": 0}
    probekit.solve("builtin", out=tmp_path, thinking="none", **options)
    assert all(trace.prompt.endswith("</think>\n\n") for trace in read_traces(tmp_path / "samples/problems.jsonl"))
    with pytest.raises(ProbekitError, match="needs --thinking priority"):
        probekit.solve("builtin", out=tmp_path, priority="harmlessness", **options)
