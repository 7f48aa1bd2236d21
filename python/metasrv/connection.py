"""Channels to servers and datanodes, and the search for the leader. docs/api.md has the rules."""

import ipaddress
import time
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import grpc
from metasrv.errors import RefusedError, UnavailableError, trailer

RETRY_SECONDS = 0.1
PASSING = {getattr(grpc.StatusCode, name) for name in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "UNKNOWN")}
OPTIONS: list[tuple[str, int | str]] = [
    # Pings find a frozen leader.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 3000),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Tls:
    """PEM files. `server_name` is the name to expect in certificates, if not each address's own."""

    ca: str | Path
    cert: str | Path | None = None
    key: str | Path | None = None
    server_name: str | None = None


class Connection:
    def __init__(self, servers: list[str], tls: Tls | None, token: str | None, insecure: bool) -> None:
        if not servers:
            raise ValueError("give at least one server, as HOST:PORT")
        self._servers, self._tls, self._insecure = cycle(servers), tls, insecure
        self._channels: dict[str, grpc.Channel] = {}
        self._address = next(self._servers)
        self.metadata = (("authorization", f"Bearer {token.strip()}"),) if token else ()

    def channel(self, address: str) -> grpc.Channel:
        if address not in self._channels:
            self._channels[address] = self._open(address)
        return self._channels[address]

    def _open(self, address: str) -> grpc.Channel:
        if tls := self._tls:
            ca, key, cert = (Path(file).read_bytes() if file else None for file in (tls.ca, tls.key, tls.cert))
            name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
            return grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, key, cert), [*OPTIONS, *name])
        if self.metadata and not self._insecure and not is_loopback(address):
            raise ValueError(f"the token would go to {address} in clear text. Give tls, or insecure=True")
        return grpc.insecure_channel(address, OPTIONS)

    def leader(self) -> grpc.Channel:
        """The server that is most likely to lead."""
        return self.channel(self._address)

    def move_on(self, error: grpc.RpcError, deadline: float) -> None:
        """Chooses the next server to try, or raises if trying again cannot help."""
        if error.code() not in PASSING:
            raise RefusedError(error) from None
        self._address = str(trailer(error, "metasrv-leader") or next(self._servers))
        if time.monotonic() >= deadline:
            raise UnavailableError(f"no leader answered: {error.details()}") from None
        time.sleep(RETRY_SECONDS)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
