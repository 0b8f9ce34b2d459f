"""The interfaces of a tool parser and a reasoning parser, and the bookkeeping that all tool parsers share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from ninelives.parsers.input_grammars import InputGrammar
from ninelives.parsers.markdown import CodeTracker
from ninelives.parsers.reader import Reader, Reading

MAX_NAME_CHARS = 256
NAME = re.compile(rf'[^\x00-\x1f<>"\\]{{1,{MAX_NAME_CHARS}}}')  # what every format of call can hold
_WORD = re.compile(r"\s*\w")
_USUAL_NAME = re.compile(r"[\w.:/-]+")


class ToolCall(msgspec.Struct, frozen=True, gc=False):
    """A call, or a piece of one. Only the first piece has the name, and the arguments add up."""

    index: int
    name: str = ""
    arguments: str = ""


class Tool(msgspec.Struct, frozen=True):
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    input_grammar: InputGrammar | None = None  # of a custom tool, whose one argument is the text `input`


class ToolCallConfig(msgspec.Struct, frozen=True, kw_only=True):
    """How an answer may call tools."""

    tools: dict[str, Tool]
    parser: str | None  # as --tool-call-parser names it
    other_content: Literal["text", "format", "nothing"]  # text beside the calls, or a format in their place
    is_enforced: bool  # by a grammar
    is_single: bool


class _Trailer(NamedTuple):
    """All that lies between the end of a call's arguments and the next call."""

    has_opener: bool  # then all before the call's closer is markup, unless the model forgot that
    parts: list[str]

    def text(self, closer: str, stray_markers: tuple[str, ...]) -> str:
        whole = "".join(self.parts)
        if closer and self.has_opener and (closer in whole or not _WORD.match(whole)):
            whole = whole.partition(closer)[2]
        strays = "|".join(map(re.escape, filter(None, (closer, *stray_markers))))
        return re.sub(rf"\A(?:\s*(?:{strays}))*", "", whole).strip()


class ToolParser(ABC):
    """Parses the tool calls out of one answer as it streams, and writes the grammar that forces them.

    A subclass implements `read_call`, `write_call` and `grammar`. If its calls begin with no marker, it
    overrides `read_output` too. All reading is through `self.reader`, so no result depends on how the text
    was split.

    A call exists from the moment that its name is known, and markup that never gets so far is text after all.
    The whitespace around a call is dropped. Text between and after the calls waits in `trailing_text`, so
    that it never comes among the pieces of one.

    A marker in a code block is text. In a code span, or amid a line of the thinking, a call counts only once
    it is seen that no sentence goes on after it. In the thinking it must also name one of the tools.
    """

    names: ClassVar[tuple[str, ...]] = ()  # vLLM's, for --tool-call-parser
    opener: ClassVar[str] = ""  # begins a call; as a token, it also ends the thinking
    closer: ClassVar[str] = ""
    inner_closers: ClassVar[tuple[str, ...]] = ()  # dropped, as the closer is, if repeated after a call
    marker_tokens: ClassVar[tuple[str, ...]] = ()  # these reach the parser even if they are special tokens
    template_markers: ClassVar[tuple[str, ...]] = ()  # a chat template with all of these asks for this format
    result_markers: ClassVar[tuple[str, str]] = ("", "")  # around a tool's result

    def __init__(self, config: ToolCallConfig, *, is_thinking: bool = False, prefill: str = "") -> None:
        """`prefill` is the start of the answer, which may have left a code fence open."""
        self.config = config
        self.is_thinking = is_thinking  # it reads the thinking, and not the answer
        self.is_in_call = False
        self.reader = Reader()
        self.count = 0  # of calls begun
        self.is_done = False  # the one call that was allowed is over
        self.is_whole = False  # the answer has ended by itself, and was not cut short
        self._texts: list[str] = []
        self._spaces: list[str] = []
        self._pieces: list[ToolCall] = []
        self._has_text = False  # before the first call
        self._trailers: list[_Trailer] = []
        self._code = CodeTracker()
        self._code.push(prefill)
        self._doubtful: list[ToolCall] | None = None  # the pieces of calls that may prove to be only quoted
        self._opening_chars = frozenset(marker[0] for marker in self.call_starts())
        self._reading = self.read_output()

    @classmethod
    @abstractmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        """Rules in llguidance's Lark. `calls` must match just the answers that `config` allows.

        It may allow several calls under `is_single`, as the parser ends the answer after the first. It runs
        only in the grammar sandbox and the worker, and raises ValueError for a schema that it cannot take.
        """

    @abstractmethod
    def read_call(self, start: str) -> Reading[None]:
        """Read what follows `start`, and report it with `begin_call` and `emit_arguments`."""

    @classmethod
    @abstractmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        """A call as the model would write it, markers included. A line break goes between two calls."""

    @classmethod
    def write_result(cls, text: str) -> str:
        """What a tool returned, for a template that has no turn for it."""
        return "\n".join(filter(None, (cls.result_markers[0], text, cls.result_markers[1])))

    @classmethod
    def describe_tools(cls, tools: Sequence[Mapping[str, Any]]) -> str:
        """Text for the system turn, for a template that ignores `tools`. They are in OpenAI's chat form."""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        example = cls.write_call("tool_name", {"parameter_name": "value"})
        return (
            f"# Tools\n\nYou can call these tools, each described by one line of JSON:\n\n{listed}\n\n"
            f"To call one, write the following, with the tool's own name and parameters:\n\n{example}\n\n"
            "Its result comes in the next turn. If you need no tool, answer as usual."
        )

    def call_starts(self) -> tuple[str, ...]:
        """The markers at which a call may begin."""
        return (self.opener,) if self.opener else ()

    def read_output(self) -> Reading[None]:
        """Read the whole answer."""
        if self.config.other_content == "format" and not (yield from self._begins_with_a_call()):
            return
        markers = starts = self.call_starts()
        while not self.is_done and (marker := (yield from self.reader.until(markers, self.emit_text))):
            code = self._code
            code.end_run()
            if marker not in starts:  # a closer, which leaves the next call at the start of a line
                self._trailers[-1].parts.append(marker if self.config.other_content == "text" else "")
            elif code.is_in_block:
                self.emit_text(marker)
            elif code.is_in_span or (self.is_thinking and not code.is_at_line_start):
                yield from self._try_doubtful_calls(marker)
            else:
                yield from self.try_call(marker)
            markers = (*starts, self.closer) if self.count and self.closer else starts
        if not self.count:
            self._texts += self._spaces

    def try_call(self, start: str) -> Reading[None]:
        """Run `read_call`. If it begins no call, all that it read is text."""
        reader, count = self.reader, self.count
        reader.record = markup = [start]
        yield from self.read_call(start)
        reader.record, self.is_in_call = None, False
        if self.count > count:
            self._end_call(has_opener=start == self.opener)
        elif self.is_thinking or not reader.is_exhausted or (self.is_whole and not count):
            self.emit_text("".join(markup))  # and otherwise it is a call that was cut short before its name

    def emit_text(self, text: str) -> None:
        if self.config.other_content != "text":
            return
        self._code.push(text)
        if self._trailers:
            self._trailers[-1].parts.append(text)
            return
        if self.is_thinking:
            self._texts.append(text)
            return
        if words := text.rstrip():
            self._has_text = True
            self._texts += (*self._spaces, words)
            self._spaces.clear()
        self._spaces.append(text[len(words) :])

    def read_name(self, ends: tuple[str, ...]) -> Reading[str]:
        """Read a name that has no quotes. It is one word, unless it is a tool's and one of `ends` follows."""
        reader, parts = self.reader, []
        yield from reader.skip_space()
        unusual = {name + end: name for name in self._unusual_names for end in ends}
        if unusual and (found := (yield from reader.look(tuple(sorted(unusual, key=len))))[0]):
            return reader.take(len(unusual[found]))
        while (yield from reader.peek()) and (word := _USUAL_NAME.match(reader.unread)):
            parts.append(reader.take(word.end()))
        return "".join(parts)

    def is_only_followed_by(self, *closers: str) -> Reading[bool]:
        """Whether the answer ends by itself with these closing tags, or with the first few of them.

        A value may quote a call and never close it. The last tags of the answer then belong to the real call.
        That does not hold for an answer that was cut short, which may have ended inside the quotation.
        """
        offset = 0
        for word in (*closers, self.opener):
            following, offset = yield from self.reader.look((word,), offset)
            if not following:
                return following is not None and self.is_whole
        return False

    def may_call(self, name: str) -> bool:
        """Whether this name begins a call.

        An answer may call a tool that does not exist, so that the client can tell the model so.
        """
        return name in self.config.tools if self.is_thinking else bool(NAME.fullmatch(name))

    def begin_call(self, name: str) -> None:
        if self._doubtful is None:
            self.reader.record, self.is_in_call = None, True
        self._add_piece(ToolCall(self.count, name))
        self.count += 1

    def emit_arguments(self, text: str) -> None:
        """Add JSON text to the arguments of the latest call."""
        if text:
            self._add_piece(ToolCall(self.count - 1, "", text))

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        """Take more of the answer. Return what it adds to the text before the calls, and to the calls."""
        if self._is_plain_text(text):
            self._has_text |= bool(text) and not self.is_thinking
            self._code.push(text)
            return text, []
        self.reader.unread += text
        next(self._reading, None)
        texts, pieces, self._texts, self._pieces = self._texts, self._pieces, [], []
        return "".join(texts), merge_call_deltas(pieces) if pieces else []

    def finish(self, text: str, *, is_whole: bool) -> tuple[str, list[ToolCall]]:
        """Take the end of the answer.

        Arguments that were cut short stay unclosed, so that nobody takes them for the model's intent.
        """
        self.reader.has_ended, self.is_whole = True, is_whole
        return self.push(text)

    @property
    def is_in_markup(self) -> bool:
        """In a call, or in what may yet prove to be one."""
        return self.is_in_call or self.reader.record is not None

    @property
    def trailing_text(self) -> str:
        """The text that followed the calls, for the end of the answer.

        Line breaks set its parts off from earlier text.
        """
        texts = [
            text for trailer in self._trailers if (text := trailer.text(self.closer, self.inner_closers))
        ]
        return "\n".join(["", *texts] if self._has_text else texts)

    @cached_property
    def _unusual_names(self) -> list[str]:
        return [name for name in self.config.tools if not _USUAL_NAME.fullmatch(name)]

    def _add_piece(self, piece: ToolCall) -> None:
        (self._pieces if self._doubtful is None else self._doubtful).append(piece)

    def _end_call(self, *, has_opener: bool) -> None:
        self._trailers.append(_Trailer(has_opener, parts=[]))
        self._code = CodeTracker()
        self.is_done = self.config.is_single and not self.reader.is_exhausted

    def _try_doubtful_calls(self, start: str) -> Reading[None]:
        """Read a run of calls, and hold them until what follows tells whether they are quoted."""
        reader, first, starts = self.reader, self.count, self.call_starts()
        reader.record = markup = [start]
        pieces = self._doubtful = []
        while True:
            count = self.count
            yield from self.read_call(start)
            if self.count == count:
                are_calls = False
                break
            if self.closer and (found := (yield from reader.look((self.closer,))))[0]:
                reader.take(found[1])
            following, end = yield from reader.look((*starts, "`"))
            if following not in starts:
                is_at_end = following == "" and (self.is_whole or self.is_thinking)
                is_line_over = is_at_end or (following is None and "\n" in reader.unread[:end])
                are_calls = is_line_over and (self.is_whole or not reader.is_exhausted)
                break
            start = following
            reader.take(end)
        reader.record = self._doubtful = None
        if are_calls:
            self.count = first + 1 if self.config.is_single else self.count
            self._pieces += (piece for piece in pieces if piece.index < self.count)
            self._end_call(has_opener=False)
        else:
            self.count = first
            self.emit_text("".join(markup))

    def _is_plain_text(self, text: str) -> bool:
        """A short cut for most tokens: no call has begun, nothing is held back, and nothing need be."""
        reader = self.reader
        if self.count or reader.unread or reader.record is not None or reader.has_ended or any(self._spaces):
            return False
        if self.config.other_content != "text" or not self._opening_chars:
            return False
        return self._opening_chars.isdisjoint(text) and text == text.rstrip()

    def _begins_with_a_call(self) -> Reading[bool]:
        """Whether the answer begins with a call.

        If not, it is in the request's format, where a marker is only text, and it is all read here.
        """
        reader = self.reader
        if (yield from reader.accept(self.opener)):
            reader.put_back(self.opener)
            return True
        while (yield from reader.peek()):
            self._texts.append(reader.take(len(reader.unread)))
        return False


class ReasoningParser:
    """Says how a model marks its thinking. An instance holds the ids of one model's marker tokens.

    The host and the worker follow an output by these ids, in `text/thinking.py`.
    """

    names: ClassVar[tuple[str, ...]] = ()  # vLLM's, for --reasoning-parser
    opener: ClassVar[str]
    closer: ClassVar[str]
    template_markers: ClassVar[tuple[str, ...]] = ()  # tell it from others that have the same two tokens
    lead: ClassVar[str] = ""  # what the model writes before the opener, if the prompt has not
    label: ClassVar[str] = ""  # follows the opener, and is no reasoning
    padding: ClassVar[str] = ""  # what the model writes after the opener, and before the closer
    gap: ClassVar[str] = ""  # what the model writes after the closer; it is forced before a grammar starts

    def __init__(self, opener_id: int, closer_id: int) -> None:
        self.opener_id = opener_id
        self.closer_id = closer_id

    @classmethod
    def write_reasoning(cls, reasoning: str, *, is_open: bool = False) -> str:
        """Thinking as the model would write it. The answer follows, or more thinking if it is left open."""
        start = f"{cls.opener}{cls.label}{cls.padding}"
        if is_open:
            return start + reasoning
        return f"{start}{reasoning.strip()}{cls.padding}{cls.closer}{cls.gap}"

    @classmethod
    def without_begun_thinking(cls, head: str) -> str:
        """The head of a new turn, less the thinking that its template has opened, or closed at once."""
        bare, start = head.rstrip(), cls.opener + cls.label.rstrip()
        is_closed = bare.endswith(cls.closer)
        bare = bare.removesuffix(cls.closer).rstrip()
        return bare.removesuffix(start) if is_closed or bare.endswith(start) else head

    def state_after(
        self, prompt: Sequence[int], special_ids: frozenset[int], piece: Callable[[int], bytes]
    ) -> Literal["unopened", "open", "closed"]:
        """Where a prompt leaves the thinking. Only its last turn counts, which a special token begins.

        A prefill may quote a marker between backticks, or name the opener amid a sentence.
        """
        for index in reversed(range(len(prompt))):
            if (token := prompt[index]) in (self.opener_id, self.closer_id):
                is_inside = 0 < index < len(prompt) - 1
                around = piece(prompt[index - 1])[-1:] + piece(prompt[index + 1])[:1] if is_inside else b""
                if around != b"``" and not (token == self.opener_id and around in (b"  ", b" ,", b" .")):
                    return "open" if token == self.opener_id else "closed"
            elif token in special_ids:
                break
        return "unopened"


def merge_call_deltas(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    """Join the pieces of each call."""
    calls = []
    for index, group in groupby(pieces, lambda piece: piece.index):
        own = list(group)
        calls.append(ToolCall(index, own[0].name, "".join(piece.arguments for piece in own)))
    return calls
