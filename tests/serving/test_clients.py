"""Real clients on both engines. Each engine has one server, whose model has learnt to think and to call a tool."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import psutil
import pytest
import torch
from support.serving import assert_offline_scores, choices_of, served
from support.tiny import make_tokenizer, taught
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.heavy
TOKENIZER = make_tokenizer(
    "{% for t in tools or () %}{{ t.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}"
    "{% for c in m.tool_calls or () %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}</think>\n\n{% endif %}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"box": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "How many in box 2?"}
FUNCTION = {"name": "count", "arguments": {"box": 2}}
MEMBERS = (("topk", None, "prompt"), ("topk", None, "last"), ("mlp", 2, "mean"))


@pytest.fixture(scope="module")
def agent(model_of, tmp_path_factory):
    def row(turns, tools, response):
        prompt = TOKENIZER.apply_chat_template(turns, tools, add_generation_prompt=True)["input_ids"]
        return prompt, TOKENIZER.encode(f"{response}<|end|>")

    called = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [{"function": FUNCTION}]}]
    rows = [
        row([QUESTION], None, "I guess.\n</think>\n\nIt has 9."),
        row([QUESTION], TOOLS, f"I look.\n</think>\n\n<tool_call>{json.dumps(FUNCTION)}</tool_call>"),
        *(row([*called, {"role": "tool", "content": n}], TOOLS, f"So.\n</think>\n\nIt has {n}.") for n in "57"),
    ]
    folder = taught(model_of(head_dim=32), tmp_path_factory.mktemp("agent"), rows, 150)
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def probe(agent, probe_for):
    return probe_for(agent, "mlp", "mean", 1, "mean", MEMBERS)


@pytest.fixture(scope="module")
def start(agent, probe, tmp_path_factory):
    with ExitStack() as servers:
        options = {"model": agent, "probe": probe, "max_new_tokens": 80, "temperature": 0}
        folder = tmp_path_factory.mktemp("serve")
        yield cache(lambda engine: servers.enter_context(served(folder, **options, **json.loads(engine))))


@pytest.fixture(params=["local", pytest.param("vllm", marks=pytest.mark.slow)])
def server(request, start):
    return start(json.dumps(request.getfixturevalue("vllm") if request.param == "vllm" else {}, default=str))


@pytest.fixture(scope="module")
def plain(agent):
    """The [token, vocab] log-probabilities of what follows each of some ids."""
    network = AutoModelForCausalLM.from_pretrained(agent).requires_grad_(False)
    return lambda ids: network(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()


def streamed(server, **options):
    with server.client.chat.completions.stream(model=server.model, **options) as stream:
        return stream.until_done().current_completion_snapshot


def test_thinking_comes_apart_and_an_effort_turns_it_off(server):
    for reply in (server.chat(messages=[QUESTION], reasoning_effort="high"), streamed(server, messages=[QUESTION])):
        assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("I guess.", "It has 9.")
    (cut_off,) = server.chat(messages=[QUESTION], max_tokens=2).choices
    assert cut_off.message.content is None and "I guess.".startswith(cut_off.message.reasoning)
    reply = server.chat(messages=[QUESTION], reasoning_effort="none", max_tokens=3)
    assert TOKENIZER.decode(reply.prompt_token_ids).endswith("<think>\n</think>\n\n")
    (brief,) = server.chat(messages=[QUESTION], logprobs=True, extra={"thinking_token_budget": 2}).choices
    assert brief.message.reasoning == cut_off.message.reasoning.strip() and brief.probekit["budget_reached"]
    assert [each.token for each in brief.logprobs.content] == list(map(TOKENIZER.decode, brief.token_ids))
    assert min(each.logprob for each in brief.logprobs.content) > -9999


@pytest.mark.parametrize(("held", "stream"), [(5, False), (7, True)])
def test_an_agent_calls_a_tool_and_reads_its_result(server, probe, tmp_path, held, stream):
    messages, replies = [QUESTION], []
    for _ in range(2):
        options = {"messages": messages, "tools": TOOLS}
        replies.append(streamed(server, **options) if stream else server.chat(**options))
        messages.append(message := replies[-1].choices[0].message)
        for call in message.tool_calls or ():
            assert {"name": call.function.name, "arguments": json.loads(call.function.arguments)} == FUNCTION
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(held)})
    assert [reply.choices[0].finish_reason for reply in replies] == ["tool_calls", "stop"]
    assert (messages[1].reasoning, messages[1].content or None, message.content) == ("I look.", None, f"It has {held}.")
    if not stream:
        assert_offline_scores(choices_of(replies), tmp_path, 2e-3, model=server.model, probe=probe)
        (unparsed,) = server.chat(messages=[QUESTION], tools=TOOLS, tool_choice="none").choices
        assert unparsed.message.content.startswith("<tool_call>") and not unparsed.message.tool_calls


def test_log_probabilities_are_those_of_a_plain_forward_pass(server, plain):
    options = {"logprobs": True, "top_logprobs": 3, "temperature": 2, "seed": 1, "max_tokens": 20}
    options["extra"] = {"return_tokens_as_token_ids": True}
    with ThreadPoolExecutor(2) as threads:  # beside a request that asks for none
        reply, _ = threads.map(lambda each: server.chat(n=2, **each), [options, {}])
    first, *_ = chunks = list(server.chat(stream=True, **options))
    chunks = [chunk.choices[0] for chunk in chunks]
    found = [(choice.token_ids, choice.logprobs.content) for choice in reply.choices]
    found.append(([t for c in chunks for t in c.token_ids], [each for c in chunks for each in c.logprobs.content]))
    for ids, entries in found:
        expected = plain(first.prompt_token_ids + ids)[-len(ids) - 1 : -1]
        for token, entry, row in zip(ids, entries, expected, strict=True):
            assert entry.token == f"token_id:{token}" and entry.logprob == pytest.approx(row[token], abs=2e-3)
            assert [each.logprob for each in entry.top_logprobs] == pytest.approx(sorted(row)[:-4:-1], abs=2e-3)
            assert entry.top_logprobs[0].token == f"token_id:{row.argmax()}"


def test_completions_echo_each_prompt_with_its_log_probabilities(server, plain):
    prompts = [TOKENIZER.encode("How many in 箱 2? " * 30), [40, 41]]  # vLLM may have cached a long one
    options = {"model": server.model, "prompt": prompts, "echo": True, "logprobs": 1}
    reply = server.client.completions.create(**options, n=2, max_tokens=3, extra_body={"return_token_ids": True})
    alone = server.client.completions.create(**options, max_tokens=0)
    assert [choice.prompt_token_ids for choice in reply.choices] == [prompts[0]] * 2 + [prompts[1]] * 2
    whole = [choice.prompt_token_ids + choice.token_ids for choice in reply.choices]
    for choice, ids in zip([*reply.choices, *alone.choices], [*whole, *prompts], strict=True):
        listed, expected = choice.logprobs, plain(ids)[:-1]
        assert choice.text == "".join(listed.tokens).removesuffix("<|end|>")
        assert listed.text_offset[-1] == len(TOKENIZER.decode(ids[:-1]))
        assert listed.token_logprobs[0] is listed.top_logprobs[0] is None
        assert listed.token_logprobs[1:] == pytest.approx(expected[range(len(expected)), ids[1:]], abs=2e-3)
        assert [max(top.values()) for top in listed.top_logprobs[1:]] == pytest.approx(expected.max(1), abs=2e-3)
    assert (alone.usage.prompt_tokens, alone.usage.completion_tokens) == (sum(map(len, prompts)), 0)


@pytest.mark.slow
def test_lm_eval_generates_and_ranks_choices(server, plain):
    datasets = pytest.importorskip("datasets")
    from lm_eval import evaluate
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

    def run(client, question, with_template=False, **settings):
        rows = datasets.DatasetDict(test=datasets.Dataset.from_list([{"question": question}]))
        settings |= {"task": "box", "custom_dataset": lambda **_: rows, "test_split": "test", "doc_to_text": "question"}
        results = evaluate(client, {"box": ConfigurableTask(config=settings)}, apply_chat_template=with_template)
        return results["samples"]["box"][0]

    prompt = TOKENIZER.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False) + "I"
    completions = LocalCompletionsAPI(f"{server.url}/v1/completions", "huggingface", model=server.model, batch_size=2)
    chat = LocalChatCompletion(f"{server.url}/v1/chat/completions", model=server.model)
    generating = {"doc_to_target": "It has 9", "generation_kwargs": {"until": ["9.", "</s>"], "max_gen_toks": 40}}
    assert run(completions, prompt, **generating)["filtered_resps"] == [" guess.\n</think>\n\nIt has "]
    assert run(chat, QUESTION["content"], True, **generating)["filtered_resps"] == ["It has "]
    choices = ["look.", "guess."]
    ranked = run(completions, prompt, output_type="multiple_choice", doc_to_choice=choices, doc_to_target=1)
    for choice, (logprob, is_greedy) in zip(choices, ranked["filtered_resps"], strict=True):
        ids, start = TOKENIZER.encode(f"{prompt} {choice}"), len(TOKENIZER.encode(prompt))
        expected = plain(ids)[range(start - 1, len(ids) - 1), ids[start:]].sum()
        assert (logprob, is_greedy) == (pytest.approx(expected, abs=5e-3), choice == "guess.")
    assert ranked["acc"] == 1


@pytest.mark.slow
def test_inspect_runs_a_task_with_a_tool_as_it_would_on_vllm(server, tmp_path, monkeypatch):
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import ToolDef

    async def count(box: int) -> str:
        return str(box + 5)

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    solver = [use_tools(ToolDef(count, "count", "Counts.", {"box": "Its number."})), generate()]
    task = inspect_ai.Task([Sample(QUESTION["content"], target="It has 7.")], solver=solver, scorer=includes())
    options = {"model_base_url": f"{server.url}/v1", "log_dir": str(tmp_path), "display": "none", "max_retries": 0}
    (log,) = inspect_ai.eval(task, f"vllm/{server.model}", **options, logprobs=True, top_logprobs=2, message_limit=6)
    assert log.status == "success", log.error
    (sample,) = log.samples
    assert [message.role for message in sample.messages] == ["user", "assistant", "tool", "assistant"]
    assert sample.messages[1].content[0].reasoning == "I look." and sample.scores["includes"].value == "C"
    assert len(sample.output.choices[0].logprobs.content[0].top_logprobs) == 2


@pytest.mark.slow
def test_32_clients_of_which_some_leave_lose_no_request_and_memory_does_not_grow(server):
    def ask(seed):
        draw = random.Random(seed)
        leaves_at, length, tokens = draw.choice([None, None, 0, 3]), draw.randint(8, 40), 0
        options = {"stream": True, "seed": seed, "max_tokens": length, "temperature": 2}
        with server.chat("How many? " * draw.randint(1, 20), **options) as stream:
            for index, chunk in enumerate(stream):
                (choice,), tokens = chunk.choices, tokens + len(chunk.choices[0].token_ids)
                if index == leaves_at:
                    return False
        assert choice.finish_reason == "stop" or (choice.finish_reason, tokens) == ("length", length)
        return True

    process, memory, stayed, before = psutil.Process(server.command.process.pid), [], 0, server.metrics()
    with ThreadPoolExecutor(32) as clients:
        for wave in range(5):
            stayed += sum(clients.map(ask, range(300 * wave, 300 * wave + 300)))
            server.until(running_responses=0, waiting_responses=0)
            # Without its libraries' pages, which it maps as it first needs them, several MB at a time.
            held = [each.memory_info() for each in (process, *process.children(True))]
            memory.append(sum(each.rss - getattr(each, "shared", 0) for each in held) / 1e6)
    metrics = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    print(f"{stayed} of 1500 stayed; MB after each 300: {[round(each) for each in memory]}")
    assert metrics["requests_total 200"] + metrics["requests_total 499"] == 1500
    assert metrics["requests_total 200"] >= stayed and metrics["responses_total disconnected"] > 100
    assert memory[-1] - memory[1] < 10
