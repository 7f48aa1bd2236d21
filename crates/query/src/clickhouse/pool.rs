//! The bound on workers. A command runs one query, so the bound must hold between processes: each place is a lock on
//! a file, which the system frees however its holder ends.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use snafu::ensure;
use tokio::time::{Instant, sleep};

use crate::error::{Error, PoolNameSnafu};
use crate::limits::{MAX_POOL_NAME_BYTES, POOL_POLL_INTERVAL};

/// Pools with one folder and name share their places.
#[derive(Debug)]
pub struct Pool {
    folder: PathBuf,
    name: String,
    size: u32,
}

impl Pool {
    pub const DEFAULT_NAME: &str = "introspect";

    pub fn new(folder: PathBuf, name: &str, size: u32) -> Result<Self, Error> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        ensure!(is_plain && (1..=MAX_POOL_NAME_BYTES).contains(&name.len()), PoolNameSnafu { name });
        Ok(Self { folder, name: name.to_owned(), size })
    }

    /// Waits for a place, which is held until the file is dropped.
    pub(super) async fn enter(&self, deadline: Instant) -> Result<File, String> {
        let Self { folder, name, size } = self;
        loop {
            match self.try_enter() {
                Ok(Some(place)) => return Ok(place),
                Ok(None) if Instant::now() < deadline => sleep(POOL_POLL_INTERVAL).await,
                Ok(None) => {
                    return Err(format!(
                        "it timed out waiting for pool {name}, all of whose workers ({size}) are busy. \
                         Try later, or raise --timeout or --pool-size"
                    ));
                }
                Err(error) => return Err(format!("cannot keep pool {name} in {}: {error}", folder.display())),
            }
        }
    }

    fn try_enter(&self) -> io::Result<Option<File>> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        for place in 0..self.size {
            let file =
                File::options().append(true).create(true).open(self.folder.join(format!("{}.{place}", self.name)))?;
            match file.try_lock() {
                Ok(()) => return Ok(Some(file)),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(None)
    }
}
