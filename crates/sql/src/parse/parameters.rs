//! The parameters that a file may `SET`. Each is followed, or cannot change a result, or is refused.
//!
//! A refusal here is never skipped, since the statements after it would then mean something else.

use metasrv_catalog::Settings;
use metasrv_types::{DEFAULT_SCHEMA, DateOrder, Zone};

use super::settings::boolean;
use super::words::fold;
use crate::error::excerpt;
use crate::limits::MAX_SEARCH_PATH_SCHEMAS;

/// Parameters that pg_dump and its like set, and that change nothing here.
#[rustfmt::skip]
const DUMPED: &[&str] = &[
    "check_function_bodies", "client_min_messages", "default_table_access_method", "default_tablespace",
    "default_with_oids", "escape_string_warning", "idle_in_transaction_session_timeout", "lock_timeout", "row_security",
    "statement_timeout", "transaction_timeout",
];

/// Parameters of PostgreSQL's resources, plans, logs and concurrency. A `*` stands for any start or end.
#[rustfmt::skip]
const OPERATIONAL: &[&str] = &[
    "*_buffers", "*_cost", "*_io_concurrency", "*_isolation", "*_limit", "*_mem", "*_timeout", "application_name",
    "backslash_quote", "commit_*", "constraint_exclusion", "debug_*", "default_statistics_target",
    "default_toast_compression", "default_transaction_deferrable", "effective_cache_size", "enable_*", "geqo*",
    "hash_mem_multiplier", "jit*", "lc_messages", "log_*", "max_parallel_*", "min_parallel_*", "password_encryption",
    "plan_cache_mode", "session_replication_role", "synchronize_seqscans", "synchronous_commit", "tcp_*",
    "temp_tablespaces", "track_*", "transaction_deferrable", "vacuum_*", "wal_*",
];

const ON: &[&str] = &["on"];
const OFF: &[&str] = &["off"];
const PLAIN_LOCALES: &[&str] = &["C", "POSIX", "C.UTF-8", "C.utf8", "en_US.UTF-8", "en_US.utf8"];

/// Parameters that change results, with the values that metasrv behaves by.
const FIXED: &[(&str, &[&str])] = &[
    ("array_nulls", ON),
    ("bytea_output", &["hex"]),
    ("default_transaction_read_only", OFF),
    ("extra_float_digits", &["1", "2", "3"]),
    ("intervalstyle", &["postgres"]),
    ("lc_monetary", PLAIN_LOCALES),
    ("lc_numeric", PLAIN_LOCALES),
    ("lc_time", PLAIN_LOCALES),
    ("quote_all_identifiers", OFF),
    ("timezone_abbreviations", &["Default"]),
    ("transaction_read_only", OFF),
    ("transform_null_equals", OFF),
    ("xmlbinary", &["base64"]),
    ("xmloption", &["content"]),
];

#[derive(Clone, Default)]
pub(crate) struct Parameters {
    /// `None` is `"$user", public`.
    search_path: Option<Vec<String>>,
    role: Option<String>,
    session_user: Option<String>,
    pub backslash_escapes: bool,
    /// The `client_encoding`, unless it leaves UTF-8 as it is.
    pub(super) other_encoding: Option<String>,
    /// Without the search path.
    dates: Settings,
}

/// Whether the file should be told that a parameter does nothing.
#[derive(PartialEq)]
pub(super) enum Heeded {
    Yes,
    No,
}

impl Parameters {
    /// The schemas of the search path that can hold an object.
    pub(super) fn schemas(&self) -> Vec<String> {
        let usual = ["$user".to_owned(), DEFAULT_SCHEMA.to_owned()];
        let named = self.search_path.as_deref().unwrap_or(&usual).iter().filter_map(|schema| match schema.as_str() {
            "" | "pg_catalog" | "pg_temp" => None,
            "$user" => self.role.as_ref().or(self.session_user.as_ref()),
            _ => Some(schema),
        });
        named.cloned().collect()
    }

    pub(super) fn settings(&self) -> Settings {
        let search_path = Some(self.schemas()).filter(|schemas| schemas.len() > 1).unwrap_or_default();
        Settings { search_path, ..self.dates.clone() }
    }

    /// As in PostgreSQL, it leaves the role alone.
    pub(super) fn reset_all(&mut self) {
        *self = Self { role: self.role.take(), session_user: self.session_user.take(), ..Self::default() };
    }

    /// `name` is in lower case, and `None` for the values restores the default.
    pub(super) fn set(&mut self, name: &str, values: Option<&[String]>) -> Result<Heeded, String> {
        let joined = values.map(|values| values.join(","));
        let value = joined.as_deref();
        let role = || value.filter(|role| *role != "none").map(|role| fold(role, Some('"')));
        match name {
            "search_path" => self.search_path = values.map(search_path).transpose()?,
            "role" => self.role = role(),
            "session_authorization" => (self.session_user, self.role) = (role(), None),
            "standard_conforming_strings" => {
                self.backslash_escapes =
                    !value.map_or(Some(true), boolean).ok_or(format!("{name} must be on or off"))?;
            }
            "client_encoding" => self.other_encoding = value.filter(|name| !keeps_utf8(name)).map(excerpt),
            "timezone" => self.dates.time_zone = value.map(time_zone).transpose()?.flatten(),
            "datestyle" => self.set_date_style(value.unwrap_or("iso, mdy"))?,
            _ => return value.map_or(Ok(Heeded::Yes), |value| check_other(name, value)),
        }
        Ok(Heeded::Yes)
    }

    /// It may give the style of output, the order of input, or both.
    fn set_date_style(&mut self, value: &str) -> Result<(), String> {
        let (mut order, mut implied_order) = (None, None);
        for word in value.to_ascii_lowercase().split(',').map(str::trim) {
            match word {
                "iso" => self.dates.prints_local_dates = false,
                "sql" | "postgres" => self.dates.prints_local_dates = true,
                "german" => (self.dates.prints_local_dates, implied_order) = (true, Some(DateOrder::Dmy)),
                "mdy" | "us" | "noneuro" | "noneuropean" => order = Some(DateOrder::Mdy),
                "dmy" | "euro" | "european" => order = Some(DateOrder::Dmy),
                "ymd" => order = Some(DateOrder::Ymd),
                _ => return Err("DateStyle takes ISO, SQL, Postgres or German, and MDY, DMY or YMD".to_owned()),
            }
        }
        self.dates.date_order = order.or(implied_order).unwrap_or(self.dates.date_order);
        Ok(())
    }
}

fn search_path(schemas: &[String]) -> Result<Vec<String>, String> {
    if schemas.len() > MAX_SEARCH_PATH_SCHEMAS {
        return Err(format!("the search path has more than {MAX_SEARCH_PATH_SCHEMAS} schemas: shorten it"));
    }
    if schemas.len() > 1 && schemas[0] == "pg_temp" {
        return Err("a search path that starts with pg_temp makes temporary tables, which metasrv lacks".to_owned());
    }
    Ok(schemas.iter().map(|schema| fold(schema, Some('"'))).collect())
}

/// `None` for UTC.
fn time_zone(value: &str) -> Result<Option<String>, String> {
    let unknown = || format!("cannot follow the time zone {}: write a name such as Europe/Berlin", excerpt(value));
    Ok(Some(Zone::name_of_setting(value).ok_or_else(unknown)?).filter(|name| name != "UTC"))
}

fn keeps_utf8(encoding: &str) -> bool {
    ["utf8", "unicode", "sqlascii"].contains(&&*encoding.to_ascii_lowercase().replace(['-', '_'], ""))
}

fn check_other(name: &str, value: &str) -> Result<Heeded, String> {
    let fits = |pattern: &&str| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(end), _) => name.ends_with(end),
        (_, Some(start)) => name.starts_with(start),
        _ => name == *pattern,
    };
    let is_alike = |known: &&str| {
        known.eq_ignore_ascii_case(value) || (["on", "off"].contains(known) && boolean(known) == boolean(value))
    };
    match FIXED.iter().find(|(fixed, _)| *fixed == name) {
        Some((_, values)) if values.iter().any(is_alike) => Ok(Heeded::Yes),
        Some((_, values)) => Err(format!(
            "{name} changes what statements mean, and metasrv reads them only with {name} = {}: remove this, and \
             rewrite what rests on it",
            values[0]
        )),
        None if DUMPED.contains(&name) => Ok(Heeded::Yes),
        // A name with a dot belongs to an extension or an application.
        None if name.contains('.') || OPERATIONAL.iter().any(fits) => Ok(Heeded::No),
        None => Err(format!("{name} is no parameter that metasrv can follow or safely ignore: remove it")),
    }
}
