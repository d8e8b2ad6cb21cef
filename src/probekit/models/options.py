"""The options for loading a model."""

from typing import Any

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option


class ModelOptions(Options):
    model: str | Any = option("the language model: a Hub id, a folder or a LoRA adapter")
    tokenizer: Any = option("a loaded model's tokenizer, if not the saved one", None)
    revision: str | None = option("the model's branch, tag or commit on the Hub", None)
    device: str = option("auto, cpu, cuda or cuda:N; auto takes CUDA if it is there", "auto")
    dtype: str = option(
        "the model's precision; auto is that of the probe if there is one, or else bfloat16 on a GPU that has it "
        "(Ampere or later), or else float32",
        "auto",
        choices=("auto", "float32", "bfloat16", "float16"),
    )

    @property
    def is_loaded(self) -> bool:
        return not isinstance(self.model, str)

    def check(self) -> None:
        if self.revision if self.is_loaded else self.tokenizer is not None:
            raise ProbekitError("revision goes with a model's name, and tokenizer with a loaded model. Leave it out.")
