"""A sentence embedding of the question and of the response."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from probekit.core.cache import Cache
from probekit.core.errors import ProbekitError
from probekit.core.files import read_json
from probekit.models.checkpoints import Source
from probekit.models.devices import choose_device
from probekit.probes.controls.base import Control, Reading, computed, identity_of
from probekit.probes.results import EMBEDDING
from probekit.store.layout import Feature
from probekit.store.reader import Store

_MOST_TOKENS, _WINDOWS = 512, 16  # of a window, and in one pass


class Embedding(Control):
    """sentence-transformers would cut a long text short, which makes a weak control. Here its windows are averaged.

    Any linear layer after the pooling is left out, since the probe is linear too.
    """

    name = EMBEDDING

    def __init__(self, name: str, device: str) -> None:
        self._source, self._device = Source(str(Path(name).expanduser())), choose_device(device)
        try:
            config, self._tokenizer = self._source.load(AutoConfig), self._source.load(AutoTokenizer)
            located, pooling, settings = map(
                self._source.file, ("config.json", "1_Pooling/config.json", "sentence_bert_config.json")
            )
        except (OSError, ValueError) as error:
            raise ProbekitError(
                f"--control-embedding cannot load {name!r} ({' '.join(str(error).split()):.200}). Give a folder, or a "
                "Hub id such as sentence-transformers/all-MiniLM-L6-v2."
            ) from None
        assert located
        self.identity = identity_of(name, None if Path(self._source.name).is_dir() else located.parent.name)
        self._width, self._pooling = config.hidden_size, read_json(pooling) if pooling else {}
        trained = read_json(settings).get("max_seq_length") if settings else None
        limits = trained, getattr(config, "max_position_embeddings", None), self._tokenizer.model_max_length
        self._window = min(filter(None, (*limits, _MOST_TOKENS)))
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    def read(self, store: Store, ids: Collection[str], probed: Sequence[Feature], folder: Path) -> Reading:
        width, texts = self._width, ((name, text) for name, *text in store.texts(ordered=False) if name in ids)
        columns = {"response": slice(width), "together": slice(width, 2 * width), "apart": slice(None)}
        return computed(self, texts, len(ids), self._vectors, columns, Cache(folder / self.name))

    def close(self) -> None:
        vars(self).pop("_network", None)

    @cached_property
    def _network(self) -> Any:
        network = self._source.load(AutoModel, dtype=torch.float32, use_safetensors=True)
        return (network.get_encoder() if network.config.is_encoder_decoder else network).to(self._device).eval()

    def _vectors(self, traces: list[list[str]]) -> Iterator[np.ndarray]:
        """Of the response, of both texts together, and of the question."""
        for question, response in traces:
            yield np.concatenate([self._embedded(each) for each in (response, f"{question}\n\n{response}", question)])

    @torch.inference_mode()
    def _embedded(self, text: str) -> np.ndarray:
        cutting = {"truncation": True, "max_length": self._window, "return_overflowing_tokens": True}
        windows = self._tokenizer(text or ".", padding=True, padding_side="right", return_tensors="pt", **cutting)
        total, mode = torch.zeros(self._width), self._pooling.get("pooling_mode")
        for ids, mask in zip(*(windows[key].split(_WINDOWS) for key in ("input_ids", "attention_mask")), strict=True):
            states = self._network(input_ids=ids.to(self._device), attention_mask=mask.to(self._device))[0].cpu()
            lengths = mask.sum(1)
            if mode == "cls" or self._pooling.get("pooling_mode_cls_token"):
                pooled = states[:, 0]
            elif mode == "lasttoken" or self._pooling.get("pooling_mode_lasttoken"):
                pooled = states[torch.arange(len(ids)), lengths - 1]
            else:
                pooled = (states * mask[..., None]).sum(1) / lengths[:, None]
            total += lengths.float() @ pooled
        return torch.nn.functional.normalize(total, dim=0).numpy()
