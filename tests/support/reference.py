"""The signals, the slow and plain way: one trace, eager attention, full logits, and nothing from probekit."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def per_token(model, prompt, response):
    """Each signal as [layer, position, column], and the attention matrices as [layer, head, query, key]."""
    ids = prompt + response
    decoder = model.get_decoder()
    seen = {"mlp": [], "residual": [], "neurons": []}
    hooks = []
    for block in decoder.h if hasattr(decoder, "h") else decoder.layers:
        hooks.append(block.mlp.register_forward_hook(lambda _, __, output: seen["mlp"].append(output[0].clone())))
        hooks.append(block.register_forward_hook(lambda _, __, output: seen["residual"].append(output[0].clone())))
        if down := getattr(block.mlp, "down_proj", None) or getattr(block.mlp, "c_proj", None):
            hooks.append(down.register_forward_pre_hook(lambda _, inputs: seen["neurons"].append(inputs[0][0])))
    with torch.no_grad():
        output = model(torch.tensor([ids]), output_attentions=True)
    for hook in hooks:
        hook.remove()
    values = {name: torch.stack(layers).numpy() for name, layers in seen.items() if layers}

    logprobs = output.logits[0].double().log_softmax(-1).numpy()
    values["topk"] = np.full((1, len(ids), 22), np.nan)
    values["top_ids"] = np.zeros((len(ids), 20), int)
    for position in range(1, len(ids)):
        row = logprobs[position - 1]
        values["top_ids"][position] = np.argsort(-row)[:20]
        values["topk"][0, position] = [*np.sort(row)[::-1][:20], row[ids[position]], -(np.exp(row) * row).sum()]

    matrices = torch.stack(output.attentions)[:, 0].double().numpy()
    statistics = []
    for query in range(len(ids)):
        row = matrices[:, :, query]
        entropy = -(row * np.log(np.where(row > 0, row, 1))).sum(-1)
        on_prompt, on_response = row[..., : min(query, len(prompt))].sum(-1), row[..., len(prompt) : query].sum(-1)
        columns = [entropy, row.max(-1), row[..., 0], on_prompt, on_response, row[..., query]]
        statistics.append(np.stack(columns, -1).reshape(len(row), -1))
    return values | {"attention": np.stack(statistics, 1), "matrices": matrices}


def positions(signal, pool, prompt, response):
    everything = list(range(len(prompt), len(prompt) + len(response)))
    if signal == "attention" and pool in ("mean", "tokens"):
        return sorted({*everything[::32], *everything[-1:]})
    return {"first": everything[:16], "last": everything[-1:], "prompt": [len(prompt) - 1]}.get(pool, everything)


def integrated_gradients(model, ids, baseline, targets, steps):
    """By captum, over the whole sequence. With the targets' log-probability at the input and at the baseline."""
    from captum.attr import IntegratedGradients  # slow to import

    with torch.no_grad():
        end, start = (model.get_input_embeddings()(torch.tensor([each])) for each in (ids[: max(targets)], baseline))

    def value(embeddings):
        logprobs = model(inputs_embeds=embeddings).logits.log_softmax(-1)
        return sum(logprobs[:, target - 1, ids[target]] for target in targets)

    attributions = IntegratedGradients(value).attribute(end, start, n_steps=steps, method="gausslegendre")
    return attributions[0].sum(-1).detach().numpy(), value(end).item(), value(start).item()
