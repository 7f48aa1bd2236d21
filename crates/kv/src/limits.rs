//! Sizes and times. The sizes are those that stock etcd admits, and hold on every back end so that all behave alike.

use std::time::Duration;

/// The most keys in one [`WriteBatch`](crate::WriteBatch), whatever the sizes of their values.
pub const MAX_WRITE_KEYS: usize = 120;
/// The most bytes of values in one [`WriteBatch`](crate::WriteBatch).
pub const MAX_WRITE_BYTES: usize = 160 << 20;
/// The longest key.
pub const MAX_KEY_BYTES: usize = 4096;

/// etcd admits 128, and the sequence number takes one.
pub(crate) const TRANSACTION_OPS: usize = 127;
/// Of keys and values. etcd admits 1.5 MiB, which also has to hold the key prefix and the framing.
pub(crate) const TRANSACTION_BYTES: usize = 1280 << 10;
/// Longer values are stored in parts. etcd limits a reply by keys alone, so this is what bounds its bytes.
pub(crate) const INLINE_VALUE_BYTES: usize = 64 << 10;
/// Part of the stored format: a value's length tells how many parts it has.
pub(crate) const PART_BYTES: usize = 512 << 10;
/// No pointer to a value in parts is longer.
pub(crate) const POINTER_BYTES: usize = 96;

pub(crate) const FIRST_PAGE_KEYS: usize = 256;
pub(crate) const MAX_PAGE_KEYS: usize = 4096;
/// The size that pages aim for.
pub(crate) const PAGE_BYTES: usize = 4 << 20;

pub(crate) const DEFAULT_LEASE_TTL: Duration = Duration::from_secs(3);
pub(crate) const MIN_LEASE_TTL: Duration = Duration::from_millis(100);
pub(crate) const MAX_LEASE_TTL: Duration = Duration::from_secs(24 * 3600);
pub(crate) const RENEWALS_PER_TTL: u32 = 6;
/// After this long a call to a back end has an unknown outcome.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long one call waits for the leader key to become free.
pub(crate) const VACANCY_WAIT: Duration = Duration::from_secs(3);
pub(crate) const FIRST_RETRY_DELAY: Duration = Duration::from_millis(10);
pub(crate) const MAX_RETRY_DELAY: Duration = Duration::from_millis(250);
/// How long a second server waits for the first to let go of a SQLite file.
pub(crate) const FILE_LOCK_WAIT: Duration = Duration::from_secs(1);
/// A lasting failure is logged this often.
pub(crate) const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// How long opening a store waits to learn of a wrong password or format.
pub(crate) const OPEN_WAIT: Duration = Duration::from_secs(2);

pub(crate) mod postgres {
    use std::time::Duration;

    /// So much of a key is indexed as it is, since an entry of a B-tree holds about 2,700 bytes.
    pub const HEAD_BYTES: usize = 2000;
    /// Reads at once. Commits and renewals never wait for a connection.
    pub const READS: usize = 4;
    pub const IDLE_CONNECTIONS: usize = 8;
    /// How often a follower looks whether the leader key is free.
    pub const VACANCY_POLL: Duration = Duration::from_millis(50);
    /// A snapshot that nobody reads for this long is given up, so that it does not hold vacuum back.
    pub const SNAPSHOT_IDLE: Duration = Duration::from_secs(300);
}

#[cfg(feature = "etcd")]
pub(crate) mod etcd {
    use std::time::Duration;

    pub const KEY_PREFIX_BYTES: usize = 256;
    /// A longer reply is not read, and is asked for again with fewer keys.
    pub const REPLY_BYTES: usize = 16 << 20;
    pub(crate) use super::OPEN_WAIT;
    pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
    /// etcd closes a connection that pings more often than every 5 seconds.
    pub const PING_INTERVAL: Duration = Duration::from_secs(6);
    pub const PING_TIMEOUT: Duration = Duration::from_secs(4);
    /// How long a member may be silent before the next is asked as well.
    pub const NEXT_MEMBER_DELAY: Duration = Duration::from_millis(300);
    /// How long all may be silent before they are asked again. etcd drops requests while it changes its own leader, and
    /// says so only after 7 seconds.
    pub const NEXT_ROUND_DELAY: Duration = Duration::from_secs(1);

    const _: () = assert!(super::TRANSACTION_BYTES + 140 * (KEY_PREFIX_BYTES + 64) <= 1536 << 10);
}

const _: () = {
    assert!(MAX_WRITE_KEYS <= TRANSACTION_OPS);
    assert!(MAX_WRITE_KEYS * (MAX_KEY_BYTES + 16 + POINTER_BYTES) <= TRANSACTION_BYTES);
    assert!(PART_BYTES + POINTER_BYTES <= TRANSACTION_BYTES);
};
