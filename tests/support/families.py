"""A small model of every causal type in transformers, with windows and chunks of a few tokens."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.tiny import CHAT, make_tokenizer

WRAPPED = ("mistral3", "mistral4")  # transformers lists these with its vision models only
TYPES = (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPED)
WINDOW = 16

_SIZES = {
    400: """vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab
        ngram_vocab_size_base""",
    256: """max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length
        model_max_length""",
    48: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim
        encoder_ffn_dim d_inner dff dim_ff feed_forward_size""",
    32: """index_n_heads hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size
        output_embedding_size word_embed_proj_dim lru_width ple_embed_dim pronunciation_embed_dim shape_embed_dim""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        local_attention keep_window_size index_topk floor_scale log_scaling_n_floor rel_extent chunk_size
        mamba_chunk_size local_attn_chunk_length lsh_attn_chunk_length local_attention_window_len""",
    24: """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size shared_experts_intermediate_size""",
    8: """head_dim global_head_dim swa_head_dim d_head dim_head kv_channels attention_head_size v_head_dim
        qk_nope_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim linear_head_dim linear_key_head_dim
        linear_value_head_dim hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank router_hidden_size
        state_size ssm_state_size mamba_d_state make_ngram_vocab_size_divisible_by prompt_mid_dim""",
    4: """encoder_layers num_encoder_layers num_hidden_layers n_layer n_layers num_layers decoder_layers
        num_decoder_layers num_blocks num_attention_heads n_head n_heads num_heads attention_heads
        decoder_attention_heads encoder_attention_heads swa_num_attention_heads num_decoder_attention_heads
        num_encoder_attention_heads linear_num_heads linear_num_value_heads num_experts num_local_experts
        n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim index_block_size""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k
        moe_topk num_experts_per_token index_topk_blocks o_groups zero_expert_num max_window_layers
        num_layers_per_stack split_ngram_parts heads_per_ngram n_layers_per_attn_res_block eos_token_id""",
    1: """n_group n_groups topk_group num_expert_group first_k_dense_replace bos_token_id decoder_start_token_id
        depth""",
    0: "pad_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
SIZES |= {"is_decoder": True, "use_sliding_window": True, "causal": True}

_LATENT = {"num_key_value_heads": 4}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_SHARED_KEYS = _WINDOWS | {"num_kv_shared_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": WINDOW}
_YARN |= {"llama_4_scaling_beta": 0.5, "beta_fast": 32.0, "beta_slow": 1.0}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_DOTS = {f"swa_{name}": 8 for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 8, "budget": WINDOW, "compress_ratio": 4}
# What a type needs in order to be built, or to have every kind of layer that its real checkpoints have.
OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": _WINDOWS
    | {"rope_parameters": dict.fromkeys(_WINDOWS["layer_types"], _ROPE | {"mrope_section": [1, 1, 2]}), "head_dim": 8},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "hidden_size": 32, "moe_top_k": 2},
    },
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "num_key_value_heads": 1,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": _DOTS
    | {"swa_head_dim": 12, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "head_dim": 12},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3n_text": _SHARED_KEYS,
    "gemma4_text": _SHARED_KEYS
    | {"global_head_dim": 16, "final_logit_softcapping": 3.0, "enable_moe_block": True, "top_k_experts": 2},
    "gemma4_unified_text": {"global_head_dim": 16},
    "git": {"vision_config": _VISION},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "laguna": _WINDOWS | {"num_attention_heads_per_layer": [4, 2, 4, 4]},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 4, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mellum": _WINDOWS,
    "ministral3": {"rope_parameters": _YARN},
    "mistral4": {"rope_parameters": _YARN},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8},
    "phi3": {
        "original_max_position_embeddings": 40,
        "rope_parameters": _ROPE | {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    },
    "phi4_multimodal": {
        "vision_config": _VISION,
        "audio_config": {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_blocks": 1,
            "num_attention_heads": 1,
            "nemo_conv_channels": 8,
            "ext_pw_out_channel": 8,
            "depthwise_separable_out_channel": 8,
        },
    },
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()} | {"ple_layer_ids": [1]},
    "reformer": {"axial_pos_embds_dim": [8, 24], "axial_pos_shape": [16, 16], "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}


def _settings(kind, own):
    fields = {field.name for field in dataclasses.fields(kind)}
    settings = {name: size for name, size in SIZES.items() if name in fields}
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        settings |= _LATENT
        settings.pop("head_dim", None)
    return settings | own


def small_config(model_type, **more):
    kind = CONFIG_MAPPING[model_type]
    own = OWN.get(model_type, {}) | more
    if "text_config" in kind.sub_configs:
        usual = kind()
        parts = {name: part for name in kind.sub_configs if (part := getattr(usual, name)) is not None}
        settings = {name: _settings(type(part), own.get(name, {})) for name, part in parts.items()}
        for name in parts.keys() - {"text_config"}:
            settings[name] |= {key: 1 for key in settings[name] if "layers" in key}
        settings["text_config"] = small_config(parts["text_config"].model_type, **more).to_dict()
        return kind(**_settings(kind, own) | settings)
    settings = _settings(kind, own)
    kinds, takes = (
        () if "layer_types" in own else getattr(kind(), "layer_types", None) or (),
        {field.name for field in dataclasses.fields(kind)},
    )
    if "layer_types" in takes - own.keys() and len(set(kinds)) > 1:
        settings["layer_types"] = (sorted(set(kinds), key=kinds.index) * 4)[:4]
    return kind(**settings)


def small_network(config, seed=0):
    """Far from the usual initialisation, so that attention is not flat, and no gate or bias is at zero."""
    loader = AutoModelForImageTextToText if config.model_type == "mllama" else _loader(config)
    with torch.device("meta"):
        assert loader.from_config(config).num_parameters() < 2e7, "it is not small"
    torch.manual_seed(seed)
    network = loader.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.15 * torch.randn(parameter.shape))
    return network.eval()


def save_family(folder, model_type, template=CHAT, **more):
    small_network(small_config(model_type, **more)).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def load_plain(folder, dtype=torch.float32):
    loader = _loader(AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def _loader(config):
    return AutoModelForImageTextToText if config.model_type in WRAPPED else AutoModelForCausalLM
