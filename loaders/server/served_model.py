"""`ServedModel`: turns a request's parameters into its choices, or refuses them."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from http import HTTPStatus

import msgspec

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.decoding.generation_settings import Defaults
from qpack.loaders.decoding.llm import LLM
from qpack.loaders.decoding.reply import Reply
from qpack.loaders.decoding.sampling.sampler import Sampler, TokenLogprobs
from qpack.loaders.decoding.sampling.token_bytes import token_bytes
from qpack.loaders.decoding.text.prompts import Prompt, check_prompt, encode_prompt
from . import limits
from .choices import Choice, Echo
from .errors import ApiError
from .parameters import ChatParameters, CompletionParameters, NamedTool, Parameters

Schema = Mapping[str, object]

# OpenAI's default for a completion. A chat has none.
_COMPLETION_TOKENS = 16


class ServedModel:
    """Requests may call it by any of its `names`. Any thread may use it."""

    def __init__(self, llm: LLM, names: list[str], defaults: Defaults) -> None:
        self.names = names
        self.context = llm.context
        self._llm = llm
        self._defaults = defaults
        self._settings = llm._settings()

    def chat_choices(self, asked: ChatParameters) -> list[Choice]:
        self._check(asked)
        if asked.top_logprobs and not asked.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        prompt, schema = _following_tool_choice(asked, self._encode_chat(asked))
        count = asked.max_tokens
        if asked.max_completion_tokens is not None:
            count = asked.max_completion_tokens
        logprobs = asked.top_logprobs if asked.logprobs else None
        self._check_room(prompt, count)
        choices = self._choices(asked, [prompt], count, schema, logprobs)
        for choice in choices:
            choice.ends_at_first_call = not asked.parallel_tool_calls
            if isinstance(asked.tool_choice, NamedTool):
                choice.reason_after_calls = "stop"
        return choices

    def completion_choices(self, asked: CompletionParameters) -> list[Choice]:
        self._check(asked)
        texts = _prompts_in(asked)
        if len(texts) * asked.n > limits.QUEUED_CHOICES:
            message = f"`n` times the number of prompts may be at most {limits.QUEUED_CHOICES}"
            raise ApiError(message, "prompt")
        prompts = [encode_prompt(self._llm.tokenizer, text, self.context) for text in texts]
        for prompt in prompts:
            self._check_room(prompt, asked.max_tokens)
        count = _COMPLETION_TOKENS if asked.max_tokens is None else asked.max_tokens
        choices = self._choices(asked, prompts, count, _answer_schema(asked), asked.logprobs)
        if asked.echo:
            for choice in choices:
                choice.echo = self._echo(texts[choice.index // asked.n], choice, asked.logprobs)
        return choices

    @cached_property
    def spellings(self) -> list[bytes]:
        """Each token's bytes, or for one that does not print, its name."""
        tokenizer = self._llm.tokenizer
        spellings = token_bytes(tokenizer, self._settings.vocabulary)
        for token in range(min(len(tokenizer), len(spellings))):
            spellings[token] = spellings[token] or tokenizer.token(token).encode()
        return spellings

    def _check(self, asked: Parameters) -> None:
        if asked.model and asked.model not in self.names:
            message = f"the model `{asked.model}` does not exist; use `{self.names[-1]}`"
            raise ApiError(message, "model", HTTPStatus.NOT_FOUND)
        if asked.stream_options and not asked.stream:
            raise ApiError("`stream_options` needs `stream` to be true", "stream_options")

    def _check_room(self, prompt: Prompt, count: int | None) -> None:
        check_prompt(prompt.ids, self.context, self._settings.vocabulary)
        if count is not None and len(prompt.ids) + count > self.context:
            raise ApiError(
                f"the context length is {self.context:,} tokens, but the prompt has "
                f"{len(prompt.ids):,} and `max_tokens` asks for {count:,} more",
                "max_tokens",
            )

    def _encode_chat(self, asked: ChatParameters) -> Prompt:
        for position, message in enumerate(asked.messages):
            if "role" not in message:
                raise ApiError(f"messages[{position}] must have a role, such as 'user'", "messages")
        variables: dict[str, object] = {}
        if not asked.add_generation_prompt:
            variables["add_generation_prompt"] = False
        if asked.reasoning_effort is not None:
            variables["reasoning_effort"] = asked.reasoning_effort
            variables["enable_thinking"] = asked.reasoning_effort != "none"
        return encode_prompt(
            self._llm.tokenizer,
            self._defaults.with_opening(asked.messages),
            self.context,
            # A model that sees no tools calls none.
            tools=None if asked.tool_choice == "none" else asked.tools,
            template_arguments=variables | asked.chat_template_kwargs,
        )

    def _choices(
        self,
        asked: Parameters,
        prompts: list[Prompt],
        count: int | None,
        schema: Schema | None,
        logprobs: int | None,
    ) -> list[Choice]:
        if schema is not None and asked.ignore_eos:
            raise ApiError("with `ignore_eos`, an answer in JSON could never end", "ignore_eos")
        stream = self._streamer(asked, schema, logprobs)
        # A reply of no tokens never runs. So what `LLM` refuses is known before the request queues.
        stream(prompts[0], 0).close()
        choices: list[Choice] = []
        for prompt in prompts:
            for seed in _seeds(asked, self._defaults):
                start = partial(stream, prompt, count, seed=seed)
                choices.append(Choice(len(choices), prompt.ids, start, self._llm.tokenizer.eos_id))
        return choices

    def _streamer(
        self, asked: Parameters, schema: Schema | None, logprobs: int | None
    ) -> Callable[..., Reply]:
        biases = dict(asked.logit_bias)
        if asked.ignore_eos:
            biases |= {str(token): -math.inf for token in self._settings.stop_tokens}
        return partial(
            self._llm.stream,
            stop=asked.stop,
            schema=schema,
            temperature=asked.temperature,
            # vLLM's clients write -1 for no limit.
            top_k=0 if asked.top_k == -1 else asked.top_k,
            top_p=asked.top_p,
            min_p=asked.min_p,
            repetition_penalty=asked.repetition_penalty,
            presence_penalty=asked.presence_penalty,
            frequency_penalty=asked.frequency_penalty,
            logit_bias=biases,
            logprobs=logprobs,
            _defaults=self._defaults,
        )

    def _echo(self, given: str | list[int], choice: Choice, logprobs: int | None) -> Echo:
        text = given if isinstance(given, str) else self._llm.tokenizer.decode(given, False)
        score = None if logprobs is None else partial(self._score, choice.prompt, logprobs)
        return Echo(text, score)

    def _score(self, prompt: list[int], top_count: int) -> Iterator[list[TokenLogprobs | int]]:
        yield [prompt[0]]
        sampler = Sampler(suppressed=self._settings.suppressed, logprobs=top_count)
        following = iter(prompt[1:])
        for logits in self._llm._runner.logits_by_step(prompt[:-1]):
            yield [sampler.score(next(following), row) for row in logits]


def _prompts_in(asked: CompletionParameters) -> list[str | list[int]]:
    if isinstance(asked.prompt, str):
        return [asked.prompt]
    ids = [item for item in asked.prompt if isinstance(item, int)]
    prompts = [item for item in asked.prompt if not isinstance(item, int)]
    if ids and prompts:
        raise ApiError("`prompt` must be a text, token ids, or a list of either", "prompt")
    return prompts or [ids]


def _seeds(asked: Parameters, defaults: Defaults) -> list[int | None]:
    """As in vLLM, each further choice takes the next seed, and -1 is no seed."""
    first = defaults.sampling.seed if asked.seed in (None, -1) else asked.seed
    return [None if first is None else (first + offset) % 2**64 for offset in range(asked.n)]


def _answer_schema(asked: Parameters) -> Schema | None:
    wanted = asked.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise ApiError("`response_format` lacks its `json_schema`", "response_format")
    _check_schema(wanted.json_schema.schema, "response_format")
    return wanted.json_schema.schema


def _following_tool_choice(asked: ChatParameters, prompt: Prompt) -> tuple[Prompt, Schema | None]:
    """The prompt, and any schema that its answer is held to."""
    answer = _answer_schema(asked)
    choice = asked.tool_choice
    if choice == "none" or (choice == "auto" and not prompt.tools):
        return prompt, answer
    if choice == "auto" and answer is None:
        if prompt.call_format is None:
            message = "qpack can read this model's tool calls only if `tool_choice` requires one"
            raise ApiError(message, "tool_choice")
        return prompt, None
    name = choice.function.name if isinstance(choice, NamedTool) else None
    if not any(name in (None, tool["function"]["name"]) for tool in prompt.tools):
        raise ApiError("`tool_choice` asks for a function that is not in `tools`", "tool_choice")
    prompt, call = prompt.requiring_call(name, or_answer=answer if choice == "auto" else None)
    _check_schema(call, "tools")
    return prompt, call


def _check_schema(schema: Schema, param: str) -> None:
    from qpack.loaders.decoding.sampling.schema import grammar_of

    if len(msgspec.json.encode(schema)) > limits.SCHEMA_BYTES:
        most = limits.SCHEMA_BYTES >> 10
        raise ApiError(f"the schema in `{param}` is over the limit of {most} KiB", param)
    try:
        grammar_of(schema)
    except UsageError as error:
        raise ApiError(f"in `{param}`, {error}", param) from None
