"""What `doctor` finds."""

from typing import TypedDict


class Check(TypedDict):
    name: str  # a signal, or `sampler`
    error: float | None  # relative to the plain forward pass; None if the model lacks the signal
    tolerance: float
    ok: bool
    layers: list[int] | None  # that have it


class Timing(TypedDict):
    """Its figures are None if memory ran out."""

    tokens: int
    extract_tokens_per_second: float | None
    sample_tokens_per_second: float | None
    peak_memory_bytes: int | None  # on the GPUs, or else of the whole process


class Diagnosis(TypedDict):
    model: str
    model_type: str
    layers: int
    device: str
    dtype: str
    quantisation: str | None
    random_weights: bool
    thinking: list[str] | None  # its opening and closing tags
    runner: str
    notes: list[str]
    checked_tokens: int
    checks: list[Check]
    timings: list[Timing]
    ok: bool
