"""Finding a checkpoint (a Hub id, a folder or a LoRA adapter), and loading its pieces."""

import copy
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import cached_file

from probekit.core.digests import digest
from probekit.core.errors import ProbekitError, missing_extra
from probekit.core.files import read_json
from probekit.models.architectures import setting
from probekit.models.fingerprints import config_settings

_CONTEXTS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_MEDIA = re.compile("visual|vision|audio|multi_?modal")  # modules that text never passes through
_UNLIMITED = 2**20  # the context of a model that names none, such as a recurrent one


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None

    def file(self, filename: str) -> Path | None:
        found = cached_file(self.name, filename, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def load(self, loader: Any, **options: Any) -> Any:
        return loader.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)


def stop_ids_of(tokenizer: Any, config: Any, generation_config: Any) -> frozenset[int]:
    """All that is taken from a checkpoint's generation config: its sampling options are ignored."""
    owners = (tokenizer, config, config.get_text_config(), generation_config)
    listed = [getattr(owner, "eos_token_id", None) for owner in owners]
    return frozenset(i for ids in listed for i in (ids if isinstance(ids, list) else [ids]) if i is not None)


class Checkpoint:
    """Everything but the weights is read at once, so that mistakes show before the slow part."""

    in_memory = False  # whether the weights already are
    is_adapter = False

    def __init__(self, name: str, revision: str | None) -> None:
        path = Path(name).expanduser()
        if not path.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise ProbekitError(f"The model folder {name} does not exist. Give a folder or a Hub id.")
        self.name = name
        self._named = named = Source(str(path) if path.is_dir() else name, revision)
        self.location = named.name
        with self._explained():
            adapter_file = named.file("adapter_config.json")
            self.is_adapter = adapter_file is not None
            self._base = self._base_of(named, adapter_file) if adapter_file else named
            self.config = self._base.load(AutoConfig)
            self.tokenizer = (named if named.file("tokenizer_config.json") else self._base).load(AutoTokenizer)
            generation = self._base.load(GenerationConfig) if self._base.file("generation_config.json") else None
            self.stop_ids = stop_ids_of(self.tokenizer, self.config, generation)
            located = adapter_file or named.file("config.json")
        # A Hub file is cached in a folder named after its commit.
        self.revision = None if path.is_dir() or located is None else located.parent.name
        if not self.tokenizer.encode("0 a", add_special_tokens=False):
            raise ProbekitError(f"{name} has no tokenizer files. Save the model's tokenizer beside its weights.")

    @cached_property
    def context_length(self) -> int:
        config = self.config.get_text_config()
        limits = (setting(config, name) or 0 for name in _CONTEXTS)
        length = next((limit for limit in limits if limit > 0), _UNLIMITED)
        rope = setting(config, "rope_parameters") or {}
        if rope.get("rope_type") == "yarn":  # Qwen's long-context recipe leaves max_position_embeddings as it was
            original = rope.get("original_max_position_embeddings") or length
            return max(length, int(original * (rope.get("factor") or 1)))
        return length

    @cached_property
    def end_of_turn(self) -> int:
        """The stop token with which the chat template closes the model's turn, or else the tokenizer's own."""
        tokenizer, closing = self.tokenizer, []
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Yes."}]
            after = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("Yes.")[2]
            closing = tokenizer.encode(after, add_special_tokens=False)
        for token in (*closing, tokenizer.eos_token_id):
            if token in self.stop_ids:
                return token
        raise ProbekitError(f"{self.name} has no end-of-sequence token. Set eos_token in its tokenizer.")

    @cached_property
    def vocabulary_digest(self) -> str:
        return digest(json.dumps(sorted(self.tokenizer.get_vocab().items())))

    @cached_property
    def config_settings(self) -> dict[str, dict[str, Any]]:
        """What a file records of the config, under `config`."""
        return config_settings(self.config.get_text_config())

    @property
    def loader(self) -> Any:
        """A model that also reads images is run on text alone."""
        kind = type(self.config)
        if kind in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
        if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not self.config.is_encoder_decoder:
            return AutoModelForImageTextToText
        raise ProbekitError(f"{self.name} is a '{kind.model_type}' model, and no causal language model. Choose one.")

    def skeleton(self) -> Any:
        """The modules, with no weights."""
        with self._explained(), torch.device("meta"):
            return self.loader.from_config(copy.deepcopy(self.config), attn_implementation="eager")

    @property
    def weight_files(self) -> list[Path]:
        index = self._base.file("model.safetensors.index.json")
        whole = self._base.file("model.safetensors")
        names = set(read_json(index)["weight_map"].values()) if index and not whole else ()
        adapter = self._named.file("adapter_model.safetensors") if self.is_adapter else None
        return list(filter(None, [whole, *map(self._base.file, names), adapter]))

    def load_weights(self, dtype: torch.dtype, device_map: str | torch.device) -> Any:
        with self._explained():
            network, loading = self._base.load(
                self.loader,
                dtype=dtype,
                attn_implementation="eager",  # some older types choose their classes by it
                device_map=device_map,
                use_safetensors=True,
                use_kernels=False,  # by default, newer transformers fetches code from the Hub to replace layers
                output_loading_info=True,
            )
        if missing := sorted(loading["missing_keys"]):
            raise ProbekitError(
                f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}, which would be "
                "random. Give a complete causal language model."
            )
        placements = set(getattr(network, "hf_device_map", {}).values())
        if device_map == "balanced" and placements & {"cpu", "disk"}:
            raise ProbekitError(f"{self.name} does not fit on these GPUs in {dtype}. Give the job more GPUs.")
        return (self._merged(network) if self.is_adapter else network).eval().requires_grad_(False)

    def _merged(self, network: Any) -> Any:
        """PEFT only warns of weights that it cannot place, and the base model would then be read in silence."""
        from peft import PeftModel

        with safe_open(self._named.file("adapter_model.safetensors"), "pt") as saved:
            wrapped = any("language_model." in name for name in saved.keys())  # noqa: SIM118
        text_alone = not any("language_model" in name for name, _ in network.named_modules())
        options: dict[str, Any] = {"revision": self._named.revision}
        options |= {"key_mapping": {r"language_model\.": ""}} if wrapped and text_alone else {}
        with self._explained(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*adapter keys")
            adapted = PeftModel.from_pretrained(network, self._named.name, **options)
            placed = adapted.load_adapter(self._named.name, adapted.active_adapter, **options)
        unplaced = [name for name in (*placed.missing_keys, *placed.unexpected_keys) if not _MEDIA.search(name)]
        if unplaced:
            raise ProbekitError(
                f"The adapter {self.name} does not fit {self._base.name}: {len(unplaced)} weights have no match, such "
                f"as {unplaced[0]}. Merge it into the model that it was trained on, and give that folder."
            )
        return adapted.merge_and_unload()

    def _base_of(self, adapter: Source, adapter_file: Path) -> Source:
        if not find_spec("peft"):
            raise missing_extra("A LoRA adapter", "lora")
        if not adapter.file("adapter_model.safetensors"):
            raise ProbekitError(
                f"{self.name} has no adapter_model.safetensors, and probekit loads no pickles. "
                "Save the adapter again as safetensors."
            )
        settings = read_json(adapter_file)
        if not settings.get("base_model_name_or_path"):
            raise ProbekitError(f"{adapter_file} names no base model. Set base_model_name_or_path in it.")
        return Source(settings["base_model_name_or_path"], settings.get("revision"))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ProbekitError:
            raise
        except ImportError as error:
            raise ProbekitError(f"{self.name} needs another package: {' '.join(str(error).split())}") from error
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())[:400]
            raise ProbekitError(
                f"Cannot load the model {self.name}: {cause} -- Give a Hub id that you can reach, or a "
                "folder with config.json, a tokenizer and safetensors weights."
            ) from error
