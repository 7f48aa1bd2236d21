//! What an operator can adjust.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Options {
    /// Attempts, back-off, step time-out, history and queue bounds; also the clock and the seed.
    pub procedures: metasrv_procedure::Options,
    /// A node that sends no heartbeat for this long gets no new regions.
    pub node_timeout: Duration,
    /// The time-out of a step that may read or rewrite every row of a table.
    pub rewrite_timeout: Duration,
    /// How long a dropped table can be brought back. With zero, it goes at once.
    pub keep_dropped: Duration,
    pub extensions: crate::Extensions,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            procedures: metasrv_procedure::Options::default(),
            node_timeout: Duration::from_secs(4),
            rewrite_timeout: Duration::from_secs(6 * 60 * 60),
            keep_dropped: Duration::from_secs(24 * 60 * 60),
            extensions: crate::Extensions::default(),
        }
    }
}
