import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import reference
from support.tiny import make_tokenizer, random_traces, write_jsonl
from transformers import AutoModelForCausalLM

import probekit
from probekit import ProbekitError
from probekit.models import devices
from probekit.models.model import Model
from probekit.models.text import locate_tokens, render_prompt

TOKENIZER = make_tokenizer()


def copy_with(model, folder, **settings):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return str(folder)


def test_a_lora_adapter_is_merged_into_its_base(model, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(reference.load(model), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    (trace,) = random_traces({6: [9]})
    path = write_jsonl(tmp_path / "t.jsonl", [trace])
    store = probekit.extract(path, model=tmp_path / "adapter", out=tmp_path / "s.zarr", dtype="float32")
    expected = reference.per_token(adapted, trace["prompt_token_ids"], trace["response_token_ids"])
    assert_allclose(store.features("mlp", 2, "last")[0], expected["mlp"][2, -1], atol=2e-4)
    assert store.recipe["weights"] != Model(model).fingerprint


def test_the_fingerprint_is_the_same_in_float32_and_bfloat16(model, model_of):
    assert Model(model, dtype="float32").fingerprint == Model(model, dtype="bfloat16").fingerprint
    assert Model(model).fingerprint != Model(model_of(seed=1)).fingerprint


def test_a_bfloat16_checkpoint_runs_in_float32_on_cpu(model, tmp_path):
    folder = copy_with(model, tmp_path / "m", dtype="bfloat16")
    assert Model(folder, device="cpu").network.dtype == torch.float32


def test_cuda_gets_bfloat16_and_a_large_model_gets_every_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(devices, "total_memory", lambda device: 80 * 10**9)
    device = devices.choose_device("auto")
    assert devices.choose_dtype("auto", device) == torch.bfloat16
    assert devices.choose_device_map(device, 16 * 10**9) == torch.device("cuda")
    assert devices.choose_device_map(device, 16 * 10**9, spread=True) == "balanced"
    assert devices.choose_device_map(device, 65 * 10**9) == "balanced"
    assert devices.choose_device_map(torch.device("cuda:1"), 65 * 10**9) == torch.device("cuda:1")


def test_models_that_would_give_wrong_values_are_refused(model, tmp_path):
    with pytest.raises(ProbekitError, match="'t5' model, and no causal language model"):
        Model(copy_with(model, tmp_path / "t5", model_type="t5", layer_types=None))
    with pytest.raises(ProbekitError, match="of its weights"):
        _ = Model(copy_with(model, tmp_path / "short", num_hidden_layers=4, layer_types=None)).network
    with pytest.raises(ProbekitError, match="does not exist"):
        Model(str(tmp_path / "absent"))


def test_pickled_weights_are_not_loaded(model, tmp_path):
    folder = copy_with(model, tmp_path / "m")
    torch.save(AutoModelForCausalLM.from_pretrained(model).state_dict(), tmp_path / "m/pytorch_model.bin")
    (tmp_path / "m/model.safetensors").unlink()
    with pytest.raises(ProbekitError, match="safetensors"):
        _ = Model(folder).network


def test_a_model_without_a_chat_template_gets_plain_text():
    assert render_prompt(make_tokenizer(template=None), "Why?", "Be brief.") == "Be brief.\n\nWhy?\n"


def test_a_template_that_refuses_a_system_message_says_what_to_do():
    with pytest.raises(ProbekitError, match=r"No system role.*--prompt-template"):
        render_prompt(make_tokenizer("{{ raise_exception('No system role') }}"), "Why?", "Be brief.")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("ab 7\né中🙂", max_size=30))
def test_tokens_are_located_where_the_tokenizer_found_them(text):
    encoding = TOKENIZER(text, return_offsets_mapping=True)
    found, ranges = locate_tokens(TOKENIZER, encoding["input_ids"])
    assert found == text
    assert ranges.tolist() == [list(pair) for pair in encoding["offset_mapping"]]
