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

COMPLETION_PATHS = ("/chat/completions", "/v1/completions")
METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
# These headers describe one connection, or a body as it was sent over it, and are not passed on.
HOP_HEADERS = {
    "host",
    "connection",
    "keep-alive",
    "transfer-encoding",
    "date",
    "server",
    "content-length",
    "content-encoding",
    "accept-encoding",
}
# An exchange is a request and its response. Any beyond this queue are dropped, so no request waits.
MAX_QUEUED_EXCHANGES = 256
MAX_EXCHANGE_BYTES = 2**22


class Trainer:
    """A live run that is fed with exchanges. `status` has its newest event of each kind."""

    def __init__(self, settings: Settings) -> None:
        self.status: dict[str, Any] = {"state": "starting", "dropped": 0, "unreadable": 0}
        self._settings = settings
        self._sender, self._receiver = anyio.create_memory_object_stream[tuple[bytes, bytes]](
            MAX_QUEUED_EXCHANGES
        )

    def offer(self, request: bytes, response: bytes) -> None:
        """Queue an exchange for training without waiting, or drop it if the queue is full."""
        try:
            self._sender.send_nowait((request, response))
        except anyio.WouldBlock:
            self.status["dropped"] += 1

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Train in the background during the block. Leaving the block saves a checkpoint."""
        with self._sender, self._receiver:
            async with (
                anyio.create_task_group() as tasks,
                Coordinator(self._settings, samples=self._samples()) as run,
            ):
                tasks.start_soon(self._track_status, run)
                yield

    async def _samples(self) -> AsyncIterator[Sample]:
        """Yield a training sample for each queued exchange, and count those that give none."""
        async for request, response in self._receiver:
            try:
                yield Sample.from_completion(json.loads(request), response.decode())
            except ValueError:
                self.status["unreadable"] += 1

    async def _track_status(self, run: Coordinator) -> None:
        """Copy the run's events into `status` until it ends or fails."""
        try:
            async for event in run:
                fields = event.as_dict()
                self.status |= {"state": "running", fields.pop("event"): fields}
                if isinstance(event, Exported) and event.improved:
                    self.status["best"] = str(event.drafter)  # Here a service would publish it.
            self.status["state"] = "ended"
        except Exception as error:  # The proxy goes on without training.
            self.status |= {"state": "failed", "error": f"{type(error).__name__}: {error}"}


def forwarded_headers(headers: Any) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in HOP_HEADERS}


def make_app(upstream: str, settings: Settings) -> FastAPI:
    """Build the app that forwards every request to `upstream`, and trains on the completions."""
    trainer = Trainer(settings)
    upstream_url = httpx.URL(upstream)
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
        """Send a request upstream, and stream the response back."""
        body = await request.body()
        query = request.scope["query_string"]
        path = request.scope["raw_path"]
        url = upstream_url.copy_with(raw_path=path + b"?" + query if query else path)
        upstream_request = client.build_request(
            request.method, url, headers=forwarded_headers(request.headers), content=body
        )
        try:
            response = await client.send(upstream_request, stream=True)
        except httpx.TransportError as error:
            return JSONResponse({"error": {"message": f"upstream: {error!r}"}}, status_code=502)
        is_completion = response.is_success and url.path.endswith(COMPLETION_PATHS)

        async def relay() -> AsyncIterator[bytes]:
            """Yield the response's chunks, and then offer a whole completion for training."""
            chunks = []
            size = len(body)
            try:
                async for chunk in response.aiter_bytes():
                    size += len(chunk)
                    if is_completion and size <= MAX_EXCHANGE_BYTES:
                        chunks.append(chunk)
                    yield chunk
            finally:
                # Also if the client has hung up, as some do at a stream's last line.
                if chunks and size <= MAX_EXCHANGE_BYTES:
                    trainer.offer(body, b"".join(chunks))
                with anyio.CancelScope(shield=True):
                    await response.aclose()

        return StreamingResponse(relay(), response.status_code, forwarded_headers(response.headers))

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--upstream", required=True, help="the server's scheme, host and port")
    parser.add_argument("--target", help="the model that it serves")
    parser.add_argument("--recipe")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    try:
        target = {"model": args.target} if args.target else {}
        settings = Settings(recipe=args.recipe, target=target)
    except InputError as error:
        parser.error(str(error))
    uvicorn.run(make_app(args.upstream, settings), host=args.host, port=args.port, access_log=False)


if __name__ == "__main__":
    main()
