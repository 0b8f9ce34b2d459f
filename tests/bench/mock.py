"""A small OpenAI-compatible server on loopback that keeps what it was sent, and can misbehave."""

import asyncio
import json
import threading
from contextlib import contextmanager, suppress

from aiohttp import web


def frame(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def token(text="x", finish=None):
    return frame(choices=[{"text": text, "finish_reason": finish}])


def usage(read, made):
    return frame(choices=[], usage={"prompt_tokens": read, "completion_tokens": made})


def prompt_length(body):
    prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
    return len(prompt.split() if isinstance(prompt, str) else prompt)


async def honest(body):
    for _ in range(body["max_tokens"]):
        yield token()
    yield token("", "length") + usage(prompt_length(body), body["max_tokens"]) + b"data: [DONE]\n\n"


class Mock:
    """`answer(body)` gives a whole response, or the pieces of a stream. A piece of None cuts the line."""

    def __init__(self, answer, key, models, journal):
        self.answer, self.key, self.models, self.journal = answer, key, models, journal
        self.bodies = []
        self.url = ""

    async def handle(self, request):
        if self.key and (given := request.headers.get("Authorization")) != f"Bearer {self.key}":
            return web.json_response({"error": {"message": f"Wrong key: {given}"}}, status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": model} for model in self.models]})
        self.bodies.append(body := await request.json())
        self.journal.append((self, body))
        if isinstance(answer := self.answer(body), web.Response):
            return answer
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            async for piece in answer:
                if piece is None:
                    request.transport.close()
                else:
                    await response.write(piece)
        return response


@contextmanager
def serve(answer=honest, *, key="", models=("mock",), journal=None):
    mock, loop = Mock(answer, key, models, [] if journal is None else journal), asyncio.new_event_loop()

    async def start():
        app = web.Application()
        app.add_routes(
            [web.get("/v1/models", mock.handle), web.post("/v1/{path:.*completions}", mock.handle)]
        )
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    runner = loop.run_until_complete(start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield mock
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
