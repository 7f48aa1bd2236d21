//! The metasrv datanode and its region engines (internal).
