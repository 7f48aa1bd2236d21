"""What a call raises."""

from collections.abc import Iterable
from typing import cast

import grpc
from google.rpc import error_details_pb2, status_pb2
from metasrv.v1.procedure_pb2 import Procedure, ProcedureState


class Error(Exception):
    """`reason` is one of the stable words in docs/api.md, or empty."""

    reason = ""


class RefusedError(Error):
    """The server refused the call."""

    def __init__(self, cause: grpc.RpcError) -> None:
        super().__init__(cause.details())
        self.code = cause.code()
        info = error_details_pb2.ErrorInfo()
        if isinstance(details := trailer(cause, "grpc-status-details-bin"), bytes):
            any(detail.Unpack(info) for detail in status_pb2.Status.FromString(details).details)
        self.reason = info.reason


class UnavailableError(Error):
    """No leader answered in time. A change may yet run: send it again under `request_id`."""

    request_id = ""


class ProcedureError(Error):
    """A procedure ended, and is not done."""

    def __init__(self, procedure: Procedure) -> None:
        state = ProcedureState.Name(procedure.state).removeprefix("PROCEDURE_STATE_").lower()
        super().__init__(f"procedure {procedure.id} is {state}: {procedure.error}")
        self.procedure, self.reason = procedure, procedure.reason


def trailer(error: grpc.RpcError, key: str) -> str | bytes | None:
    return dict(cast(Iterable[tuple[str, str | bytes]], error.trailing_metadata() or ())).get(key)
