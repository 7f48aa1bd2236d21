//! Every bound of the client, in one place.

use std::time::Duration;

/// How long a call looks for a leader, unless the caller says otherwise.
pub(crate) const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
/// The same, while no member has ever answered: the address is probably wrong.
pub(crate) const FIRST_CONTACT_PATIENCE: Duration = Duration::from_secs(5);

/// A server that is silent for this long during a call is pinged...
pub(crate) const SERVER_PING_INTERVAL: Duration = Duration::from_millis(500);
/// ...and counts as frozen if it does not answer within this time.
pub(crate) const SERVER_PING_TIMEOUT: Duration = Duration::from_millis(1_500);
/// How long one member may take to say whether it leads.
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a TCP connection may take to open.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The first pause before a repeat. Jitter makes each pause up to twice as long.
pub(crate) const MIN_BACKOFF: Duration = Duration::from_millis(2);
/// The longest pause while an election is expected, so that its winner is found at once.
pub(crate) const EAGER_BACKOFF: Duration = Duration::from_millis(20);
/// How many such short pauses come before the cluster counts as down: about ten seconds of them.
pub(crate) const EAGER_ATTEMPTS: usize = 350;
/// The longest pause after that.
pub(crate) const MAX_BACKOFF: Duration = Duration::from_millis(200);

/// A long wait is a series of calls of this length, each of which shows that the leader still answers.
pub(crate) const WAIT_SLICE: Duration = Duration::from_secs(5);
/// How many members that were learned from other members are remembered.
pub(crate) const MAX_LEARNED_MEMBERS: usize = 16;

/// Nobody takes over from a datanode, and a broken append cannot be sent again. So datanodes get longer than servers.
pub(crate) const NODE_PING_INTERVAL: Duration = Duration::from_secs(5);
pub(crate) const NODE_PING_TIMEOUT: Duration = Duration::from_secs(10);
/// How many regions are written at once.
pub(crate) const MAX_PARALLEL_REGIONS: usize = 16;
