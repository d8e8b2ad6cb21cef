import pytest

from probekit.data.thinking import THINK, find_thinking, full_response

PLAIN = "<|user|>Q?<|assistant|>\n"
OPENED = PLAIN + "<think>\n"
EMPTY = PLAIN + "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (PLAIN, False),
        (OPENED, True),
        (OPENED + "Okay, so", True),
        (EMPTY, False),
        ("<|user|>What does <think> mean?<|assistant|>", False),
        ("Put your thoughts after <think> please.", False),
        ("", False),
    ],
)
def test_opens_thinking(prompt, expected):
    assert THINK.is_opened_by(prompt) is expected


@pytest.mark.parametrize(
    ("response", "opened", "expected"),
    [
        ("<think>hm</think>\n\nFour", False, ("hm", True, "Four")),
        ("hm</think> Four", True, ("hm", True, "Four")),
        ("hm</think> Four", False, ("hm", True, "Four")),
        ("hm", True, ("hm", False, "")),
        ("\n<think>hm", False, ("hm", False, "")),
        ("Four", False, None),
        ("The <think> tag starts a span.", False, None),
    ],
)
def test_find_thinking(response, opened, expected):
    span = find_thinking(OPENED if opened else PLAIN, response)
    assert (span and (response[span.start : span.end], span.closed, response[span.after :])) == expected


@pytest.mark.parametrize("prompt", [PLAIN, OPENED, EMPTY])
@pytest.mark.parametrize(
    ("response", "reasoning"),
    [
        *[
            (text, thought)
            for text in ("<think>\nhm\n</think>\n\nFour", "hm\n</think>\n\nFour")
            for thought in (None, "hm")
        ],
        ("Four", "hm"),
        ("Four", "<think>hm</think>"),
        ("hm\nFour", "hm"),
        ("<think>\n\n</think>\n\nFour", "hm"),
    ],
)
def test_each_tag_and_the_thinking_appear_once(prompt, response, reasoning):
    expected = EMPTY + "hm\n\nFour" if prompt == EMPTY else OPENED + "hm\n</think>\n\nFour"
    assert prompt + full_response(prompt, response, reasoning) == expected


@pytest.mark.parametrize("prompt", [PLAIN, OPENED, EMPTY])
def test_a_response_without_tags_is_untouched(prompt):
    assert full_response(prompt, " Four\n", None) == full_response(prompt, " Four\n", "") == " Four\n"


def test_reasoning_without_a_reply_stays_open():
    assert full_response(PLAIN, "", "hm") == "<think>\nhm"
