//! Disk space: refuses work that would fill the disk, and sets some aside for the work that must not fail.
//!
//! Apply, Undo and Drop append to logs, even where they free space in the end. So the node keeps a file of no use but
//! its size, and deletes it when one of them finds the disk full. It then takes no rows until it has the file again.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use metasrv_catalog::region::RegionChange;
use metasrv_types::Value;
use parking_lot::Mutex;
use rusqlite::Connection;
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;

use super::layout;
use crate::fault::{Fault, Result};
use crate::limits::{SQLITE_KEPT_LOG_BYTES, SQLITE_MIN_FREE_BYTES, SQLITE_RESERVE_BYTES};

pub(super) const DISK_FULL: &str = concat!("the datanode's disk is full. ", crate::space::way_to_space!());

/// A page in the log, with its header.
const FRAME_BYTES: u64 = 4096 + 24;

pub(super) struct Reserve {
    folder: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_held: bool,
    /// How many requests are using the space.
    spenders: usize,
}

/// Keeps the reserve's space from being set aside again.
pub(super) struct Spending<'a>(&'a Reserve);

impl Reserve {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, state: Mutex::default() }
    }

    /// A disk that cannot be examined is not taken for full.
    pub fn free_bytes(&self) -> u64 {
        statvfs(&self.folder).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Whether the space that a log keeps would be missed.
    pub fn is_low(&self) -> bool {
        self.free_bytes() < SQLITE_RESERVE_BYTES + SQLITE_KEPT_LOG_BYTES.cast_unsigned()
    }

    /// Comes before work that adds data.
    pub fn hold(&self) -> Result<()> {
        let mut state = self.state.lock();
        if !state.is_held {
            let held = self.path().metadata().map_or(0, |file| file.len());
            if state.spenders > 0
                || self.free_bytes().saturating_add(held) < SQLITE_RESERVE_BYTES + SQLITE_MIN_FREE_BYTES
            {
                return Err(Fault::busy(DISK_FULL));
            }
            set_aside(&self.path(), SQLITE_RESERVE_BYTES)?;
            state.is_held = true;
        }
        Ok(())
    }

    /// Whether a change may be staged.
    pub fn has_room(&self) -> bool {
        !self.hold().is_err_and(|fault| fault.is_busy()) && self.free_bytes() >= SQLITE_MIN_FREE_BYTES
    }

    /// Comes before work that must succeed on a full disk, which keeps the result until it is done.
    pub fn spend_if_short(&self) -> Option<Spending<'_>> {
        if self.free_bytes() >= SQLITE_MIN_FREE_BYTES {
            return None;
        }
        let mut state = self.state.lock();
        give_back(&self.path());
        *state = State { is_held: false, spenders: state.spenders + 1 };
        Some(Spending(self))
    }

    fn path(&self) -> PathBuf {
        self.folder.join("reserve")
    }
}

impl Drop for Spending<'_> {
    fn drop(&mut self) {
        self.0.state.lock().spenders -= 1;
    }
}

/// Makes a file that takes up this much of the disk.
pub(super) fn set_aside(path: &Path, bytes: u64) -> Result<()> {
    let allocate = || {
        let mut file = File::options().create(true).write(true).truncate(false).open(path)?;
        match fallocate(&file, FallocateFlags::empty(), 0, bytes) {
            Err(Errno::NOTSUP) => io::copy(&mut io::repeat(0).take(bytes), &mut file).map(drop),
            allocated => Ok(allocated?),
        }
    };
    allocate().map_err(|error| {
        give_back(path);
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Fault::busy(DISK_FULL),
            _ => Fault::unavailable(format!("{}: {error}", path.display())),
        }
    })
}

pub(super) fn give_back(path: &Path) {
    if let Err(error) = fs::remove_file(path)
        && error.kind() != ErrorKind::NotFound
    {
        tracing::warn!("cannot delete {}: {error}", path.display());
    }
}

/// How a region's file is filled.
pub(super) struct Usage {
    pub used_bytes: u64,
    /// Pages that were freed, which SQLite uses again before it grows the file.
    spare_bytes: u64,
}

impl Usage {
    pub fn read(connection: &Connection) -> Result<Self> {
        let number = |pragma| connection.pragma_query_value(None, pragma, |row| row.get(0)).map(i64::cast_unsigned);
        let (page_bytes, pages, spare) = (number("page_size")?, number("page_count")?, number("freelist_count")?);
        Ok(Self { used_bytes: (pages - spare) * page_bytes, spare_bytes: spare * page_bytes })
    }

    /// A file never shrinks, so staging that ran until the disk was full would leave it full. This refuses it as soon
    /// as the rows so far show that the rest will not fit.
    pub fn check_forecast(&self, staged_bytes: u64, rows_done: u64, rows_left: u64, free_bytes: u64) -> Result<()> {
        // A few pages say little, and the first rows may be far larger than the rest.
        let sample = if staged_bytes < SQLITE_MIN_FREE_BYTES / 4 { 0 } else { staged_bytes };
        let needed = (sample.saturating_mul(rows_left) / rows_done.max(1)).min(self.used_bytes);
        let available = free_bytes.saturating_add(self.spare_bytes).saturating_sub(SQLITE_MIN_FREE_BYTES);
        if needed > available {
            let [needed, available] = [needed.div_ceil(1 << 20), available >> 20];
            return Err(Fault::failed(format!(
                "the change needs about {needed} MiB more on the datanode's disk, which has {available} MiB to spare. \
                 Free some space there, or drop a table"
            )));
        }
        Ok(())
    }

    /// A generous bound on the space that the `Apply` of a staged change takes.
    pub fn bytes_to_apply(&self, change: &RegionChange) -> u64 {
        let row_bytes = |row: &Vec<Value>| row.iter().map(|value| 32 + value.heap_bytes() as u64).sum::<u64>();
        let (rows, indexes) = (change.inserted_rows().count() as u64, layout::indexes(&change.target).len() as u64);
        let added_columns = 32 * change.target.columns.len() as u64;
        let inserted: u64 = change.inserted_rows().map(|row| row_bytes(row).max(added_columns)).sum();
        // A row goes into the table, the outbox and each index, in pages that may be half empty.
        let new_pages = 2 * inserted * (2 + indexes);
        let touched_pages = (rows * indexes * FRAME_BYTES).min(self.used_bytes);
        // Dropping a table writes four bytes for each of its pages.
        new_pages + touched_pages + self.used_bytes / 512
    }
}
