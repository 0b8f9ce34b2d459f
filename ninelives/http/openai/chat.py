"""POST /v1/chat/completions"""

from collections.abc import Iterator

from ninelives import Choice, Delta, InvalidRequest, Logprob, Result, Stream
from ninelives.http.openai.call import Call, Json, value_of

TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "chat_template_kwargs")


class ChatCall(Call):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def open(self) -> Stream:
        body = self.body
        self._echoed = ""
        self._begun: set[int] = set()
        self._has_logprobs: bool = self.field("logprobs", bool, False)
        if body.get("top_logprobs") and not self._has_logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        options = self.options | {name: body[name] for name in TEMPLATE_FIELDS if name in body}
        options["max_tokens"] = body.get("max_completion_tokens", body.get("max_tokens"))
        options["logprobs"] = body.get("top_logprobs", 0) if self._has_logprobs else None
        return self.engine.stream_chat(body.get("messages", ()), **options)

    def keep_echo(self) -> None:
        last = self.body["messages"][-1]
        content = last.get("content") if last["role"] == "assistant" else None
        self._echoed = "\n".join(
            part if isinstance(part, str) else part["refusal" if part["type"] == "refusal" else "text"]
            for part in (content if isinstance(content, list) else [content or ""])
        )

    def in_own_terms(self, error: InvalidRequest) -> InvalidRequest:
        own = {"logprobs": "top_logprobs", "max_tokens": "max_completion_tokens"}.get(error.param or "")
        if error.param and own in self.body and self._has_logprobs | (error.param == "max_tokens"):
            return InvalidRequest(str(error).replace(error.param, own, 1), own)
        return error

    def whole(self, choice: Choice) -> Json:
        message: Json = {
            "role": "assistant",
            "content": self._echoed + choice.text,
            "refusal": None,
            "tool_calls": [],
        }
        return self.ending(choice) | {"message": message, "logprobs": self._logprobs(choice)}

    def beside_choices(self, result: Result) -> Json:
        return {
            "prompt_logprobs": self.scored_prompt(result),
            "prompt_token_ids": result.prompt_token_ids if self.shows_token_ids else None,
        }

    def parts(self, delta: Delta, stream: Stream) -> Iterator[tuple[Json, Json]]:
        if delta.index not in self._begun:
            # The role waits for the first token, because benchmarks time the first chunk.
            shows_prompt = self.shows_token_ids and not self._begun
            self._begun.add(delta.index)
            role = {"role": "assistant", "content": self._echoed}
            first = {"index": delta.index, "delta": role, "logprobs": None, "finish_reason": None}
            yield first, {"prompt_token_ids": stream.prompt_token_ids[0]} if shows_prompt else {}
        if delta.text or delta.finish_reason or delta.logprobs or self.shows_token_ids:
            yield (
                self.ending(delta) | {"delta": {"content": delta.text}, "logprobs": self._logprobs(delta)},
                {},
            )

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self._has_logprobs:
            return None
        return {
            "content": [
                self._entry(entry) | {"top_logprobs": [self._entry(other) for other in entry.top]}
                for entry in delta.logprobs
            ]
        }

    def _entry(self, logprob: Logprob) -> Json:
        return {"token": self.spell(logprob), "logprob": value_of(logprob), "bytes": list(logprob.piece)}
