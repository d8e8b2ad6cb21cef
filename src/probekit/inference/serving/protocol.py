"""OpenAI's two kinds of request with our additions, and their errors."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from probekit.core.vocabulary import TOP_K

MOST_SAMPLES = 128
_MOST_MESSAGES = 4096  # rendering them is Python's work, which slows the sampling thread
_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
# Options that some clients always send. Each is taken only at a value that asks for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "include_reasoning": (True,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "stop_token_ids": ([],),
    **dict.fromkeys(("skip_special_tokens", "add_special_tokens", "echo", "continue_final_message"), (False,)),
    **dict.fromkeys(("ignore_eos", "min_tokens", "use_beam_search", "priority"), (0,)),
    **dict.fromkeys(("add_generation_prompt", "length_penalty"), (1,)),
}
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "no_stop_trim", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_TextPart] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def turn(self) -> dict[str, Any]:
        return vars(self) | {"content": "\n".join(part.text for part in self.content) if self.content else None}


class _Function(BaseModel, extra="allow"):
    name: str


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Function


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TemplateSwitches(_Strict):
    enable_thinking: bool | None = None


class SelectionOptions(_Strict):
    """How one answer is chosen from the `n` responses."""

    strategy: Literal["best-of-n", "probe-weighted", "majority"] | None = None
    stop: Literal["abandon", "settle", "abstain"] | None = None


class ApiRequest(_Strict):
    """What both kinds may hold."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    n: int | None = Field(None, ge=1, le=MOST_SAMPLES)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] | None = Field(None, max_length=16)
    include_stop_str_in_output: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))[:200]
            raise ApiError(400, f"{param or 'The request'}: {first['msg']}.", param or None) from None
        for name, value in (request.model_extra or {}).items():
            if value is not None and name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
                message = f"This server does not support {name[:200]}. Leave it out."
                raise ApiError(400, message, name[:200], "unsupported_parameter")
        return request


class ChatRequest(ApiRequest):
    messages: list[Message] = Field(min_length=1, max_length=_MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=TOP_K)
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    thinking_token_budget: int | None = Field(None, ge=1)
    chat_template_kwargs: TemplateSwitches | None = None
    probekit: SelectionOptions | None = None


class CompletionRequest(ApiRequest):
    prompt: list[str | list[Annotated[int, Field(ge=0)]]] = Field(min_length=1)
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=TOP_K)
    echo: bool | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        is_several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if is_several else [prompt]
