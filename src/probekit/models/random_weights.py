"""A model from its config alone, to try an architecture on some hardware before its weights are downloaded."""

import copy
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from probekit.core.errors import ProbekitError
from probekit.models.checkpoints import Checkpoint, Source


class RandomCheckpoint(Checkpoint):
    """Its weights are not quantised, its tokens are bytes, and nothing ends a response."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision, self.stop_ids = name, None, frozenset()
        with self._explained():
            self.config = Source(str(Path(name).expanduser()), revision).load(AutoConfig)
        for config in (self.config, self.config.get_text_config()):
            vars(config).pop("quantization_config", None)
        size = self.config.get_text_config().vocab_size
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        if size < len(alphabet):
            raise ProbekitError(f"{name} has {size} tokens, and --random-weights needs 256. Raise its vocab_size.")
        backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)

    def load_weights(self, dtype: torch.dtype, device_map: str | torch.device) -> Any:
        if isinstance(device_map, str):
            raise ProbekitError(
                f"Random weights go on one GPU, and {self.name} needs more. Lower its number of layers."
            )
        with torch.random.fork_rng(devices=[device_map] if device_map.type == "cuda" else []), device_map:
            torch.manual_seed(0)
            network = self.loader.from_config(copy.deepcopy(self.config), dtype=dtype, attn_implementation="eager")
        return network.eval().requires_grad_(False)
