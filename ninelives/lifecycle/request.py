"""The request actor. Its log is the truth; all that a core and a worker hold is a cache of it."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Literal

from ninelives.errors import (
    EngineBusy,
    InvalidRequest,
    InvariantError,
    NinelivesError,
    RequestFailed,
    RequestQuarantined,
)
from ninelives.lifecycle.record import DeltaRecord
from ninelives.lifecycle.states import Move, State, after
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Admission, Job, Output, PoisonDetected, Recall, Refusal, RequestEvent
from ninelives.messages.steps import Fault, Score
from ninelives.messages.weights import WeightVersion
from ninelives.parsers.base import ToolCall, merge_call_deltas
from ninelives.specs.grammars import MAX_GRAMMAR_BYTES, MAX_MASK_S
from ninelives.text.detokenizer import Detokenizer
from ninelives.text.grammars.protocol import Answer
from ninelives.text.grammars.spec import field_of
from ninelives.text.harmony.splitter import HarmonyConfig, HarmonySplitter
from ninelives.text.splitter import Splitter, SplitterConfig
from ninelives.text.stops import StopScanner
from ninelives.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]

_GRAMMAR_LIMITS: dict[Fault, str] = {
    "grammar too slow": f"it takes more than {MAX_MASK_S} s for one token there. Simplify it",
    "grammar too large": f"it is the largest of the grammars, which may hold {MAX_GRAMMAR_BYTES >> 20} "
    "MiB. Simplify it, or ask for fewer choices",
}

_RUNNING = State.RUNNING  # an enum's members are slow to look up


class Request:
    """One choice of one prompt. Each token passes the detokenizer, the stop strings and the splitter."""

    __slots__ = (
        "__weakref__", "_detokenizer", "_is_replayed", "_max_tokens", "_min_tokens", "_piece",
        "_prompt_length", "_stop_token_ids", "_stops", "_was_revoked", "admitted_at", "arrived_at",
        "cached_tokens", "calls", "error", "finish_reason", "first_token_at", "id", "is_bound",
        "last_token_at", "on_change", "pooled", "prompt_scores", "reasonings", "replica", "scores",
        "splitter", "state", "stop_reason", "texts", "tokens", "valid", "wake_at", "weights",
    )  # fmt: skip

    def __init__(self, number: int, valid: ValidRequest, tokenizer: Tokenizer, now: float) -> None:
        self.id = number
        self.valid = valid
        self.state = State.PREPARING
        self.on_change: Callable[[], None] = lambda: None  # wakes its reader
        self.wake_at = 0  # a reader that is awake already need not hear of tokens until the log has so many

        # The log only grows, and readers keep their own cursors into it.
        self.tokens: list[int] = []
        self.texts: list[str] = []  # what each token released
        self.reasonings: list[str] = []  # these two likewise, but only with a splitter
        self.calls: list[Sequence[ToolCall]] = []
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []  # from the prompt's second token on
        self.pooled = b""  # see `RowResult`

        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.error: NinelivesError | None = None
        self.cached_tokens = 0
        self.replica = 0  # where it last ran
        self.weights = WeightVersion()
        self.is_bound = False  # to those weights, before it has begun: someone has been told of them

        self.arrived_at = now
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at = now

        self.splitter = _make_splitter(valid.splitter_config)
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=valid.skip_special_tokens)
        self._piece = tokenizer.piece
        self._stops = StopScanner(valid.stops, keep_match=valid.include_stop) if valid.stops else None
        self._was_revoked = self._is_replayed = False

        self._prompt_length = len(valid.prompt)
        self._stop_token_ids = valid.sampling.stop_token_ids
        self._min_tokens, self._max_tokens = valid.min_tokens, valid.max_tokens

    @property
    def is_whole(self) -> bool:
        """It has ended by itself. Under a grammar, any stop token comes only where the answer is complete."""
        return self.finish_reason == "stop" and not isinstance(self.stop_reason, str)

    def answer(self) -> Answer:
        return Answer("".join(self.texts), merge_call_deltas(chain.from_iterable(self.calls)))

    def job(self) -> Job:
        """What to submit to a core, at first and after each recall."""
        valid = self.valid
        scoring = valid.sampling.prompt_logprobs is not None
        return Job(
            request=self.id,
            priority=valid.priority,
            key=PromptKey(
                valid.prompt + tuple(self.tokens),
                valid.salt,
                weights=self.weights.number,
                media=valid.media,
                adapter=valid.adapter_digest,
            ),
            prompt_length=len(valid.prompt),
            max_length=len(valid.prompt) + max(valid.max_tokens, 1),
            score_from=1 + len(self.prompt_scores) if scoring else len(valid.prompt),
            sampling=valid.sampling,
            hints=valid.hints,
            replica=valid.replica,
            session=valid.session,
            pixels=valid.pixels or {},
            pair_start=valid.pair_start,
            factors=valid.adapter.weights.factors if valid.adapter else (),
        )

    def handle(self, event: RequestEvent, now: float) -> None:
        """Raises a NinelivesError for a fault that ends this request."""
        match event:
            case Output():
                if event.result.fault:  # a grammar that was compiled ahead may fail while its request waits
                    raise self._failure(event.result.fault)
                self.state = after(self.state, Move.ADVANCE)
                self._advance(event, now)
            case Admission():
                self.state = after(self.state, Move.ADMIT)
                self.replica = event.replica
                if self.admitted_at is None:
                    self.admitted_at = now
                    self.cached_tokens = self.cached_tokens if self._is_replayed else event.cached_tokens
            case Recall():
                self.state = after(self.state, Move.RECALL)
                if event.cause == "lease revoked" and self._was_revoked:
                    raise RequestFailed(f"The request's lease was revoked twice: {event.detail}.")
                self._was_revoked |= event.cause == "lease revoked"
            case PoisonDetected(confirmed=True):
                raise RequestQuarantined(
                    "This request crashes the engine whenever it runs; do not repeat it."
                )
            case PoisonDetected():
                raise EngineBusy("The engine crashed while this request ran alone; try it again later.")
            case Refusal():
                raise EngineBusy(event.reason)

    def replay(self, delta: DeltaRecord) -> bool:
        """Before it is submitted, take what another engine made. Returns whether the delta can be its own."""
        self._is_replayed = True
        self.cached_tokens = self.cached_tokens or delta.cached_tokens
        self.prompt_scores += delta.prompt_scores
        length = len(self.tokens) + len(delta.token_ids)
        if self.valid.max_tokens == 0 and delta.is_last:
            self._finish("length")
        elif self.valid.max_tokens and not self.finish_reason:
            self._extend(delta.token_ids, delta.scores)
        return len(self.tokens) == length and (bool(self.finish_reason) or not delta.is_last)

    def add_token(self, position: int, token: int, now: float) -> float:
        """Take a `NextToken`, and return its inter-token latency in seconds."""
        if self.state is not _RUNNING or position != self._prompt_length + len(self.tokens):
            raise InvariantError(f"a {self.state} request cannot take a token at position {position}")
        self._append(token)
        before, self.last_token_at = self.last_token_at, now
        return now - before

    def _failure(self, fault: Fault) -> NinelivesError:
        spec, reason = self.valid.grammar_spec, _GRAMMAR_LIMITS.get(fault)
        if spec and fault in ("grammar failed", "no token to pick"):
            reason = "the grammar is too complex there, or has a dead end. Simplify it"
        if reason is None:
            return RequestFailed(f"The model failed on this request: {fault}.")
        field = field_of(spec)
        return InvalidRequest(f"{field} cannot be enforced past {len(self.tokens)} tokens: {reason}.", field)

    def _advance(self, output: Output, now: float) -> None:
        result, valid = output.result, self.valid
        if result.prompt_scores:
            self.prompt_scores += result.prompt_scores
        if not result.tokens:
            return
        if output.end != len(valid.prompt) + len(self.tokens):
            raise InvariantError(f"a token came for position {output.end}, which is not the end of the log")
        if self.first_token_at is None:
            self.first_token_at = now
        self.last_token_at = now
        if valid.max_tokens == 0:  # only the prompt's scores were wanted, or what it pools to
            self.pooled = result.pooled
            self._finish("stop" if result.pooled else "length")
            return
        self._extend(result.tokens, result.scores)

    def _extend(self, tokens: Sequence[int], scores: Sequence[Score] | None) -> None:
        for index, token in enumerate(tokens):
            self._append(token)
            if scores:
                self.scores.append(scores[index])
            if self.finish_reason:
                return  # a stop string may end it before the last accepted draft

    def _append(self, token: int) -> None:
        """Any stage may set the reason why this token is the last, and the later stages heed that."""
        if token in self._stop_token_ids or len(self.tokens) + 1 == self._max_tokens:
            text = self._detokenize_last(token)
        else:
            text = self._detokenizer.push(token)
        if self.splitter:
            text = self._split(self.splitter, token, text)
        elif self._stops:
            text = self._scan(self._stops, text)
        self.tokens.append(token)
        self.texts.append(text)
        if self.finish_reason:
            self._finish(self.finish_reason)

    def _detokenize_last(self, token: int) -> str:
        is_stop = token in self._stop_token_ids
        self.finish_reason = "stop" if is_stop else "length"
        self.stop_reason = token if is_stop and token not in self.valid.eos_token_ids else None
        text = "" if is_stop and not self.valid.include_stop else self._detokenizer.push(token)
        return text + self._detokenizer.flush()

    def _scan(self, stops: StopScanner, text: str) -> str:
        """Return the text that is sure to be no part of a stop string."""
        text, stop = stops.push(text, armed=len(self.tokens) >= self._min_tokens)
        if stop is not None:
            self.finish_reason, self.stop_reason = "stop", stop
        elif self.finish_reason:
            text += stops.flush()
        return text

    def _split(self, splitter: Splitter | HarmonySplitter, token: int, text: str) -> str:
        """Log the reasoning and the calls that the token releases, and return its text."""
        safe, text = splitter.expect(token, self._piece(token), text, is_last=self.finish_reason is not None)
        if stops := self._stops:
            safe = safe if splitter.is_stoppable else stops.flush() + safe
            text = self._scan(stops, text)
        is_whole = self.finish_reason == "stop" and self.stop_reason is None
        parts = splitter.split(safe + text, is_last=self.finish_reason is not None, is_whole=is_whole)
        self.reasonings.append(parts.reasoning)
        self.calls.append(parts.calls)
        if splitter.is_done:
            self.finish_reason = "stop"
        return parts.text

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self.state = after(self.state, Move.REPLAY_END if self.state is State.PREPARING else Move.FINISH)


def _make_splitter(config: SplitterConfig | HarmonyConfig | None) -> Splitter | HarmonySplitter | None:
    if isinstance(config, HarmonyConfig):
        return HarmonySplitter(config)
    return Splitter(config) if config else None
