//! Why an actor cannot go on, and what to do about it.

use std::error::Error as _;

use metasrv_catalog::job::JobError;
use metasrv_catalog::region::{RegionError, RegionErrorKind};
use metasrv_types::postgres_message;
use snafu::Snafu;

use crate::regions::{RegionsError, RegionsErrorKind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, Snafu)]
#[snafu(display("{cause}. {fix}"))]
pub struct Error {
    pub kind: ErrorKind,
    pub cause: String,
    /// A sentence, which ends with the statement or command to run if there is one.
    pub fix: String,
    pub obstacle: Option<Obstacle>,
}

/// What keeps a reader from following its slot, however often it tries. A new slot and a snapshot get it past.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The slot does not continue what the regions hold.
    Gap,
    /// The source cannot decode or send a part of its log.
    Log,
    /// The table does not take a row, which may be in the log alone.
    Row,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// It may mend itself.
    Passing,
    /// A person must act.
    Refused,
    /// The actor is superseded, or what it works on is gone.
    Ended,
}

impl Error {
    pub fn passing(cause: impl Into<String>) -> Self {
        let fix = "It is retried; if it lasts, check that the server it names is up and can be reached";
        Self { kind: ErrorKind::Passing, cause: cause.into(), fix: fix.into(), obstacle: None }
    }

    pub fn refused(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Refused, cause: cause.into(), fix: fix.into(), obstacle: None }
    }

    pub fn ended(cause: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Ended, cause: cause.into(), fix: "Nothing need be done".into(), obstacle: None }
    }

    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: fix.into(), ..self }
    }

    /// The error as a log may keep it. Only the job's status, which is not stored, tells which row it is about.
    pub(crate) fn without_key(&self) -> Self {
        Self { cause: self.cause.split(KEY_INTRODUCTION).next().unwrap_or_default().to_owned(), ..self.clone() }
    }

    pub(crate) fn is_missing_database(&self) -> bool {
        self.fix == DATABASE_FIX
    }

    /// What PostgreSQL answered, by its SQLSTATE.
    pub(crate) fn of_postgres(code: &str, message: &str) -> Self {
        let cause = format!("PostgreSQL says: {}", postgres_message(code, message));
        match code {
            "55P03" | "55006" => Self::passing(cause)
                .with_fix("It is retried; if it lasts, end the session that is in the way (see pg_stat_activity)"),
            "53400" => Self::refused(cause, "Drop an unused replication slot, or raise max_replication_slots"),
            "3D000" => Self::refused(cause, DATABASE_FIX),
            "42501" => Self::refused(cause, "Grant the right to the user in the url"),
            _ => match code.get(..2) {
                Some("08" | "40" | "53" | "57") => Self::passing(cause),
                Some("28") => Self::refused(cause, LOGIN_FIX),
                _ => Self::refused(cause, "Mend it in PostgreSQL, whose log has the details"),
            },
        }
    }
}

const KEY_INTRODUCTION: &str = ", in the row with key (";

/// Ends a cause with the key of the row that it is about, where [`Error::without_key`] finds it.
pub(crate) fn with_key<'a>(cause: String, key: impl Iterator<Item = &'a str>) -> String {
    const SHOWN_CHARACTERS: usize = 64;
    let key: Vec<String> = key.map(|text| text.chars().take(SHOWN_CHARACTERS).collect()).collect();
    if key.is_empty() { cause } else { format!("{cause}{KEY_INTRODUCTION}{})", key.join(", ")) }
}

const DATABASE_FIX: &str = "Correct the database in the url";
pub(crate) const LOGIN_FIX: &str =
    "Check the user in the url, the file that password_secret names, and the server's pg_hba.conf";

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(answer) = error.as_db_error() {
            return Self::of_postgres(answer.code().code(), answer.message());
        }
        match error.source().map(ToString::to_string) {
            Some(reason) if reason == "password missing" => Self::refused(
                "PostgreSQL asks for a password",
                "Put it in a file in each datanode's --secrets-dir, and name that file with password_secret",
            ),
            Some(reason) => Self::passing(format!("PostgreSQL: {error}: {reason}")),
            None => Self::passing(format!("PostgreSQL: {error}")),
        }
    }
}

impl From<metasrv_pg::Error> for Error {
    fn from(error: metasrv_pg::Error) -> Self {
        match error {
            metasrv_pg::Error::Refused { cause, fix } => Self::refused(cause, fix),
            metasrv_pg::Error::Postgres { source } => source.into(),
            passing => Self::passing(passing.to_string()),
        }
    }
}

impl From<RegionsError> for Error {
    fn from(RegionsError { kind, message }: RegionsError) -> Self {
        match kind {
            RegionsErrorKind::Superseded | RegionsErrorKind::Gone => Self::ended(message),
            RegionsErrorKind::Retry | RegionsErrorKind::Gap => Self::passing(message),
            RegionsErrorKind::SchemaVersion => Self::passing(message)
                .with_fix("Wait for the procedure that alters the table. Run: metasrv procedure list"),
            RegionsErrorKind::OutboxFull => {
                Self::passing(message).with_fix("Mend or drop the sink that lags. Run: metasrv job list")
            }
            RegionsErrorKind::BadData => {
                let fix = "Alter the table so that it takes the row; the job then goes on by itself";
                Self { obstacle: Some(Obstacle::Row), ..Self::refused(message, fix) }
            }
        }
    }
}

impl From<Error> for JobError {
    fn from(Error { cause, fix, .. }: Error) -> Self {
        Self { cause, fix }
    }
}

impl From<Error> for RegionError {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::Passing => RegionErrorKind::Unavailable,
            ErrorKind::Refused => RegionErrorKind::BadData,
            ErrorKind::Ended => RegionErrorKind::Failed,
        };
        Self::new(kind, error.to_string())
    }
}
