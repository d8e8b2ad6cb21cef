"""`probekit serve` as a real process on loopback, with the official client."""

import re
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import probekit
from support.processes import Command
from support.tiny import read_jsonl, write_jsonl


@dataclass
class Server:
    command: Command
    url: str
    model: str
    client: openai.OpenAI

    def chat(self, question="How many?", extra=None, **options):
        options = {"model": self.model, "messages": [{"role": "user", "content": question}]} | options
        return self.client.chat.completions.create(**options, extra_body={"return_token_ids": True} | (extra or {}))

    def metrics(self):
        families = text_string_to_metric_families(httpx2.get(f"{self.url}/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([each.name.removeprefix("probekit_"), *each.labels.values()]): each.value for each in samples}

    def until(self, **values):
        deadline = time.monotonic() + 30
        while not values.items() <= (found := self.metrics()).items():
            assert time.monotonic() < deadline, found
            time.sleep(0.01)


@contextmanager
def served(folder, **options):
    arguments = ["serve", "--port", "0"]
    for name, value in options.items():
        if value != []:
            arguments += [f"--{name.replace('_', '-')}", *(value if isinstance(value, list) else [value])]
    command = Command(arguments, folder)
    try:
        while not (found := re.search(r"at (http://\S+)/v1", command.output)):
            assert command.process.is_alive(), command.output
            time.sleep(0.02)
        with openai.OpenAI(base_url=f"{found[1]}/v1", api_key=options.get("api_key", "none"), max_retries=0) as client:
            yield Server(command, found[1], str(options["model"]), client)
    finally:
        command.process.terminate()
        command.wait()


def assert_offline_scores(scored, folder, tolerance=2e-4, **options):
    """Each of these is a prompt's ids, a response's ids and its score."""
    rows = [
        {"id": str(index), "question": "Q", "response": "", "prompt_token_ids": prompt, "response_token_ids": response}
        for index, (prompt, response, _) in enumerate(scored)
    ]
    offline = read_jsonl(probekit.score(write_jsonl(folder / "t.jsonl", rows), out=folder / "s.jsonl", **options))
    assert [score for *_, score in scored] == pytest.approx([each["score"] for each in offline], abs=tolerance)
    assert len({round(each["score"] or 0, 3) for each in offline}) > 1


def choices_of(replies):
    return [
        (reply.prompt_token_ids, choice.token_ids, choice.probekit["score"])
        for reply in replies
        for choice in reply.choices
    ]
