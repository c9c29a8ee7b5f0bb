"""The parameters of a request. Any that the server cannot honour is refused by name."""

import codecs
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from . import limits
from .errors import ApiError

_Count = Annotated[int, Meta(ge=0)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_TopCount = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
_StopText = Annotated[str, Meta(min_length=1, max_length=limits.STOP_CHARACTERS)]

# These say who asks, or help a provider to answer sooner. They change no reply.
_HINTS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "user",
}
# Those of OpenAI's and vLLM's that the server lacks, each with the value that asks for nothing.
_IDLE_VALUES: dict[str, object] = {
    "bad_words": [],
    "best_of": 1,
    "continue_final_message": False,
    "echo": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "modalities": ["text"],
    "priority": 0,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "stop_token_ids": [],
    "store": False,
    "suffix": "",
    "use_beam_search": False,
}


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: Literal[False] | None = False


class JsonSchema(Struct):
    schema: dict[str, Any]


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


class Parameters(Struct, kw_only=True, forbid_unknown_fields=True):
    """Those of both endpoints."""

    model: str = ""
    n: Annotated[int, Meta(ge=1, le=limits.QUEUED_CHOICES)] = 1
    max_tokens: _Count | None = None
    stop: _StopText | Annotated[list[_StopText], Meta(max_length=limits.STOP_TEXTS)] = []
    ignore_eos: bool = False
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class ChatParameters(Parameters, kw_only=True):
    # The chat template may read any field of a message or a tool.
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=limits.MESSAGES)]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=limits.TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    add_special_tokens: Literal[False] = False
    reasoning_effort: str | None = None
    include_reasoning: bool = True


class CompletionParameters(Parameters, kw_only=True):
    # A text or its token ids, or a list of either.
    prompt: str | Annotated[list[int | str | list[int]], Meta(min_length=1)]
    echo: bool = False
    logprobs: _TopCount | None = None
    add_special_tokens: Literal[True] = True


P = TypeVar("P", bound=Parameters)


def read_parameters(body: bytes, kind: type[P]) -> P:
    try:
        given = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"the body is not a JSON object: {error}") from None
    # Clients write null for a parameter that they leave out.
    given = {name: value for name, value in given.items() if value is not None}
    for name in [name for name in given if name not in kind.__struct_fields__]:
        value = given.pop(name)
        if name not in _HINTS and value != _IDLE_VALUES.get(name):
            raise ApiError(f"qpack's built-in server does not support `{name}`", name)
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        at_fault = re.search(r"`\$\.(\w+)[^`]*`$|^Object missing .* `(\w+)`$", str(error))
        param = (at_fault[1] or at_fault[2]) if at_fault else None
        raise ApiError(str(error).replace("`$.", "`"), param) from None
