//! One region's SQLite file, and the copy of its manifest entry that commits with its contents.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use metasrv_catalog::region::RegionEntry;
use metasrv_types::RegionId;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, TransactionBehavior};

use super::{FORMAT, logical};
use crate::engine::check_format;
use crate::fault::{Fault, Result};
use crate::limits::{SQLITE_KEPT_LOG_BYTES, SQLITE_LOCK_TIMEOUT};

pub(super) const ENTRY_TABLE: &str = "_metasrv_entry";

/// Where a file counts its synced commits. The field is in SQLite's header, so it needs no table of its own.
const WRITES: &str = "application_id";

pub(super) struct RegionFile {
    pub connection: Connection,
    /// The count of its synced commits, as last read or written. It wraps around.
    pub writes: i32,
    /// Device and inode, by which a file that was deleted or replaced while open is noticed.
    identity: (u64, u64),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Durability {
    Synced,
    /// A power cut may lose the last commits, but cannot damage the file.
    Unsynced,
}

impl RegionFile {
    pub fn open(path: &Path) -> Result<Self> {
        if !path.is_file() {
            return Err(Fault::failed("it is not a regular file"));
        }
        let identity = identity(path)?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags)?;
        connection.busy_timeout(SQLITE_LOCK_TIMEOUT)?;
        // Otherwise the quoted name of a missing column reads as a string.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DDL, false)?;
        check_format(connection.pragma_query_value(None, "user_version", |row| row.get(0))?, FORMAT)?;
        connection.pragma_update(None, "journal_mode", "wal")?;
        connection.pragma_update(None, "journal_size_limit", SQLITE_KEPT_LOG_BYTES)?;
        Ok(Self { connection, writes: 0, identity })
    }

    pub fn is_at(&self, path: &Path) -> bool {
        identity(path).is_ok_and(|found| found == self.identity)
    }

    pub fn read_writes(&mut self) -> Result<i32> {
        self.writes = self.connection.pragma_query_value(None, WRITES, |row| row.get(0))?;
        Ok(self.writes)
    }

    /// Has the file that is to take its place count on from its own count.
    pub fn pass_writes_to(&self, successor: &Connection) -> Result<()> {
        Ok(successor.pragma_update(None, WRITES, self.writes)?)
    }

    /// Reads every page, and returns the first thing that is wrong.
    pub fn find_damage(&self) -> Result<Option<String>> {
        match self.connection.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0)) {
            Ok(verdict) => Ok(verdict.lines().last().filter(|line| *line != "ok").map(str::to_owned)),
            Err(error) if is_corrupt(&error) => Ok(Some(error.to_string())),
            Err(error) => Err(error.into()),
        }
    }

    /// Whether its first transaction never committed.
    pub fn is_blank(&self) -> Result<bool> {
        Ok(!self.connection.prepare_cached("SELECT 1 FROM sqlite_schema")?.exists([])?)
    }

    /// The entry as of the last change to the file.
    pub fn entry(&self, region: RegionId) -> Result<Option<RegionEntry>> {
        if !has_table(&self.connection, ENTRY_TABLE)? {
            return Ok(None);
        }
        let mut select = self.connection.prepare_cached(&format!("SELECT region, entry FROM {ENTRY_TABLE}"))?;
        match select.query_row([], |row| Ok((row.get::<_, String>(0)?, row.get::<_, String>(1)?))).optional()? {
            Some((owner, entry)) if owner == region.to_string() => Ok(Some(serde_json::from_str(&entry)?)),
            Some((owner, _)) => Err(Fault::failed(format!("it is the file of region {owner}"))),
            None => Ok(None),
        }
    }

    /// Runs `work` in a transaction.
    pub fn write<T>(&mut self, durability: Durability, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let level = if durability == Durability::Synced { "full" } else { "normal" };
        self.connection.pragma_update(None, "synchronous", level)?;
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let value = work(&transaction)?;
        let mut writes = self.writes;
        if durability == Durability::Synced {
            writes = transaction.pragma_query_value(None, WRITES, |row| row.get::<_, i32>(0))?.wrapping_add(1);
            transaction.pragma_update(None, WRITES, writes)?;
        }
        transaction.commit()?;
        self.writes = writes;
        Ok(value)
    }

    /// Commits `work` and the entry that describes its result, both or neither.
    pub fn change<T>(
        &mut self,
        region: RegionId,
        entry: &RegionEntry,
        work: impl FnOnce(&Connection) -> Result<T>,
    ) -> Result<T> {
        self.write(Durability::Synced, |connection| {
            let value = work(connection)?;
            connection.pragma_update(None, "user_version", FORMAT)?;
            if entry.host.is_some() {
                return logical::store_entry(connection, region, entry).map(|()| value);
            }
            connection.execute_batch(&format!(
                "CREATE TABLE IF NOT EXISTS {ENTRY_TABLE} (region TEXT NOT NULL, entry TEXT NOT NULL);
                 DELETE FROM {ENTRY_TABLE}"
            ))?;
            let row = (region.to_string(), serde_json::to_string(entry)?);
            connection.execute(&format!("INSERT INTO {ENTRY_TABLE} VALUES (?, ?)"), row)?;
            Ok(value)
        })
    }
}

pub(super) fn is_corrupt(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

pub(super) fn has_table(connection: &Connection, name: &str) -> Result<bool> {
    // `sqlite_schema` has no index, and a file may hold thousands of logical tables.
    Ok(connection.prepare_cached("SELECT 1 FROM pragma_table_info(?)")?.exists([name])?)
}

/// Runs `work` inside the open transaction, and takes back all that it did.
pub(super) fn rehearse(connection: &Connection, work: impl FnOnce() -> Result<()>) -> Result<()> {
    connection.execute_batch("SAVEPOINT rehearsal")?;
    let result = work();
    let undone = connection.execute_batch("ROLLBACK TO rehearsal; RELEASE rehearsal");
    result.and(undone.map_err(Fault::from))
}

pub(super) fn identity(path: &Path) -> Result<(u64, u64)> {
    let metadata = path.metadata()?;
    Ok((metadata.dev(), metadata.ino()))
}
