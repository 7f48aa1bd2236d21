"""Calls to whichever server leads. docs/api.md has the rules."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

import grpc

T = TypeVar("T")

CALL_SECONDS = 10.0
RETRY_SECONDS = 0.1
PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Leader:
    def __init__(self, servers: str) -> None:
        self._servers = [server.strip() for server in servers.split(",")]
        self._address = self._servers[0]

    def call(self, send: Callable[[grpc.Channel], T], patience: float = 30.0) -> T:
        """Runs `send` until the leader answers, so `send` must be safe to repeat."""
        deadline = time.monotonic() + patience
        while True:
            try:
                with grpc.insecure_channel(self._address) as channel:
                    return send(channel)
            except grpc.RpcError as error:
                if error.code() not in PASSING:
                    raise
                metadata = dict(cast(Iterable[tuple[str, str]], error.trailing_metadata() or ()))
                self._servers.append(self._servers.pop(0))
                self._address = metadata.get("metasrv-leader") or self._servers[0]
                if time.monotonic() >= deadline:
                    raise
                time.sleep(RETRY_SECONDS)
