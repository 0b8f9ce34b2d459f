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

_GRAMMAR_LIMITS: dict[Fault | None, str] = {
    "grammar too slow": f"it takes more than {MAX_MASK_S} s for one token there. Simplify it",
    "grammar too large": f"it is the largest of the grammars, which may hold {MAX_GRAMMAR_BYTES >> 20} "
    "MiB. Simplify it, or ask for fewer choices",
}

_RUNNING = State.RUNNING  # an enum's members are slow to look up


class Request:
    """One choice of one prompt. Each token passes the detokenizer, the stop strings and the splitter."""

    def __init__(self, number: int, valid: ValidRequest, tokenizer: Tokenizer, now: float) -> None:
        self.id = number
        self.valid = valid
        self.state = State.PREPARING
        self.on_change: Callable[[], None] = lambda: None  # wakes its reader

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
        self._stops = StopScanner(valid.stops, keep_match=valid.include_stop)
        self._was_revoked = self._is_replayed = False

        self._prompt_length = len(valid.prompt)
        self._stop_token_ids = valid.sampling.stop_token_ids
        self._is_text_only = not valid.stops and not self.splitter and valid.sampling.logprobs is None
        self._fast_tokens = 0  # how many may take the fast path, which a worker's first token opens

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
            self._finish("length", None)
        elif self.valid.max_tokens and not self.finish_reason:
            self._append(delta.token_ids, delta.scores)
        return len(self.tokens) == length and (bool(self.finish_reason) or not delta.is_last)

    def try_fast_path(self, output: Output, now: float) -> float | None:
        """A shortcut past `handle` for one token in the middle of an output that needs only its text.

        Returns the inter-token latency in seconds, or None, with nothing done, for any other output.
        """
        result, log = output.result, self.tokens
        if len(result.tokens) != 1 or result.fault or result.drafted or self.state is not _RUNNING:
            return None
        token, count = result.tokens[0], output.end - self._prompt_length
        if not 0 < len(log) == count < self._fast_tokens or token in self._stop_token_ids:
            return None
        self.texts.append(self._detokenizer.push(token))
        log.append(token)
        before, self.last_token_at = self.last_token_at, now
        return now - before

    def _advance(self, output: Output, now: float) -> None:
        result, valid = output.result, self.valid
        if result.fault in _GRAMMAR_LIMITS:
            field, limit = field_of(valid.grammar_spec), _GRAMMAR_LIMITS[result.fault]
            raise InvalidRequest(
                f"{field} cannot be enforced past {len(self.tokens)} tokens: {limit}.", field
            )
        if valid.grammar_spec and result.fault in ("grammar failed", "no token to pick"):
            field = field_of(valid.grammar_spec)
            raise InvalidRequest(
                f"{field} cannot be enforced past {len(self.tokens)} tokens: the grammar is too complex "
                "there, or has a dead end. Simplify it.",
                field,
            )
        if result.fault:
            raise RequestFailed(f"The model failed on this request: {result.fault}.")
        if result.prompt_scores:
            self.prompt_scores += result.prompt_scores
        if not result.tokens:
            return
        if output.end != len(valid.prompt) + len(self.tokens):
            raise InvariantError(f"a token came for position {output.end}, which is not the end of the log")
        if self.first_token_at is None:
            self.first_token_at = now
            self._fast_tokens = valid.max_tokens - 1 if self._is_text_only else 0
        self.last_token_at = now
        if valid.max_tokens == 0:  # only the prompt's scores were wanted, or what it pools to
            self.pooled = result.pooled
            self._finish("stop" if result.pooled else "length", None)
            return
        self._append(result.tokens, result.scores)

    def _append(self, tokens: Sequence[int], scores: Sequence[Score] | None) -> None:
        for index, token in enumerate(tokens):
            text, reason, stop = self._detokenize(token)
            if self.splitter:
                text, reason = self._split(self.splitter, text, reason, stop)
            self.tokens.append(token)
            self.texts.append(text)
            if scores:
                self.scores.append(scores[index])
            if reason:
                self._finish(reason, stop)
                return  # a stop string may end it before the last accepted draft

    def _detokenize(self, token: int) -> tuple[str, FinishReason | None, str | int | None]:
        """Return the text that a new token releases, and why it ends the request, if it does."""
        valid, count = self.valid, len(self.tokens) + 1
        is_stop = token in valid.sampling.stop_token_ids
        is_last = is_stop or count == valid.max_tokens
        piece = "" if is_stop and not valid.include_stop else self._detokenizer.push(token)
        if is_last:
            piece += self._detokenizer.flush()
        safe = ""
        if splitter := self.splitter:
            safe, piece = splitter.expect(token, self._piece(token), piece, is_last=is_last)
            if not splitter.is_stoppable:
                safe = self._stops.flush() + safe
        text, stop = self._stops.push(piece, armed=count > valid.min_tokens)
        text = safe + text
        if stop is not None:
            return text, "stop", stop
        if not is_last:
            return text, None, None
        text += self._stops.flush()
        if is_stop:
            return text, "stop", None if token in valid.eos_token_ids else token
        return text, "length", None

    def _split(
        self,
        splitter: Splitter | HarmonySplitter,
        text: str,
        reason: FinishReason | None,
        stop: str | int | None,
    ) -> tuple[str, FinishReason | None]:
        parts = splitter.split(text, is_last=reason is not None, is_whole=reason == "stop" and stop is None)
        self.reasonings.append(parts.reasoning)
        self.calls.append(parts.calls)
        return parts.text, "stop" if splitter.is_done else reason

    def _finish(self, reason: FinishReason, stop: str | int | None) -> None:
        self.finish_reason, self.stop_reason = reason, stop
        self.state = after(self.state, Move.REPLAY_END if self.state is State.PREPARING else Move.FINISH)


def _make_splitter(config: SplitterConfig | HarmonyConfig | None) -> Splitter | HarmonySplitter | None:
    if isinstance(config, HarmonyConfig):
        return HarmonySplitter(config)
    return Splitter(config) if config else None
