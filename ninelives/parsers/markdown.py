"""Follows a text in and out of Markdown's code spans and blocks, where a marker is only quoted."""

import re

_PARTS = re.compile(r"`+|~+|\n|[^`~\n]+")
_LANGUAGE = re.compile(r"[\w+#-]*\s*")
_FENCE_CHARS = 3
_CODE_INDENT = 4  # in spaces; a tab counts as that many
_MAX_LANGUAGE_CHARS = 32


class CodeTracker:
    """No answer depends on how the text was split. A shallow copy is independent.

    It follows CommonMark, but for two habits of models: a fence may open after other text on its line, and
    may close at the end of a line of code. An indented block counts only after some text, because a model
    may indent the start of its answer for no reason.
    """

    __slots__ = (
        "_fence", "_has_text", "_indent", "_info", "_is_line_blank", "_may_be_indented_code", "_run",
        "_run_begins_line", "_span", "is_at_margin",
    )  # fmt: skip

    def __init__(self) -> None:
        self._fence = self._span = ""  # the run that opened each
        self._info: str | None = None  # what has followed the latest opening run, while on its line
        self._run = ""  # of backticks or tildes, which may yet grow
        self._run_begins_line = False
        self._is_line_blank = True
        self._indent = 0  # of the current line
        self._has_text = False  # on an earlier line
        self._may_be_indented_code = False  # the line before is blank, or is indented code itself
        self.is_at_margin = True  # at the start of a line, with no indent

    @property
    def is_at_line_start(self) -> bool:
        return self._is_line_blank

    @property
    def is_at_bare_line_start(self) -> bool:
        """At the start of a line that is not code."""
        return self._is_line_blank and not (self._span or self.is_in_block)

    @property
    def is_at_span_start(self) -> bool:
        return bool(self._span) and self._info == ""

    @property
    def is_in_block(self) -> bool:
        """Whether this is in a fenced or an indented block of code."""
        return bool(self._fence) or (self._may_be_indented_code and self._indent >= _CODE_INDENT)

    @property
    def is_in_span(self) -> bool:
        """A span is open, though it may prove to be a stray backtick."""
        return bool(self._span)

    def push(self, text: str) -> None:
        for part in _PARTS.findall(text):
            self.is_at_margin = part == "\n"
            if self._run and self._run[0] != part[0]:
                self.end_run(part[0])
            if part == "\n":
                self._end_line()
            elif part[0] in "`~":
                self._run_begins_line = self._run_begins_line if self._run else self._is_line_blank
                self._run += part
                self._is_line_blank = False
            else:
                if self._is_line_blank:
                    spaces = part.removesuffix(part.lstrip())
                    self._indent += spaces.count(" ") + _CODE_INDENT * spaces.count("\t")
                    self._is_line_blank = spaces == part
                if self._info is not None:
                    self._info = (self._info + part)[:_MAX_LANGUAGE_CHARS]

    def end_run(self, following: str = "") -> None:
        """Call it at a marker, before asking where that stands."""
        run, self._run = self._run, ""
        if not run:
            return
        if self._fence:
            is_alone = self._run_begins_line and not following.isalnum()
            if run.startswith(self._fence) and (is_alone or following == "\n" or self._info is not None):
                self._fence, self._info = "", None
        elif run == self._span:
            self._span, self._info = "", None
        elif len(run) >= _FENCE_CHARS and self._run_begins_line:
            self._fence, self._span, self._info = run, "", ""
        elif run[0] == "`" and not self._span:
            self._span, self._info = run, ""
        elif self._info is not None:
            self._info = (self._info + run)[:_MAX_LANGUAGE_CHARS]

    def _end_line(self) -> None:
        if self._is_line_blank:
            self._may_be_indented_code = self._has_text
        else:
            self._may_be_indented_code &= self._indent >= _CODE_INDENT
            self._has_text = True
        self._indent = 0
        if len(self._span) >= _FENCE_CHARS and self._info is not None and _LANGUAGE.fullmatch(self._info):
            self._fence, self._span = self._span, ""
        elif self._is_line_blank:
            self._span = ""
        self._info, self._is_line_blank = None, True
