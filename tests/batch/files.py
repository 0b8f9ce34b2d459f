"""Writes a batch's input and reads its output."""

import json

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def request(custom_id, url=COMPLETIONS, **body):
    shown = {"return_token_ids": True} if url in (CHAT, COMPLETIONS) else {}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body | shown}


def write_lines(path, lines):
    path.write_bytes(
        b"".join((one if isinstance(one, bytes) else json.dumps(one).encode()) + b"\n" for one in lines)
    )
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def by_id(lines):
    found = {line["custom_id"]: line for line in lines}
    assert len(found) == len(lines)
    return found


def tokens_of(lines):
    """Each must be an answer, and the only one to its id."""
    bodies = {name: line["response"]["body"] for name, line in by_id(lines).items()}
    return {
        name: (body.get("prompt_token_ids"), body["choices"][0]["token_ids"]) for name, body in bodies.items()
    }
