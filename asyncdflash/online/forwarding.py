"""Forwarding a client's request to the server, and streaming the response back."""

import asyncio
import re
import socket
import struct
from collections.abc import Callable, Mapping
from http import HTTPStatus

import aiohttp
from aiohttp import web
from yarl import URL

from asyncdflash.online.metrics import Metrics
from asyncdflash.online.token_ids import IdHider, asking_for_ids
from asyncdflash.online.upstream import Upstream

_TRAINED_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
# All that is forwarded, with its methods. A server that accepts pushes has routes that run
# arbitrary calls, so a path must be spelt exactly as here, before any decoding.
_METHODS_BY_ROUTE = {
    **dict.fromkeys(_TRAINED_ROUTES, ("POST", "OPTIONS")),
    "/v1/messages/count_tokens": ("POST", "OPTIONS"),
    "/v1/models": ("GET", "OPTIONS"),
    "/v1/responses/{id}": ("GET", "OPTIONS"),
    "/v1/responses/{id}/cancel": ("POST", "OPTIONS"),
}
_PATTERN_BY_ROUTE = {
    route: re.compile(route.replace("{id}", r"resp_[A-Za-z0-9_-]{1,128}"))
    for route in _METHODS_BY_ROUTE
}
_DROPPED_HEADERS = frozenset(
    [
        # These describe one connection, or a body as it was sent over it.
        *("host", "connection", "keep-alive", "proxy-connection", "proxy-authorization", "te"),
        *("trailer", "upgrade", "expect", "transfer-encoding", "date", "server"),
        *("content-length", "content-encoding", "accept-encoding"),
        # A gateway before the server may route by these, in place of the path.
        *("x-original-url", "x-original-uri", "x-rewrite-url", "x-forwarded-uri"),
        *("x-forwarded-prefix", "x-http-method-override", "x-envoy-original-path"),
    ]
)
# An exchange is a request and its response. A larger one is forwarded, and not trained on.
_MAX_EXCHANGE_BYTES = 2**24
_CONNECT_SECONDS = 10
# vLLM closes a connection that is idle for 5 s, and a request sent at that moment would be lost.
_KEEP_ALIVE_SECONDS = 2
# nginx's status for a request whose client hung up.
_CLIENT_CLOSED = 499


def open_session() -> aiohttp.ClientSession:
    """Return a client that keeps no cookie, adds no header, and ignores `http_proxy`."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )


class Forwarder:
    """The handler of every request but those for the proxy's own routes.

    `on_exchange` gets the body of each request to train on, and of its response. It must not wait.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        upstream: Upstream,
        metrics: Metrics,
        on_exchange: Callable[[bytes, bytes], None],
    ) -> None:
        self._session = session
        self._upstream = upstream
        self._metrics = metrics
        self._on_exchange = on_exchange

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Forward or refuse a request, and count it."""
        path = request.raw_path.partition("?")[0]
        route = _find_route(request.method, path)
        status = _CLIENT_CLOSED
        try:
            if route is None:
                response = error_response(HTTPStatus.NOT_FOUND, "the proxy has no such route")
            else:
                with self._metrics.open_requests.track_inprogress():
                    response = await self._forward(request, path)
            status = response.status
            return response
        finally:
            self._metrics.requests.labels(route or "other", status).inc()

    async def _forward(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        """Send a request upstream, and relay the response."""
        try:
            if (request.content_length or 0) > request.client_max_size:
                return _too_large(request)
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            return _too_large(request)
        except web.RequestPayloadError:
            return error_response(HTTPStatus.BAD_REQUEST, "the request's body cannot be decoded")
        with_ids = asking_for_ids(path, body) if self._upstream.is_vllm else None
        try:
            answer = await self._session.request(
                request.method,
                URL(self._upstream.server.url + path).with_query(request.query),
                headers=_passed_on(request.headers),
                data=with_ids or body or None,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, TimeoutError):
            return error_response(HTTPStatus.BAD_GATEWAY, "the server does not answer")
        except ValueError:
            return error_response(HTTPStatus.BAD_REQUEST, "the request cannot be forwarded")
        # Leaving this block early closes the connection, at which the server stops generating.
        async with answer:
            is_trained = request.method == "POST" and path in _TRAINED_ROUTES and answer.ok
            hider = IdHider() if with_ids and answer.ok else None
            return await self._relay(request, answer, hider, body if is_trained else None)

    async def _relay(
        self,
        request: web.BaseRequest,
        answer: aiohttp.ClientResponse,
        hider: IdHider | None,
        body_to_train: bytes | None,
    ) -> web.StreamResponse:
        """Stream the server's `answer` to the client, and then offer the exchange for training."""
        response = web.StreamResponse(status=answer.status, headers=_passed_on(answer.headers))
        pieces = []
        size = len(body_to_train or b"")
        try:
            await response.prepare(request)
            async for piece in answer.content.iter_any():
                size += len(piece)
                if body_to_train and size <= _MAX_EXCHANGE_BYTES:
                    pieces.append(piece)
                await response.write(hider.feed(piece) if hider else piece)
            await response.write_eof(hider.finish() if hider else b"")
        except (aiohttp.ClientError, ConnectionError):
            # The connection is lost or closed below, so only the metrics get these statuses.
            response = web.Response(status=_CLIENT_CLOSED)
            if request.transport and not request.transport.is_closing():
                response = web.Response(status=HTTPStatus.BAD_GATEWAY)
                _cut_off(request.transport, request.version)
        finally:
            # Also if the client has hung up, as some do at a stream's last line.
            if body_to_train and size > _MAX_EXCHANGE_BYTES:
                self._metrics.exchanges.labels("dropped").inc()
            elif body_to_train and pieces:
                self._on_exchange(body_to_train, b"".join(pieces))
        return response


def error_response(status: HTTPStatus, message: str) -> web.StreamResponse:
    """Return an error in a form that OpenAI's and Anthropic's clients both read."""
    error = {"type": status.name.lower(), "message": message}
    return web.json_response({"type": "error", "error": error}, status=status)


def _cut_off(transport: asyncio.Transport, version: aiohttp.HttpVersion) -> None:
    """End a connection so that its client cannot take half a reply for a whole one."""
    if version >= aiohttp.HttpVersion11:
        transport.close()  # The body then lacks its last chunk.
        return
    # In HTTP/1.0 a close is a body's proper end. Lingering for no time makes it a reset.
    no_lingering = struct.pack("ii", 1, 0)
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_lingering)
    transport.abort()


def _too_large(request: web.BaseRequest) -> web.StreamResponse:
    message = f"the body is larger than proxy.max_body_mib, {request.client_max_size:,} bytes"
    return error_response(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def _find_route(method: str, raw_path: str) -> str | None:
    """Return the forwarded route that a request is for, or None."""
    for route, pattern in _PATTERN_BY_ROUTE.items():
        if pattern.fullmatch(raw_path) and method in _METHODS_BY_ROUTE[route]:
            return route
    return None


def _passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [
        (name, value) for name, value in headers.items() if name.lower() not in _DROPPED_HEADERS
    ]
