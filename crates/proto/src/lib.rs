//! The metasrv gRPC protocol.
