"""What probekit and its vLLM process tell each other: JSON, and float32 arrays beside it."""

import json
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

FOLDER = "PROBEKIT_PLUGIN_FOLDER"  # this environment variable names the folder of the two files
SETUP, PROJECTIONS = "setup.json", "projections.safetensors"


class ProjectionHook(NamedTuple):
    """Hook `i` projects the sum of these modules' values, and has the tensors `i.centre` and `i.matrix`."""

    layer: int
    paths: list[str]  # from the block; an empty one is the block itself
    side: str  # input or output


class Setup(NamedTuple):
    arguments: list[str]  # as for `vllm serve`
    reserved_bytes: int  # of the GPU, for other models
    observed: bool = False  # whether every token comes with projected values
    gives_topk: bool = False  # whether those end with the top-k values of the distribution that was drawn from
    layers: int = 0
    hooks: tuple[ProjectionHook, ...] = ()


class Addition(NamedTuple):
    sequence: int
    prompt_ids: list[int]
    steps: int
    temperature: float
    top_p: float
    top_k: int | None
    seed: int
    stop_ids: list[int]
    with_logprobs: bool
    forced: int | None  # the only token that may be drawn
    candidates: list[int]  # if there are any, the `logprobs` are theirs
    top_logprobs: int | None = None  # if this is given, its tokens are `listed`
    with_prompt_logprobs: bool = False


class Progress(NamedTuple):
    """Of one sequence, in one step. The step's array has a line for each token of each sequence, in order."""

    sequence: int
    tokens: list[int]
    logprobs: list[float]
    finished: bool
    cached_tokens: int
    preemptions: int
    listed: list[tuple[int, int, float, list[tuple[int, float]]]]  # a position, its token and logprob, and the top ones


def send(connection: Connection, content: dict[str, Any], array: np.ndarray | None = None) -> None:
    data = b"" if array is None else array.astype(np.float32, copy=False).tobytes()
    connection.send_bytes(json.dumps(content).encode() + b"\n" + data)


def receive(connection: Connection) -> tuple[dict[str, Any], np.ndarray]:
    """The array is flat."""
    content, _, data = connection.recv_bytes().partition(b"\n")
    return json.loads(content), np.frombuffer(data, np.float32)


def parse_setup(text: str) -> Setup:
    setup = Setup(*json.loads(text))
    return setup._replace(hooks=tuple(ProjectionHook(*each) for each in setup.hooks))
