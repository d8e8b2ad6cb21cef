"""Where a network keeps its blocks, MLPs and attention, found from its module tree alone."""

import inspect
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from torch import nn
from transformers import PreTrainedModel

from probekit.core.errors import ProbekitError
from probekit.models.architectures import Architecture

Found = TypeVar("Found")

_MLPS = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "moe", "mlp_block", "ff", "shared_mlp", "mixer")
_BARE_MLPS = ("fc2", "output.dense")  # a block with no module for its MLP, as in OPT and BERT, ends it with these
_DOWN = ("down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2", "w2", "proj_down", "value", "output_linear")
_NO_ROWS = re.compile("Linear|Lightning|Delta|Rwkv|Reformer")  # classes of attention with no weight for each key
_CROSS = re.compile("cross|encoder_attn", re.IGNORECASE)


@dataclass(frozen=True)
class HookPoint:
    """Where values are read in one block. The values of several modules are summed."""

    paths: tuple[str, ...]  # from the block
    side: Literal["input", "output"] = "output"


@dataclass(frozen=True)
class Structure:
    """Paths are from the network, unless they are a hook point's. A layer may lack any of those."""

    decoder: str
    blocks: tuple[str, ...]
    embeddings: tuple[str, ...]  # the tables that token ids index
    hook_points: Mapping[str, Mapping[int, HookPoint]]  # by name, in the order of a pass, and by layer
    attention: tuple[str, ...]  # every self-attention module, whether or not its signal can be stored
    heads: int
    neurons: int | None
    streams_first: bool  # Gemma 3n's blocks give [stream, row, token, hidden]

    def layers_with(self, point: str) -> list[int]:
        return list(self.hook_points[point])

    def attention_path(self, layer: int) -> str:
        return f"{self.blocks[layer]}.{self.hook_points['attention'][layer].paths[0]}"


def find_structure(network: Any, name: str, registered: Architecture | None) -> Structure:
    decoder, stack = _find_blocks(network, name, registered)
    blocks = {i: block for i, block in enumerate(network.get_submodule(stack)) if not _CROSS.search(_class(block))}
    mlps = {layer: _registered_mlp(b, registered, name) if registered else _mlp(b) for layer, b in blocks.items()}
    down = {layer: path for layer, (_, path) in mlps.items() if path}
    neurons, down = _commonest(down, {layer: _inputs(blocks[layer].get_submodule(p)) for layer, p in down.items()})
    found = {layer: _attention(block) for layer, block in blocks.items()}
    single = {layer: paths[0] for layer, paths in found.items() if len(paths) == 1}
    modules = {layer: blocks[layer].get_submodule(path) for layer, path in single.items()}
    # DeepSeek-V4 attends to summaries of tokens as well, so such a layer's rows are not over tokens.
    single = {layer: path for layer, path in single.items() if getattr(modules[layer], "compressor", None) is None}
    config = network.get_submodule(decoder).config
    heads, single = _commonest(single, {layer: _heads(modules[layer], config) for layer in single})
    tables = [network.get_input_embeddings(), getattr(network.get_submodule(decoder), "embed_tokens_per_layer", None)]
    paths = {module: path for path, module in network.named_modules()}
    return Structure(
        decoder,
        tuple(f"{stack}.{layer}" for layer in range(len(network.get_submodule(stack)))),
        tuple(paths[table] for table in tables if table is not None),
        {
            "neurons": {layer: HookPoint((path,), "input") for layer, path in down.items()},
            "mlp": {layer: point for layer, (point, _) in mlps.items() if point},
            "residual": dict.fromkeys(blocks, HookPoint(("",))),
            "attention": {layer: HookPoint((path,)) for layer, path in single.items()},
        },
        tuple(f"{stack}.{layer}.{path}" for layer, own in found.items() for path in own),
        heads or 0,
        neurons,
        any(hasattr(block, "altup") for block in blocks.values()),
    )


def uses_attention_interface(module: nn.Module) -> bool:
    """Whether it hands its queries and keys to a function that can be replaced. Older models do not."""
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names


def _find_blocks(network: Any, name: str, registered: Architecture | None) -> tuple[str, str]:
    """The paths of the text decoder and of its list of blocks. `get_decoder` is wrong for some types."""
    models = {path: module for path, module in network.named_modules() if isinstance(module, PreTrainedModel)}
    text_config = type(network.config.get_text_config())
    found = []  # a registered list comes first, then one in the text model, and then the largest
    for path, module in network.named_modules():
        if not isinstance(module, nn.ModuleList) or not len(module):
            continue
        owner = max((each for each in models if path.startswith(f"{each}.")), key=len, default="")
        is_text = isinstance(models[owner].config, text_config)
        if registered and path == f"{owner}.{registered.blocks}":
            found.append((2 * is_text, 0, owner, path))
        elif all(re.search("(Layer|Block)$", _class(block)) for block in module):
            found.append((is_text, sum(p.numel() for p in module.parameters()), owner, path))
    _, _, decoder, blocks = max(found, default=(0, 0, "", ""))
    if not decoder:
        raise ProbekitError(
            f"{name} has no decoder with a list of blocks, so it has no layers to read. Choose another model."
        )
    return decoder, blocks


def _mlp(block: nn.Module) -> tuple[HookPoint | None, str | None]:
    """The hook point of the MLP's output, and the path of the projection whose input is its neurons."""
    children = dict(block.named_children())
    names = [name for name in _MLPS if name in children and not isinstance(children[name], nn.ModuleList | nn.Identity)]
    names = [name for name in names if name != "mixer" or re.search("MLP|MoE", _class(children[name]), re.IGNORECASE)]
    if not names:
        bare = next((path for path in _BARE_MLPS if path in dict(block.named_modules())), None)
        return (HookPoint((bare,)) if bare else None), bare
    if "experts" in children and "post_feedforward_layernorm" in children:  # Gemma 4's `mlp` is its dense half
        return HookPoint(("post_feedforward_layernorm",), "input"), None
    if "mlps" in children or "experts" in children:  # more MLPs, which join the stream elsewhere
        return None, None
    if len(names) > 1:  # experts, with a shared MLP beside them
        return (HookPoint(tuple(names)) if names[1:] == ["shared_mlp"] else None), None
    mlp = children[names[0]]
    parts = dict(mlp.named_children())
    down = (
        None
        if parts.keys() & {"experts", "router"}
        else next((f"{names[0]}.{each}" for each in _DOWN if each in parts), None)
    )
    if "residual" in inspect.signature(mlp.forward).parameters:  # as in BLOOM, it adds that to its output
        return (HookPoint((down,)) if down else None), down
    return HookPoint((names[0],)), down


def _registered_mlp(block: nn.Module, parts: Architecture, name: str) -> tuple[HookPoint, str | None]:
    try:
        block.get_submodule(parts.mlp), block.get_submodule(parts.down_projection or "")
    except AttributeError as error:
        raise ProbekitError(
            f"{name} cannot be read as its registered architecture says: {error}. Leave the registration out, or "
            "check its paths against print(model)."
        ) from None
    return HookPoint((parts.mlp,)), parts.down_projection


def _attention(block: nn.Module) -> list[str]:
    modules = {path: module for path, module in block.named_modules() if path and not _CROSS.search(path)}
    if found := [path for path, module in modules.items() if uses_attention_interface(module)]:
        return found
    older = [path for path, module in modules.items() if _class(module).endswith("Attention")]
    outermost = [path for path in older if not any(path.startswith(f"{other}.") for other in older)]
    return [path for path in outermost if not _NO_ROWS.search(_class(modules[path]))]


def _heads(module: nn.Module, config: Any) -> int:
    owners = (module, getattr(module, "config", config))
    counts = (getattr(owner, name, None) for owner in owners for name in ("num_heads", "num_attention_heads"))
    return next((count for count in counts if isinstance(count, int)), 0)


def _inputs(projection: Any) -> int:
    return projection.nx if _class(projection) == "Conv1D" else projection.weight.shape[-1]


def _commonest(found: dict[int, Found], sizes: dict[int, int]) -> tuple[int | None, dict[int, Found]]:
    """A store holds one width for each signal, so layers of any other are left out."""
    size = Counter(sizes.values()).most_common(1)[0][0] if sizes else None
    return size, {layer: each for layer, each in found.items() if sizes[layer] == size}


def _class(module: nn.Module) -> str:
    return type(module).__name__
