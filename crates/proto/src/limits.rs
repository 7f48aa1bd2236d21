//! The sizes that both ends of a connection agree on.

/// The largest `ExecuteSql` request that a server accepts. A larger one gets `OUT_OF_RANGE`.
pub const MAX_SQL_REQUEST_BYTES: usize = 32 << 20;

/// The same for every other request. It is lower because typed messages grow many times over when they are decoded.
pub const MAX_REQUEST_BYTES: usize = 4 << 20;

/// The largest message that a client should be ready to decode, and a datanode to accept. Listings come in far smaller
/// pages; a dry run of a large file, or one very wide table, may need the room.
pub const MAX_MESSAGE_BYTES: usize = 128 << 20;

/// The longest status message. It travels percent-encoded in a header, and many clients allow 8 KiB for all headers.
pub const MAX_STATUS_MESSAGE_BYTES: usize = 1536;

/// The most values that one `ReserveSequenceValues` call may ask for.
pub const MAX_RESERVED_VALUES: u32 = 100_000;

/// Region ids from here up belong to `metasrv conformance`. No catalog gives them out.
pub const FIRST_TRIAL_REGION: u64 = 1 << 62;

/// The longest address: a host name, a colon and a port.
pub(crate) const MAX_ADDRESS_BYTES: usize = 253 + 6;

const _: () = assert!(MAX_SQL_REQUEST_BYTES <= MAX_MESSAGE_BYTES);
const _: () = assert!(3 * MAX_STATUS_MESSAGE_BYTES + MAX_STATUS_MESSAGE_BYTES * 4 / 3 < 7 << 10);
