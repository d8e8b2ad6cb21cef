"""A reply's text and its tokens agree, with tokenizers that drop a leading space or cut through characters."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from probekit.engines.interface import Request, TokenLogprobs
from probekit.inference.serving.answers import Piece
from probekit.inference.serving.prompts import Prompt
from probekit.inference.serving.protocol import CompletionRequest
from probekit.inference.serving.replies import TextReply
from probekit.models.text import decode, token_texts

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a", "▁b"]
LLAMA = LlamaTokenizer({each: index for index, each in enumerate(PIECES)}, [("▁", "a"), ("▁", "b")], add_bos_token=True)


@pytest.mark.parametrize("chunk", [1, 100])
def test_a_continuation_keeps_its_first_space_and_each_token_is_at_its_offset(chunk):
    prompt_ids, whole = LLAMA.encode("a 日"), LLAMA.encode("a 日 b本 a")
    ids, other = whole[len(prompt_ids) :], PIECES.index("▁a")
    listed = {place: TokenLogprobs(token, -1, [(other, -0.5), (token, -1)]) for place, token in enumerate(whole)}
    checkpoint = SimpleNamespace(tokenizer=LLAMA, name="m")
    service = SimpleNamespace(checkpoint=checkpoint, probe=SimpleNamespace(label=None))
    prompt = Prompt(decode(LLAMA, prompt_ids), Request(tuple(prompt_ids), 0, top_logprobs=2))
    reply, texts = (
        TextReply(CompletionRequest(prompt="a 日", echo=True, logprobs=2), service, [prompt], 1),
        token_texts(LLAMA, ids),
    )
    starts = range(0, len(ids), chunk)
    pieces = [Piece(0, "".join(texts[i : i + chunk]), ids[i : i + chunk], {}, listed=listed) for i in starts]
    choices = reply.whole(pieces)["choices"]
    tokens, offsets, tops = (
        [each for choice in choices for each in choice["logprobs"][name]]
        for name in ("tokens", "text_offset", "top_logprobs")
    )
    assert "".join(choice["text"] for choice in choices) == "a 日 b本 a"
    assert tokens == ["<s>", " a", " ", "", "", "日", " b", "", "", "本", " a"]
    assert offsets == [0, 0, 1, 2, 2, 2, 3, 5, 5, 5, 6]
    assert tops[-2] == {" a": -0.5, "本": -1}


def test_no_character_is_lost_where_token_after_token_ends_within_one():
    text, bytewise = "다람쥐헌쳇바퀴", pre_tokenizers.ByteLevel(add_prefix_space=False)
    ((spelt, _),) = bytewise.pre_tokenize_str(text)
    pieces = [spelt[:1], *(spelt[start : start + 3] for start in range(1, len(spelt), 3))]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert "".join(token_texts(tokenizer, range(len(pieces)))) == text
    assert token_texts(tokenizer, [0] * 9)[3] == "\ufffd" * 4  # bytes that can be no character are not held back
