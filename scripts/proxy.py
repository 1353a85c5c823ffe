"""A proxy for an OpenAI-compatible server, which trains a drafter on the traffic that it carries.

    python scripts/proxy.py --upstream http://127.0.0.1:8000 --target Qwen/Qwen3-8B

Other settings come from --recipe and from variables. GET /asyncdflash shows the run's state.
It needs the `proxy` extra.
"""

import argparse
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from asyncdflash import Coordinator, Exported, InputError, Sample, Settings

COMPLETIONS = ("/chat/completions", "/v1/completions")
METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
# These are of one connection, or of a body as it was sent over it.
NOT_PASSED = {"host", "connection", "keep-alive", "transfer-encoding", "date", "server"}
NOT_PASSED |= {"content-length", "content-encoding", "accept-encoding"}
WAITING = 256  # Exchanges that wait for training. More are dropped, so no request ever waits.
LARGEST = 2**22  # Bytes of an exchange that is worth keeping.


class Trainer:
    """Takes exchanges without ever waiting, and keeps the newest event of each kind."""

    def __init__(self, settings: Settings) -> None:
        self.status: dict[str, Any] = {"state": "starting", "dropped": 0, "unreadable": 0}
        self._settings = settings
        self._sender, self._receiver = anyio.create_memory_object_stream[tuple[bytes, bytes]](
            WAITING
        )

    def offer(self, request: bytes, response: bytes) -> None:
        try:
            self._sender.send_nowait((request, response))
        except anyio.WouldBlock:
            self.status["dropped"] += 1

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving the block saves a checkpoint."""
        with self._sender, self._receiver:
            async with (
                anyio.create_task_group() as tasks,
                Coordinator(self._settings, samples=self._samples()) as run,
            ):
                tasks.start_soon(self._follow, run)
                yield

    async def _samples(self) -> AsyncIterator[Sample]:
        async for request, response in self._receiver:
            try:
                yield Sample.from_completion(json.loads(request), response.decode())
            except ValueError:
                self.status["unreadable"] += 1

    async def _follow(self, run: Coordinator) -> None:
        try:
            async for event in run:
                fields = event.as_dict()
                self.status |= {"state": "running", fields.pop("event"): fields}
                if isinstance(event, Exported) and event.improved:
                    self.status["best"] = str(event.drafter)  # Here a service would publish it.
            self.status["state"] = "ended"
        except Exception as error:  # The proxy goes on without training.
            self.status |= {"state": "failed", "error": f"{type(error).__name__}: {error}"}


def passed(headers: Any) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in NOT_PASSED}


def make_app(upstream: str, settings: Settings) -> FastAPI:
    trainer, base = Trainer(settings), httpx.URL(upstream)
    # Given a transport, httpx ignores http_proxy, to which prompts and keys must not go.
    transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None))
    client = httpx.AsyncClient(timeout=None, transport=transport)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client, trainer.running():
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.get("/asyncdflash")
    async def status() -> Response:
        # JSON has no NaN, which the loss of a dropped step is.
        return JSONResponse(json.loads(json.dumps(trainer.status), parse_constant=lambda _: None))

    @app.api_route("/{path:path}", methods=METHODS)
    async def forward(request: Request) -> Response:
        body, query = await request.body(), request.scope["query_string"]
        path = request.scope["raw_path"]
        url = base.copy_with(raw_path=path + b"?" + query if query else path)
        asked = client.build_request(
            request.method, url, headers=passed(request.headers), content=body
        )
        try:
            answer = await client.send(asked, stream=True)
        except httpx.TransportError as error:
            return JSONResponse({"error": {"message": f"upstream: {error!r}"}}, status_code=502)
        wanted = answer.is_success and url.path.endswith(COMPLETIONS)

        async def relay() -> AsyncIterator[bytes]:
            chunks, size = [], len(body)
            try:
                async for chunk in answer.aiter_bytes():
                    size += len(chunk)
                    if wanted and size <= LARGEST:
                        chunks.append(chunk)
                    yield chunk
            finally:
                # Also if the client has hung up, as some do at a stream's last line.
                if chunks and size <= LARGEST:
                    trainer.offer(body, b"".join(chunks))
                with anyio.CancelScope(shield=True):
                    await answer.aclose()

        return StreamingResponse(relay(), answer.status_code, passed(answer.headers))

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--upstream", required=True, help="the server's scheme, host and port")
    parser.add_argument("--target", help="the model that it serves")
    parser.add_argument("--recipe")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    given = parser.parse_args()
    try:
        target = {"model": given.target} if given.target else {}
        settings = Settings(recipe=given.recipe, target=target)
    except InputError as error:
        parser.error(str(error))
    uvicorn.run(
        make_app(given.upstream, settings), host=given.host, port=given.port, access_log=False
    )


if __name__ == "__main__":
    main()
