"""A client for metasrv. The messages and stubs of the whole API are in `metasrv.v1`."""

from metasrv.client import Client
from metasrv.connection import Tls
from metasrv.errors import Error, ProcedureError, RefusedError, UnavailableError

__all__ = ["Client", "Error", "ProcedureError", "RefusedError", "Tls", "UnavailableError"]
