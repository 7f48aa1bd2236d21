//! The metasrv server: election loop and gRPC services (internal).
