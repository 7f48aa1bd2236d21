//! Copying the store to a file, and a file into an empty store. What a leader then does is in [`crate::restore`].

mod file;
mod import;

use std::io::BufRead;

use metasrv_kv::Pages;
use serde::Serialize;
use snafu::Snafu;

pub use self::file::BACKUP_SIGNATURE;
use self::file::{Header, Reader, Writer};
pub use self::import::restore_backup;
pub(crate) use self::import::restore_in_place_if_due;
use crate::state::{TermState, restored};
use crate::{Error, Result};

/// Why a file was not read, or a store not filled.
#[derive(Debug, Snafu)]
pub enum BackupError {
    /// Nothing was written.
    #[snafu(display("{reason}"))]
    File { reason: String },
    /// Nothing was written.
    #[snafu(display("{reason}"))]
    Store { reason: String },
    /// No server serves what was written.
    #[snafu(display("{reason}. Run the restore again"))]
    Interrupted { reason: String },
}

/// What a backup file holds.
#[derive(Clone, Debug, Serialize)]
pub struct BackupSummary {
    pub cluster_id: String,
    pub taken_ms: u64,
    pub tables: u64,
    pub keys: u64,
}

/// Reads a backup file to its end, and refuses one that could not be restored.
pub fn check_backup(file: impl BufRead) -> Result<BackupSummary, BackupError> {
    let (mut reader, Header { cluster_id, taken_ms, .. }) = Reader::open(file)?;
    let mut summary = BackupSummary { cluster_id, taken_ms, tables: 0, keys: 0 };
    let mut verdict = Err("it holds no catalog".to_owned());
    while let Some((key, value)) = reader.next_entry()? {
        summary.keys += 1;
        summary.tables += u64::from(restored::is_table(&key, &value));
        if let Some(checked) = restored::check_format(&key, &value) {
            verdict = checked.map_err(|error| error.to_string());
        }
    }
    verdict.map(|()| summary).map_err(|reason| BackupError::File { reason })
}

/// A backup file in the making. It shows one moment of the store, and holds up no commit.
pub struct Backup {
    pages: Pages,
    /// `None` at the end.
    writer: Option<Writer>,
}

impl Backup {
    pub(crate) fn new(state: &TermState) -> Self {
        let taken_ms = state.now_micros().unsigned_abs() / 1_000;
        let header = Header { cluster_id: state.cluster_id.clone(), term: state.term.number(), taken_ms };
        Self { pages: state.term.pages(""), writer: Some(Writer::new(&header)) }
    }

    /// The next few megabytes, or `None` at the end. After [`Error::TermEnded`], start another backup.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let Some(mut writer) = self.writer.take() else { return Ok(None) };
        let page = self.pages.next().await?;
        if !self.pages.is_one_moment() {
            let message = "etcd compacted the moment that the backup was reading. Try again, or have etcd keep more";
            return Err(Error::refused(metasrv_plan::PlanErrorKind::InUse, message));
        }
        let Some(page) = page else { return Ok(Some(writer.finish())) };
        page.iter().for_each(|(key, value)| writer.push(key, value));
        Ok(Some(self.writer.insert(writer).take()))
    }
}
