//! Why work on one region failed, and the words that both engines use for rows that do not fit.

use std::fmt;

use metasrv_catalog::region::{RegionCheck, RegionError, RegionErrorKind};
use metasrv_stream::regions::{RegionsError, RegionsErrorKind};
use metasrv_types::{RegionId, RowError};

pub(crate) type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub(crate) enum Fault {
    Misfit(Misfit),
    /// The caller's route or schema is out of date.
    Stale(String),
    /// A refusal by the admission rule, which is already fully worded.
    Rule(RegionError),
    /// A refusal by the rules of state tables.
    Stream(RegionsError),
    /// The engine is out of disk space. That refuses a `Prepare`, and any other call waits for space.
    Full(String),
    Engine(RegionErrorKind, String),
}

/// A row that a schema refuses.
#[derive(Clone, Debug)]
pub(crate) struct Misfit {
    /// Its position among the rows being written.
    pub row: usize,
    /// The position of the change's step that refuses it.
    pub step: Option<u32>,
    pub column: Option<String>,
    pub reason: String,
}

impl Fault {
    pub fn failed(message: impl ToString) -> Self {
        Self::Engine(RegionErrorKind::Failed, message.to_string())
    }

    pub fn busy(message: impl ToString) -> Self {
        Self::Engine(RegionErrorKind::Busy, message.to_string())
    }

    pub fn unavailable(message: impl ToString) -> Self {
        Self::Engine(RegionErrorKind::Unavailable, message.to_string())
    }

    pub fn misfit(column: Option<&str>, reason: impl ToString) -> Self {
        Self::Misfit(Misfit { row: 0, step: None, column: column.map(str::to_owned), reason: reason.to_string() })
    }

    pub fn null(column: &str) -> Self {
        Self::misfit(Some(column), "null value violates NOT NULL")
    }

    /// `column` is the key's first.
    pub fn duplicate(key: &str, column: Option<&str>) -> Self {
        Self::misfit(column, format!("duplicate key value violates unique constraint \"{key}\""))
    }

    pub fn violated_check(check: &RegionCheck) -> Self {
        let only = if let [name] = check.expr.columns()[..] { Some(name) } else { None };
        Self::misfit(only, format!("a row violates check constraint \"{}\"", check.name))
    }

    /// The engine does not hold what the manifest says.
    pub fn drifted(difference: impl fmt::Display) -> Self {
        Self::failed(format!("{difference}. Run `metasrv verify`, then `metasrv repair` on the table"))
    }

    pub fn at_row(self, row: usize) -> Self {
        match self {
            Self::Misfit(misfit) => Self::Misfit(Misfit { row, ..misfit }),
            other => other,
        }
    }

    pub fn at_step(self, step: usize) -> Self {
        match self {
            Self::Misfit(misfit) => Self::Misfit(Misfit { step: step.try_into().ok(), ..misfit }),
            other => other,
        }
    }

    /// Says that it is a prepared change, not the current schema, that refuses a row.
    pub fn under_change(self) -> Self {
        match self {
            Self::Misfit(misfit) => {
                let reason = format!("{}, under a change of the table that is in progress", misfit.reason);
                Self::Misfit(Misfit { reason, ..misfit })
            }
            other => other,
        }
    }

    /// Rows that do not fit are no user's error when it is a repair that meets them.
    pub fn while_mending(self) -> Self {
        match self {
            Self::Misfit(_) => Self::failed(format!("cannot be mended without losing data: {self}")),
            other => other,
        }
    }

    pub fn kind(&self) -> RegionErrorKind {
        match self {
            Self::Misfit(_) => RegionErrorKind::BadData,
            Self::Stale(_) => RegionErrorKind::Failed,
            Self::Rule(error) => error.kind,
            Self::Stream(error) => match error.kind {
                RegionsErrorKind::Retry | RegionsErrorKind::OutboxFull => RegionErrorKind::Busy,
                _ => RegionErrorKind::Failed,
            },
            Self::Full(_) => RegionErrorKind::Unavailable,
            Self::Engine(kind, _) => *kind,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.kind() == RegionErrorKind::Busy
    }

    /// Whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind(), RegionErrorKind::Busy | RegionErrorKind::Unavailable)
    }

    pub fn in_region(self, region: RegionId) -> RegionError {
        let step = if let Self::Misfit(misfit) = &self { misfit.step } else { None };
        match self {
            Self::Rule(error) => error,
            other => RegionError { kind: other.kind(), message: format!("region {region}: {other}"), step },
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Misfit(Misfit { column: Some(column), reason, .. }) => write!(f, "column \"{column}\": {reason}"),
            Self::Misfit(Misfit { reason, .. })
            | Self::Stale(reason)
            | Self::Full(reason)
            | Self::Engine(_, reason) => f.write_str(reason),
            Self::Rule(error) => error.fmt(f),
            Self::Stream(error) => error.fmt(f),
        }
    }
}

impl From<RegionError> for Fault {
    fn from(error: RegionError) -> Self {
        Self::Rule(error)
    }
}

impl From<RegionsError> for Fault {
    fn from(error: RegionsError) -> Self {
        Self::Stream(error)
    }
}

impl From<RowError> for Fault {
    fn from(error: RowError) -> Self {
        Self::misfit(error.column.as_deref(), error.reason)
    }
}

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        Self::failed(format!("unreadable manifest entry: {error}"))
    }
}

impl From<tokio::task::JoinError> for Fault {
    fn from(error: tokio::task::JoinError) -> Self {
        if error.is_panic() { Self::failed(error) } else { Self::unavailable("the node is stopping") }
    }
}
