//! The console's bounds. Every open tab asks for its page again and again, so none may grow with the cluster.

use std::time::Duration;

/// How long a browser waits for a page before it is told that the leader does not answer.
pub(super) const PAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the overview waits for datanodes to answer. A frozen one must not hold up the rest.
pub(super) const DATANODES_TIMEOUT: Duration = Duration::from_secs(2);
/// Rows on one page of a list.
pub(super) const PAGE_ROWS: usize = 50;
/// The oldest procedures of each state, among which trouble is looked for.
pub(super) const EXAMINED_PER_STATE: usize = 500;
/// The time that one bar of the chart covers, and the number of bars.
pub(super) const CHART_PERIOD_MS: u64 = 5_000;
pub(super) const CHART_PERIODS: u64 = 120;
/// Concerns of one kind on the overview.
pub(super) const MAX_CONCERNS: usize = 8;
/// Procedures in the graph of waits, and the waiters drawn behind any one of them.
pub(super) const MAX_DRAWN_PROCEDURES: usize = 60;
pub(super) const MAX_DRAWN_WAITERS: usize = 6;
/// The most that is shown of a procedure's SQL, dump or output.
pub(super) const MAX_SHOWN_BYTES: usize = 256 << 10;
/// The most SQL in a row of a list.
pub(super) const MAX_LISTED_SQL_CHARS: usize = 160;
/// Searches of the catalog that run at once.
pub(super) const MAX_SEARCHES: usize = 1;
/// The newest migrations, which a fleet's page sets its shards against.
pub(super) const CHARTED_MIGRATIONS: usize = 8;
