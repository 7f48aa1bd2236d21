//! The server's fixed sizes and times. Those that clients must know are in `metasrv_proto::limits`.

use std::time::Duration;

pub(crate) const DEFAULT_LEASE_TTL: Duration = Duration::from_secs(3);
/// How long a server that resigned leaves the election to others, which is also how long a lone one is without a leader.
pub(crate) const STAND_BACK: Duration = Duration::from_millis(300);
/// How long a request waits for a leader to be elected and to load the catalog.
pub(crate) const TAKEOVER_WAIT: Duration = Duration::from_secs(1);
/// A follower asks the store who leads at most this often, however many requests it gets.
pub(crate) const LEADER_LOOKUP_INTERVAL: Duration = Duration::from_millis(20);
/// How long the leader holds a follower's call, and how long the follower waits after one that failed.
pub(crate) const FOLLOW_HOLD: Duration = Duration::from_millis(500);
pub(crate) const FOLLOW_RETRY: Duration = Duration::from_millis(200);
/// After this long without an answer, a follower asks the store again who leads.
pub(crate) const FOLLOW_TIMEOUT: Duration = Duration::from_secs(2);
/// A dying process may close its connections before its listener, so a call that broke is tried a few more times.
pub(crate) const FOLLOW_RECHECKS: usize = 5;
pub(crate) const FOLLOW_RECHECK_PAUSE: Duration = Duration::from_millis(5);
/// The changes of this long go to a follower together.
pub(crate) const FOLLOW_CATALOG_PAUSE: Duration = Duration::from_millis(20);
/// How long clients get to close their connections at shutdown.
pub(crate) const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

/// A client that answers no ping for this long loses its connection, and its watches with it.
pub(crate) const CLIENT_PING_INTERVAL: Duration = Duration::from_secs(60);
/// Calls and streams on one connection. A client queues the rest.
pub(crate) const MAX_CALLS_PER_CONNECTION: u32 = 4096;

/// Longer requests are parsed and checked off the async threads, where they would delay the lease's renewal.
pub(crate) const INLINE_REQUEST_BYTES: usize = 8 << 10;
/// How many such jobs, dumps included, run at once. Each may take a core and hundreds of megabytes.
pub(crate) const MAX_HEAVY_JOBS: usize = 2;
/// A job that has waited this long, as for a source, gives up its turn. So many may, since each keeps a thread.
pub(crate) const HEAVY_PATIENCE: Duration = Duration::from_millis(100);
pub(crate) const MAX_IDLE_HEAVY_JOBS: usize = 64;
/// The requests that wait for a turn or have one, in all. Each counts as at least the size below, which bounds their number.
pub(crate) const HEAVY_QUEUE_BYTES: usize = 512 << 20;
pub(crate) const LEAST_QUEUED_BYTES: usize = 64 << 10;

/// The size that the messages of a stream aim for, well under the 4 MiB that gRPC clients accept by default.
pub(crate) const PAGE_BYTES: usize = 256 << 10;
/// The same for a page that costs a call of its own.
pub(crate) const MAX_UNARY_PAGE_BYTES: usize = 2 << 20;
/// Messages of one stream that wait for a slow client.
pub(crate) const STREAM_BUFFER_MESSAGES: usize = 4;
pub(crate) const DEFAULT_PAGE_PROCEDURES: usize = 100;
pub(crate) const MAX_PAGE_PROCEDURES: usize = 1000;
pub(crate) const MAX_FILE_NAME_BYTES: usize = 4096;
/// The problems that an error status spells out.
pub(crate) const MAX_STATUS_PROBLEMS: usize = 5;

/// The jobs that one metric names.
pub(crate) const MAX_NAMED_JOBS: usize = 50;

/// The bounds on a leader's streaming calls.
#[derive(Clone, Copy, Debug)]
pub struct StreamLimits {
    /// Watches of the catalog and of procedures, together.
    pub max_watchers: usize,
    /// A stream is cut off once its client has taken no message for this long.
    pub stall_timeout: Duration,
}

impl Default for StreamLimits {
    fn default() -> Self {
        Self { max_watchers: 10_000, stall_timeout: Duration::from_secs(60) }
    }
}

pub(crate) const NODE_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// With calls in flight, a frozen node is noticed within the sum of these two.
pub(crate) const NODE_PING_INTERVAL: Duration = Duration::from_secs(1);
pub(crate) const NODE_PING_TIMEOUT: Duration = Duration::from_secs(3);
/// A connection that is unused for this long is closed when the next one is made.
pub(crate) const NODE_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long calls to a node gather behind a batch that is slow to end.
pub(crate) const BATCH_PATIENCE: Duration = Duration::from_millis(20);
pub(crate) const MAX_BATCH_CALLS: usize = 512;
/// A batch takes no further call once it is this large.
pub(crate) const BATCH_BYTES: usize = 1 << 20;

/// The JSON that `procedure submit` takes. It is parsed on the task of its call.
pub(crate) const MAX_INPUT_BYTES: usize = 1 << 20;
