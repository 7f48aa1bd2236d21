//! The settings that every connection pins, so that nothing depends on how the server, the database or the role is
//! configured.

use std::time::Duration;

use crate::limits::{KEEPALIVE_PERIOD, SILENCE_TIMEOUT};

/// A major version of PostgreSQL, such as 15.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

/// What differs between the uses of a session.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub lock_timeout: Duration,
    /// After this the server ends a transaction whose client has frozen, and frees its locks.
    pub idle_transaction_timeout: Duration,
    /// Set last, so that they win. No value may hold a quote or a backslash.
    pub settings: &'static [(&'static str, &'static str)],
}

const PINNED: [(&str, &str); 17] = [
    // How values are written and read.
    ("DateStyle", "ISO,MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("array_nulls", "on"),
    ("xmloption", "content"),
    // What statements mean.
    ("standard_conforming_strings", "on"),
    ("quote_all_identifiers", "off"),
    ("transform_null_equals", "off"),
    ("gin_fuzzy_search_limit", "0"),
    // Fails a query rather than let a policy hide rows from it.
    ("row_security", "off"),
    // What ends a statement, a transaction or the session.
    ("default_transaction_isolation", "read committed"),
    ("statement_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("exit_on_error", "off"),
];

/// Each with the first version that knows it.
const PINNED_SINCE: [(Version, (&str, &str)); 1] = [(Version(17), ("transaction_timeout", "0"))];

fn pinned(version: Version) -> impl Iterator<Item = (&'static str, &'static str)> {
    let known = PINNED_SINCE.into_iter().filter(move |(since, _)| *since <= version);
    PINNED.into_iter().chain(known.map(|(_, setting)| setting))
}

/// The statements that set a session up.
pub(crate) fn statements(version: Version, profile: &Profile) -> String {
    let set = |(name, value): (&str, &str)| format!("SELECT pg_catalog.set_config('{name}', '{value}', false);");
    let times = [
        ("lock_timeout", profile.lock_timeout),
        ("idle_in_transaction_session_timeout", profile.idle_transaction_timeout),
        // By default the server keeps the session of a machine that has vanished, and its locks, for over two hours.
        ("tcp_keepalives_idle", KEEPALIVE_PERIOD),
        ("tcp_keepalives_interval", KEEPALIVE_PERIOD),
        ("tcp_user_timeout", SILENCE_TIMEOUT),
    ];
    // A commit must be durable, and any level but `off` is. The level stays even if the server's is lowered later.
    let durable = "SELECT pg_catalog.set_config('synchronous_commit',
                       coalesce(nullif(pg_catalog.current_setting('synchronous_commit'), 'off'), 'on'), false);";
    let times = times.into_iter().map(|(name, time)| set((name, &format!("{}ms", time.as_millis()))));
    let own = profile.settings.iter().copied().map(set);
    pinned(version).map(set).chain(times).chain([durable.to_owned()]).chain(own).collect()
}

/// The same for a replication connection, which runs no SQL. `wal_sender_timeout` finds a reader that has vanished.
pub(crate) fn options(version: Version) -> String {
    let patient = [("lock_timeout", "0"), ("idle_in_transaction_session_timeout", "0")];
    pinned(version).chain(patient).map(|(name, value)| format!(" -c {name}={}", value.replace(' ', "\\ "))).collect()
}
