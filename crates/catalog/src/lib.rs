//! The metasrv catalog model and its planner (internal).
