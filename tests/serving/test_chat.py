"""The endpoint through the official client."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from support.probes import MEMBERS
from support.serving import assert_offline_scores, choices_of, served
from support.tiny import make_tokenizer, read_jsonl

import probekit

pytestmark = pytest.mark.heavy
TOKENIZER = make_tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def probe(model_of, probe_for):
    return probe_for(model_of(), "mlp", "mean", 1, "mean", MEMBERS)


@pytest.fixture(scope="module")
def server(model_of, probe, tmp_path_factory):
    limits = {"max_new_tokens": 24, "max_request_bytes": 20_000, "batch_size": 16, "max_queue": 16}
    with served(
        tmp_path_factory.mktemp("serve"), model=model_of(), probe=probe, api_key="sk-ours", **limits
    ) as running:
        yield running


def test_a_whole_conversation_is_answered_with_the_offline_scores(server, probe, tmp_path):
    turns = [("system", "Be brief."), ("user", "2 + 2?"), ("assistant", "4"), ("user", "And 3 + 3?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    sent = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *messages[1:]]
    reply = server.chat(messages=sent, n=3, seed=1)
    assert reply.prompt_token_ids == TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    for choice in reply.choices:
        assert choice.message.content == TOKENIZER.decode(choice.token_ids).removesuffix("<|end|>")
    assert reply.usage.completion_tokens == sum(len(choice.token_ids) for choice in reply.choices)
    assert_offline_scores(choices_of([reply]), tmp_path, model=server.model, probe=probe)
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve(server.model).id]


def test_a_stream_is_the_same_reply_with_running_scores(server):
    whole = server.chat(n=2, seed=5)
    *chunks, last = server.chat(n=2, seed=5, stream=True, stream_options={"include_usage": True})
    assert (chunks[0].prompt_token_ids, last.usage, last.choices) == (whole.prompt_token_ids, whole.usage, [])
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [token for each in own for token in each.token_ids] == choice.token_ids
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert own[-1].probekit == choice.probekit and len({each.probekit["score"] for each in own}) > 5
    with server.client.chat.completions.stream(model=server.model, messages=HELLO, seed=2) as helper:
        streamed = helper.until_done().current_completion_snapshot.choices[0]
    plain = server.chat("Hello", seed=2).choices[0]
    assert streamed.message.content == plain.message.content
    assert not streamed.probekit["final"]  # this helper keeps the first chunk's extra fields


def test_concurrent_requests_share_batches_and_change_nothing_in_one_another(server, probe, tmp_path):
    def ask(index):
        sampling = [{}, {"temperature": 0}, {"temperature": 0.5, "top_p": 0.8}][index % 3]
        return server.chat("How many? " * (1 + index), seed=index, max_tokens=20 + 3 * index, **sampling)

    alone = choices_of(map(ask, range(14)))
    with ThreadPoolExecutor(14) as threads:
        asking, widest = [threads.submit(ask, index) for index in range(14)], 0
        while not all(each.done() for each in asking):
            widest = max(widest, server.metrics()["running_responses"])
    together = choices_of(each.result() for each in asking)
    assert widest > 3 and [ids for _, ids, _ in together] == [ids for _, ids, _ in alone]
    assert_offline_scores(together, tmp_path, model=server.model, probe=probe)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_left_out_even_across_tokens(server, stream):
    whole = server.chat(seed=3).choices[0]
    ids, text = whole.token_ids, whole.message.content
    stop = next(each for i in range(2, 20) if (each := TOKENIZER.decode(ids[i : i + 2])).isascii())
    reply = server.chat(seed=3, stop=[stop, text[0] + "never"], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join((each.delta if stream else each.message).content for each in choices) == text.partition(stop)[0]
    assert choices[-1].finish_reason == "stop"


def test_best_of_n_gives_the_highest_score_and_counts_every_token(server):
    plain, best = (server.chat(n=6, seed=9, extra=extra) for extra in (None, {"probekit": {"strategy": "best-of-n"}}))
    expected = max(plain.choices, key=lambda each: (each.finish_reason == "stop", each.probekit["score"]))
    (choice,) = best.choices
    assert (choice.index, choice.message, best.usage) == (0, expected.message, plain.usage)
    assert [each["score"] for each in choice.probekit["samples"]] == [each.probekit["score"] for each in plain.choices]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"model": "other"}, 404, "runs only"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "robot", "content": "4"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "tool", "content": "4"}]}, 400, "last message"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}, 400, "last message"),
        ({"messages": [{"role": "user", "content": "z " * 3000}]}, 400, "no room in a context of 2048"),
        ({"messages": [{"role": "user", "content": "z" * 30_000}]}, 413, "limit of 20000"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}, *HELLO]}, 400, "a tool call lacks"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}]}, *HELLO]}, 400, "tool_calls. Put that"),
        ({"n": 33}, 400, "at most 32"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": "5"}, 400, "max_tokens"),
        ({"stop": ""}, 400, "stop"),
        ({"frequency_penalty": 0.5}, 400, "does not support frequency_penalty"),
        ({"tools": [{"type": "function"}]}, 400, "tools.0.function"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "leaves out the chat's tools. Put that"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"thinking_token_budget": 0}, 400, "thinking_token_budget"),
        ({"prompt": ""}, 400, "under two tokens"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [5, -1]}, 400, "prompt"),
        ({"prompt": [5, 2**70]}, 400, "no embedding"),
        ({"prompt": ["Hello"] * 33}, 400, "at most 32"),
        ({"prompt": "Hello", "suffix": "!"}, 400, "does not support suffix"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template_kwargs"),
        ({"probekit": {"stop": "abstain"}}, 400, "--thresholds"),
        (b"{", 400, "JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "JSON"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_form(server, body, status, words):
    path, usual = ("completions", {}) if "prompt" in str(body) else ("chat/completions", {"messages": HELLO})
    content = {"content": body} if isinstance(body, bytes) else {"json": usual | body}
    headers = {"authorization": "Bearer sk-ours", "content-type": "application/json"}
    reply = httpx2.post(f"{server.url}/v1/{path}", headers=headers, **content)
    assert reply.status_code == status and words in reply.json()["error"]["message"]


def test_a_body_of_no_stated_length_has_the_same_limit(server):
    headers = {"authorization": "Bearer sk-ours", "content-type": "application/json"}
    reply = httpx2.post(f"{server.url}/v1/chat/completions", headers=headers, content=iter([b" " * 9000] * 3))
    assert reply.status_code == 413


def test_the_key_guards_the_model_and_not_the_health(server):
    wrong = server.client.with_options(api_key="sk-theirs")
    for call in (wrong.models.list, lambda: wrong.chat.completions.create(model=server.model, messages=HELLO)):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert httpx2.get(f"{server.url}/health").json() == {"status": "ok"}
    assert server.url.startswith("http://127.0.0.1:") and "sk-ours" not in server.command.output


def test_our_own_client_samples_on_it_with_exact_ids(server, monkeypatch, tmp_path):
    monkeypatch.setenv("PROBEKIT_API_KEY", "sk-ours")
    options = {"model": server.model, "server": server.url, "limit": 2, "samples": 2, "max_new_tokens": 9}
    traces = read_jsonl(probekit.generate("builtin", out=tmp_path / "t.jsonl", **options))
    assert [trace.get("warnings") for trace in traces] == [None] * 4


@pytest.mark.parametrize("tiny", [{"top_p": 0}, {"top_p": 1e-50}, {"temperature": 1e-50}])
def test_a_tiny_top_p_or_temperature_is_greedy(server, tiny):
    assert server.chat(**tiny).choices[0].token_ids == server.chat(temperature=0).choices[0].token_ids


def test_vllms_options_are_taken_at_their_defaults(server):
    usual = {"ignore_eos": False, "min_tokens": 0, "stop_token_ids": [], "echo": False, "add_generation_prompt": True}
    assert server.chat(seed=1, extra=usual).choices == server.chat(seed=1).choices
    for name, value in {"ignore_eos": True, "min_tokens": 1, "add_generation_prompt": False}.items():
        with pytest.raises(openai.BadRequestError, match=f"does not support {name}"):
            server.chat(extra={name: value})


def test_a_past_turn_may_have_no_content(server):
    def prompt(**turn):
        reply = server.chat(messages=[*HELLO, {"role": "assistant", "content": None, **turn}, *HELLO], max_tokens=1)
        return TOKENIZER.decode(reply.prompt_token_ids)

    assert "assistant\n<|end|>" in prompt() and "assistant\nNo answer.<|end|>" in prompt(refusal="No answer.")
