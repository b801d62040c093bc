"""The clients of benchmarks/serving.py. They have a process of their own, so they take no time from the server's GIL.

It reads a job as JSON from the standard input, and prints the seconds that the job took and the tokens that came.
"""

import asyncio
import json
import sys
import time
from collections.abc import Iterator


async def ask(port: int, body: dict[str, object], hangs_up: bool) -> int:
    """Returns the number of tokens that were streamed, or 0 if it hung up after the first chunk."""
    data = json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(data)}"
    writer.write(head.encode() + b"\r\nContent-Type: application/json\r\n\r\n" + data)
    reply = await (reader.readuntil(b"data: ") if hangs_up else reader.read())
    writer.close()
    if hangs_up:
        return 0
    chunks = [json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {")]
    assert chunks and chunks[-1].get("usage"), reply[-600:]
    return chunks[-1]["usage"]["completion_tokens"]


async def client(port: int, requests: Iterator[tuple[dict[str, object], bool]]) -> int:
    return sum([await ask(port, *request) for request in requests])


async def run(port: int, clients: int, requests: list[tuple[dict[str, object], bool]]) -> None:
    start, shared = time.perf_counter(), iter(requests)
    tokens = await asyncio.gather(*(client(port, shared) for _ in range(clients)))
    print(json.dumps([time.perf_counter() - start, sum(tokens)]))


if __name__ == "__main__":
    asyncio.run(run(**json.load(sys.stdin)))
