"""POST /v1/embeddings, /v1/rerank and /v1/score, in vLLM's shapes"""

import base64
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta

from ninelives import Embeddings, InvalidRequest, Ranking, Scores
from ninelives.config.fields import Natural
from ninelives.http.endpoint import Answer, Call, endpoint
from ninelives.http.fields import Body, Json, doc, renamed
from ninelives.http.headers import request_id
from ninelives.http.replies import encode, send_json, send_json_parts

MAX_INPUTS = 2048  # of one call, as at OpenAI
INLINE_VALUES = 1 << 13  # of embeddings; more are written in a thread
VALUE_BYTES = 64  # one of them, as a float and as text
_ALIASES = {"queries": ("text_1", "data_1"), "documents": ("text_2", "data_2", "items")}

Texts = str | Annotated[list[str], Meta(min_length=1, max_length=MAX_INPUTS)]


class PoolingBody(Body, kw_only=True):
    passed: ClassVar[tuple[str, ...]] = (
        "truncate_prompt_tokens", "truncation_side", "priority", "cache_salt", "request_id", "session_id",
    )  # fmt: skip
    refused: ClassVar = (
        "messages", "chat_template", "chat_template_kwargs", "max_tokens_per_doc", "max_tokens_per_query",
    )  # fmt: skip

    use_activation: Annotated[
        bool | None, doc("Normalise, or apply a score's sigmoid. Default: the model's.")
    ] = None
    instruction: Annotated[str | None, doc("A prompt for each text or query, in place of the model's.")] = (
        None
    )
    prompt_name: Annotated[str | None, doc("One of the model's own prompts, such as `query`.")] = None

    def options(self, passed: Json, *older_names: bool | None) -> Json:
        use_activation = next((one for one in (self.use_activation, *older_names) if one is not None), None)
        own = {
            "use_activation": use_activation,
            "instruction": self.instruction,
            "prompt_name": self.prompt_name,
        }
        return passed | own


class EmbeddingsBody(PoolingBody, kw_only=True):
    passed: ClassVar = (*PoolingBody.passed, "add_special_tokens")

    input: Annotated[
        str | list[int | str | list[int]], doc("A text, token ids, or a list of either.", "Once upon")
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int | None, doc("Keep so many of each embedding's first values.")] = None
    normalize: Annotated[bool | None, doc("vLLM's older name for `use_activation`.")] = None
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"


class PairsBody(PoolingBody, kw_only=True):
    activation: Annotated[bool | None, doc("vLLM's older name for `use_activation`.")] = None


class RerankBody(PairsBody, kw_only=True):
    query: Annotated[str, doc("What the documents should answer.", "Who has nine lives?")]
    documents: Annotated[Texts, doc("The texts to rank.", ["A cat.", "A dog."])]
    top_n: Annotated[Natural, doc("Give only so many of the best. 0 gives all.")] = 0

    def client_field_names(self) -> dict[str, str]:
        return {"queries": "query"}


class ScoreBody(PairsBody, kw_only=True):
    queries: Annotated[Texts, doc("One, or one for each document. Also `text_1`.", "Who has nine lives?")]
    documents: Annotated[Texts, doc("The texts to score. Also `text_2`.", ["A cat.", "A dog."])]
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None
    items: Texts | None = None

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        """vLLM has several names for each side."""
        sent_as = {
            name: next((one for one in (name, *aliases) if one in fields), name)
            for name, aliases in _ALIASES.items()
        }
        values = {name: fields[sent] for name, sent in sent_as.items() if sent in fields}
        try:
            return super().read({**fields, **values})
        except InvalidRequest as error:
            raise renamed(error, sent_as) from None

    def client_field_names(self) -> dict[str, str]:
        return {
            name: alias
            for name, aliases in _ALIASES.items()
            for alias in aliases
            if getattr(self, alias) is not None
        }


@endpoint(EmbeddingsBody)
async def embed(call: Call, body: EmbeddingsBody, passed: Json) -> Answer:
    """Embed a text, or each of a list."""
    given: Any = body.input  # the engine refuses a list that mixes token ids with inputs
    if isinstance(given, list) and len(given) > MAX_INPUTS and not isinstance(given[0], int):
        raise InvalidRequest(f"input lists {len(given)} items; the limit is {MAX_INPUTS}.", "input")
    result = await call.engine.embed(
        given, **body.options(passed, body.normalize), dimensions=body.dimensions
    )
    rows = result.embeddings
    await call.hold(rows.nbytes)
    parts = _embeddings_parts(_list_head(call, "embd-", result), rows, body.encoding_format == "base64")
    if rows.size <= INLINE_VALUES:
        return partial(send_json, call.request, b"".join(parts))
    return partial(send_json_parts, call.request, parts, VALUE_BYTES * rows.shape[1])


@endpoint(RerankBody)
async def rerank(call: Call, body: RerankBody, passed: Json) -> Answer:
    """Order documents by how well they answer a query."""
    documents = [body.documents] if isinstance(body.documents, str) else body.documents
    options = body.options(passed, body.activation)
    ranking = await call.engine.rerank(body.query, documents, top_n=body.top_n, **options)
    await call.hold(call.body_bytes)  # the reply repeats the documents
    tokens = ranking.usage.prompt_tokens
    results = [
        {
            "index": one.index,
            "document": {"text": documents[one.index], "multi_modal": None},
            "relevance_score": one.score,
        }
        for one in ranking.results
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return call.answer(_head(call, "rerank-", ranking) | {"usage": usage, "results": results})


@endpoint(ScoreBody)
async def score(call: Call, body: ScoreBody, passed: Json) -> Answer:
    """Score pairs of a query and a document."""
    result = await call.engine.score(body.queries, body.documents, **body.options(passed, body.activation))
    data = [{"index": index, "object": "score", "score": one} for index, one in enumerate(result.scores)]
    return call.answer(_list_head(call, "score-", result) | {"data": data})


def _head(call: Call, prefix: str, result: Embeddings | Scores | Ranking) -> Json:
    label = call.label or request_id(call.request)
    return {"id": prefix + label, "model": call.model, "weight_version": result.weight_version}


def _list_head(call: Call, prefix: str, result: Embeddings | Scores) -> Json:
    usage = result.usage
    details = {"cached_tokens": usage.cached_tokens} if call.settings.enable_prompt_tokens_details else None
    return _head(call, prefix, result) | {
        "object": "list",
        "created": call.ids.created_at,
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "total_tokens": usage.prompt_tokens,
            "completion_tokens": 0,
            "prompt_tokens_details": details,
        },
    }


def _embeddings_parts(head: Json, rows: Any, as_base64: bool) -> Iterator[bytes]:
    yield encode(head)[:-1] + b',"data":['
    for index, row in enumerate(rows):
        values = base64.b64encode(row).decode() if as_base64 else row.tolist()
        yield b"," * bool(index) + encode({"index": index, "object": "embedding", "embedding": values})
    yield b"]}"
