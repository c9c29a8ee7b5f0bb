"""`qpack.hf.Generator`: text from a transformers model's own forward pass."""

import copy
import inspect
import threading
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import DynamicCache, DynamicLayer

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.workers import Progress
from qpack.loaders.core.arrays import describe
from qpack.loaders.hf.finite_logits import not_finite_in
from qpack.loaders.hf.rotary import fixed_context
from qpack.loaders.models.generation_keys import SamplingOptions
from qpack.loaders.models.tokenizer.wrapped import WrappedTokenizer
from qpack.loaders.operators.base import Floats
from .context import context_for
from .generation_settings import Defaults, GenerationSettings, stop_tokens_of
from .model_state import ModelState
from .request import Request
from .text.prompts import UNSETTLED_TOKENS, shared_length
from .text_generator import LatestStream, TextGenerator

# Prefill runs in chunks, which bound the activations and eager attention's scores.
_PREFILL_TOKENS = 512
# A step sets its model's RoPE factors, so Generators that share a model take turns.
_MODEL_LOCKS: "WeakKeyDictionary[Any, threading.RLock]" = WeakKeyDictionary()


class Generator(TextGenerator):
    """Generates text from a model of `from_pretrained`, with all its hooks and adapters.

    `context` is the most tokens that a prompt and its reply may have: by default, the model's
    limit. With `keep_cache`, a call prefills only what its prompt does not share with the previous
    prompt and reply, unless the model may have changed. A new call ends the previous call's stream.
    """

    def __init__(
        self, model: Any, tokenizer: Any, *, context: int | None = None, keep_cache: bool = True
    ) -> None:
        self._model = _unwrapped(model)
        super().__init__(context_for(self._model.config.max_position_embeddings, context))
        self._tokenizer = tokenizer
        self._keeps_cache = keep_cache
        self._kept: _CachedText | None = None
        self._streams = LatestStream()
        self._model_lock = _MODEL_LOCKS.setdefault(self._model, threading.RLock())

    def _settings(self) -> GenerationSettings:
        config = self._model.generation_config
        sampling = SamplingOptions(
            do_sample=config.do_sample,
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            min_p=config.min_p,
            repetition_penalty=config.repetition_penalty,
        )
        return GenerationSettings(
            tokenizer=WrappedTokenizer(self._tokenizer),
            vocabulary=self._model.config.vocab_size,
            defaults=Defaults(sampling),
            stop_tokens=stop_tokens_of(config.eos_token_id),
            suppressed=config.suppress_tokens or (),
        )

    def _tokens(self, request: Request) -> Iterator[int]:
        return self._streams.begin(self._generate(request))

    def _generate(self, request: Request) -> Iterator[int]:
        token: int | None = None
        for _ in range(request.count):
            with self._model_lock:
                # A step that is interrupted leaves the cache partly written, and so not kept.
                kept = self._kept
                self._kept = None
                if token is None:
                    text = self._start(kept, request.prompt)
                    logits = text.prefill(request.prompt, request.progress)
                else:
                    logits = text.decode(token)
                if text.state:
                    self._kept = text
            token = request.sampler.choose(logits)
            yield token
            if token in request.stop_tokens:
                return

    def _start(self, kept: "_CachedText | None", prompt: list[int]) -> "_CachedText":
        state = ModelState.of(self._model) if self._keeps_cache else None
        # The last token always runs, since its logits are needed.
        if kept and kept.state == state and kept.trim(shared_length(kept.tokens, prompt[:-1])):
            return kept
        return _CachedText(self._model, self.context, state)


class _CachedText:
    """The `tokens` in one of transformers' caches.

    `state` is that of the model which computed all of them, or None if that is not known.
    """

    def __init__(self, model: Any, context: int, state: ModelState | None) -> None:
        self.tokens: list[int] = []
        self.state = state
        self._model = model
        self._context = context
        self._cache: Any = DynamicCache(config=model.config)
        # transformers is renaming this argument, and warns about the old name.
        is_renamed = "cache" in inspect.signature(type(model).forward).parameters
        self._cache_argument = "cache" if is_renamed else "past_key_values"
        # Sliding windows and recurrent states forget their history, so they need a checkpoint.
        layers = enumerate(self._cache.layers)
        self._forgetful = [index for index, layer in layers if type(layer) is not DynamicLayer]
        self._saved_length = 0
        self._saved_layers: dict[int, Any] = {}

    @torch.inference_mode()
    def trim(self, length: int) -> int:
        """Keep at most the first `length` tokens, and return how many. After 0, it is unusable."""
        if length == len(self.tokens):
            return length
        if self._forgetful:
            length = self._saved_length if self._saved_length <= length else 0
        if not length:
            return 0
        surplus = len(self.tokens) - length
        for index, layer in enumerate(self._cache.layers):
            if index in self._forgetful:
                self._cache.layers[index] = copy.deepcopy(self._saved_layers[index])
            elif surplus and layer.is_initialized:
                layer.crop(-surplus)
        del self.tokens[length:]
        return length

    @torch.inference_mode()
    def prefill(self, prompt: list[int], progress: Progress | None) -> Floats:
        """Add the rest of a prompt that starts with `tokens`, and return its last logits."""
        kept = len(self.tokens)
        settled = len(prompt)
        if self.state and self._forgetful:
            settled = max(len(prompt) - UNSETTLED_TOKENS, kept)
        while len(self.tokens) < len(prompt):
            start = len(self.tokens)
            if progress:
                progress(start - kept, len(prompt) - kept)
            if start == settled:
                self._checkpoint()
            end = min(start + _PREFILL_TOKENS, settled) if start < settled else len(prompt)
            logits = self._forward(prompt[start:end])
        if progress:
            progress(len(prompt) - kept, len(prompt) - kept)
        return logits

    @torch.inference_mode()
    def decode(self, token: int) -> Floats:
        if self.state and not self.state.has_same_modules(self._model):
            self.state = None
        return self._forward([token])

    def _checkpoint(self) -> None:
        layers = self._cache.layers
        self._saved_layers = {index: copy.deepcopy(layers[index]) for index in self._forgetful}
        self._saved_length = len(self.tokens)

    def _forward(self, tokens: list[int]) -> Floats:
        device = self._model.device
        start = len(self.tokens)
        with fixed_context(self._model, self._context):
            outputs = self._model(
                input_ids=torch.tensor([tokens], device=device),
                position_ids=torch.arange(start, start + len(tokens), device=device)[None],
                use_cache=True,
                logits_to_keep=1,
                **{self._cache_argument: self._cache},
            )
        self.tokens += tokens
        logits = outputs.logits[0, -1].to("cpu", torch.float32, copy=True)
        # NaN wins a maximum. Minus infinity is how a hook bars a token.
        if not logits.max().isfinite():
            raise not_finite_in(self._model)
        scores: Floats = logits.numpy()
        return scores


def _unwrapped(model: Any) -> Any:
    """The model inside any PeftModel. It has the adapter's layers."""
    if not hasattr(model, "qpack_architecture"):
        raise UsageError(f"model is {describe(model)}; it must come from qpack.hf.from_pretrained")
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise UsageError("a Generator cannot add an adapter's virtual tokens; use model.generate")
    return model.get_base_model()
