//! A metasrv client that finds the leader, retries safely and routes rows.
