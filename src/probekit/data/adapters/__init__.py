"""One adapter for each outside layout. A new layout is a subclass of `Adapter` in its own file, and a line here."""

from probekit.data.adapters import ai2, helm, inspect_ai, lighteval, lm_eval, mmlu, openai_batch, verl
from probekit.data.adapters.base import Adapter

# Each is offered what those before it made of a record.
ADAPTERS: list[type[Adapter]] = [
    lm_eval.LmEval,
    lighteval.Lighteval,
    inspect_ai.Inspect,
    verl.Verl,
    helm.Helm,
    ai2.Ai2,
    openai_batch.OpenAiBatch,
    mmlu.Mmlu,
]
