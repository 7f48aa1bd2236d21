//! SQL text to metasrv tasks, and the catalog back to SQL (internal).
