//! The metasrv DDL procedures and the state of a leader's term (internal).
