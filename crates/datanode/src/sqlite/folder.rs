//! The node's folder: its lock, the names of its files, and the region files that are kept open.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use metasrv_net::internal::make_folder_private;
use metasrv_types::RegionId;
use parking_lot::Mutex;

use super::file::{RegionFile, identity};
use super::salvage;
use crate::fault::{Fault, Result};
use crate::limits::{OWNERSHIP_WAIT, SQLITE_IDLE_FILES};

const REGIONS: &str = "regions";
/// What SQLite keeps of one database.
const DATABASE: [&str; 4] = ["", "-wal", "-shm", "-journal"];
/// Ends the name of a file that was salvaged. It is kept until its region is dropped.
pub(super) const DAMAGED: &str = ".damaged";
const SALVAGING: &str = ".salvaging";

pub(super) struct Folder {
    root: PathBuf,
    /// The least recently used comes first.
    idle: Mutex<VecDeque<(RegionId, RegionFile)>>,
    lock: File,
    /// Of the manifest that is open.
    manifest_identity: OnceLock<(u64, u64)>,
}

impl Folder {
    pub fn lock(path: PathBuf) -> Result<Self> {
        fs::create_dir_all(path.join(REGIONS))?;
        let root = path.canonicalize()?;
        make_folder_private(&root, |name| {
            [REGIONS, "lock", "reserve"].contains(&name) || name.starts_with("manifest.db")
        })?;
        make_folder_private(&root.join(REGIONS), |_| true)?;
        let lock = File::options().create(true).write(true).truncate(false).open(root.join("lock"))?;
        let deadline = Instant::now() + OWNERSHIP_WAIT;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { root, idle: Mutex::default(), lock, manifest_identity: OnceLock::new() }),
                Err(TryLockError::Error(error)) => return Err(error.into()),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err(TryLockError::WouldBlock) => {
                    return Err(Fault::failed("another datanode is using it. Stop that one, or choose another folder"));
                }
            }
        }
    }

    pub fn root(&self) -> PathBuf {
        self.root.clone()
    }

    pub fn manifest_path(&self) -> PathBuf {
        self.root.join("manifest.db")
    }

    pub fn region_path(&self, region: impl Display) -> PathBuf {
        self.root.join(format!("{REGIONS}/{region}.db"))
    }

    /// The file that sets space aside for the region's prepared change.
    pub fn reserve_path(&self, region: RegionId) -> PathBuf {
        self.root.join(format!("{REGIONS}/{region}.reserve"))
    }

    /// Whether the region may have a file: one that cannot be examined is not taken for absent.
    pub fn holds(&self, region: RegionId) -> bool {
        self.region_path(region).try_exists().unwrap_or(true)
    }

    pub fn regions(&self) -> Result<Vec<RegionId>> {
        let mut regions = Vec::new();
        let files = match fs::read_dir(self.root.join(REGIONS)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(regions),
            files => files?,
        };
        for file in files {
            let name = file?.file_name();
            regions.extend(name.to_str().and_then(|name| name.strip_suffix(".db")?.parse().ok().map(RegionId)));
        }
        Ok(regions)
    }

    /// The length of each region's file, and whether it has a log beside it.
    pub fn file_sizes(&self) -> Result<Vec<(RegionId, u64, bool)>> {
        let length = |region, suffix| self.path_with(region, suffix).metadata().map_or(0, |file| file.len());
        Ok(self.regions()?.into_iter().map(|region| (region, length(region, ""), length(region, "-wal") > 0)).collect())
    }

    /// Takes the region's file, if it has one. The caller holds the region's lock.
    pub fn open(&self, region: RegionId) -> Result<Option<RegionFile>> {
        let path = self.region_path(region);
        if let Some(file) = self.take_idle(region).filter(|file| file.is_at(&path)) {
            return Ok(Some(file));
        }
        if path.try_exists()? { RegionFile::open(&path).map(Some) } else { Ok(None) }
    }

    /// Makes an empty database in place of any leftovers.
    pub fn create(&self, region: RegionId) -> Result<RegionFile> {
        if !self.root.join(REGIONS).try_exists()? {
            fs::create_dir(self.root.join(REGIONS))?;
            self.sync_root()?;
        }
        self.unlink(region)?;
        let path = self.region_path(region);
        File::create_new(&path)?;
        self.sync_regions()?;
        RegionFile::open(&path)
    }

    /// Puts a file with all that can be read of `damaged` in its place.
    pub fn salvage(&self, region: RegionId, damaged: RegionFile) -> Result<RegionFile> {
        let path = |suffix: &str| self.path_with(region, suffix);
        self.remove_database(region, SALVAGING)?;
        self.remove_database(region, DAMAGED)?;
        File::create_new(path(SALVAGING))?.set_permissions(path("").metadata()?.permissions())?;
        let mut sound = RegionFile::open(&path(SALVAGING))?;
        salvage::copy(&damaged, &mut sound)?;
        // Only the main files change their names, so both logs must be empty.
        for file in [sound, damaged] {
            if file.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))? {
                return Err(Fault::busy("its damaged file is being read"));
            }
        }
        fs::hard_link(path(""), path(DAMAGED))?;
        DATABASE[1..].iter().try_for_each(|suffix| remove(path(suffix)).map(drop))?;
        fs::rename(path(SALVAGING), path(""))?;
        self.sync_regions()?;
        RegionFile::open(&path(""))
    }

    pub fn put_back(&self, region: RegionId, file: RegionFile) {
        let evicted = {
            let mut idle = self.idle.lock();
            idle.push_back((region, file));
            (idle.len() > SQLITE_IDLE_FILES).then(|| idle.pop_front())
        };
        // Closing writes a checkpoint, which other regions should not wait for.
        drop(evicted);
    }

    pub fn delete(&self, region: RegionId) -> Result<()> {
        if self.unlink(region)? { self.sync_regions() } else { Ok(()) }
    }

    /// Makes the folder itself, and its own files' names, durable.
    pub fn sync_root(&self) -> Result<()> {
        File::open(&self.root)?.sync_all()?;
        // The parent may be one that this user can pass through but not read.
        if let Some(parent) = self.root.parent().and_then(|parent| File::open(parent).ok()) {
            parent.sync_all()?;
        }
        Ok(())
    }

    pub fn probe(&self) -> Result<()> {
        let path = self.manifest_path();
        let found = identity(&path).map_err(|error| Fault::unavailable(format!("{}: {error}", path.display())))?;
        if found != *self.manifest_identity.get_or_init(|| found) {
            return Err(Fault::unavailable(format!("{} was replaced. Restart the datanode", path.display())));
        }
        Ok(())
    }

    pub fn close(&self) {
        self.idle.lock().clear();
        if let Err(error) = self.lock.unlock() {
            tracing::warn!("cannot unlock {}: {error}", self.root.display());
        }
    }

    fn take_idle(&self, region: RegionId) -> Option<RegionFile> {
        let mut idle = self.idle.lock();
        let position = idle.iter().position(|(id, _)| *id == region)?;
        idle.remove(position).map(|(_, file)| file)
    }

    /// Returns whether there was anything to remove.
    fn unlink(&self, region: RegionId) -> Result<bool> {
        let file = self.take_idle(region);
        let mut removed = false;
        for kind in ["", DAMAGED, SALVAGING] {
            removed |= self.remove_database(region, kind)?;
        }
        // Closed last: SQLite spares a file that is gone its checkpoint.
        drop(file);
        Ok(removed)
    }

    fn remove_database(&self, region: RegionId, kind: &str) -> Result<bool> {
        DATABASE
            .iter()
            .try_fold(false, |any, part| Ok(remove(self.path_with(region, &format!("{kind}{part}")))? || any))
    }

    fn path_with(&self, region: RegionId, suffix: &str) -> PathBuf {
        let mut path = self.region_path(region).into_os_string();
        path.push(suffix);
        path.into()
    }

    fn sync_regions(&self) -> Result<()> {
        Ok(File::open(self.root.join(REGIONS))?.sync_all()?)
    }
}

/// Returns whether the file was there.
fn remove(path: PathBuf) -> Result<bool> {
    match fs::remove_file(path) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error.into()),
    }
}
