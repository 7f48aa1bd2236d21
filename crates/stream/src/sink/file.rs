//! An append-only file whose appends commit together with a cursor. Every call blocks.
//!
//! Beside `NAME` lies `.NAME.cursor`, which names the job that owns the file and says how much of it is committed. An
//! append syncs the file and then replaces that side file. Whatever lies past the committed length is cut off.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use metasrv_net::internal::make_private;
use serde::{Deserialize, Serialize};

use super::cursor::{Cursor, decode, encode};
use crate::error::{Error, Result};
use crate::limits::{FILE_TAIL_BYTES, MAX_SINK_FILE_NAME_BYTES};

const SIDE_SUFFIX: &str = ".cursor";
const DRAFT_SUFFIX: &str = ".cursor-new";
const LINE_START: &[u8] = br#"{"event_type":""#;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Commit {
    owner: String,
    /// False from when the name is claimed until the file is there.
    is_made: bool,
    made_folders: usize,
    length: u64,
    /// The last committed bytes, by which the file is known again.
    tail: Vec<u8>,
    pub cursor: Cursor,
}

pub(super) struct SinkFile {
    owner: String,
    folder: PathBuf,
    /// How many of the last parts of `folder` are not there yet.
    missing_folders: usize,
    path: PathBuf,
    side: PathBuf,
    draft: PathBuf,
}

impl SinkFile {
    /// Refuses a path that leads out of `root`.
    pub fn locate(root: Option<&Path>, path: &str, owner: &str) -> Result<Self> {
        let refuse = |problem: &str, fix: &str| Error::refused(format!("sink path {path:?} {problem}"), fix);
        let outside = || refuse("is not a file inside the sink folder", "Give a path relative to --sink-dir");
        let root = root.ok_or_else(|| {
            refuse("cannot be written: the datanode has no sink folder", "Start the datanode with --sink-dir DIR")
        })?;
        let relative = Path::new(path);
        let descends = relative.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let name = relative.file_name().and_then(|name| name.to_str());
        let name = name.filter(|_| descends && !path.ends_with('/') && !path.contains('\0')).ok_or_else(outside)?;
        if name.len() > MAX_SINK_FILE_NAME_BYTES {
            return Err(refuse(&format!("has a name of over {MAX_SINK_FILE_NAME_BYTES} bytes"), "Shorten it"));
        }
        if name.starts_with('.') && [SIDE_SUFFIX, DRAFT_SUFFIX].iter().any(|end| name.to_lowercase().ends_with(end)) {
            return Err(refuse("has a name that is kept for cursors", "Choose another"));
        }
        let unusable = |error: io::Error| {
            refuse(&format!("is in a folder that cannot be opened: {error}"), "Check the folders under --sink-dir")
        };
        let root = fs::create_dir_all(root).and_then(|()| root.canonicalize()).map_err(unusable)?;
        let (folder, missing_folders) = resolve(&root, relative.parent().ok_or_else(outside)?).map_err(unusable)?;
        let [side, draft] = [SIDE_SUFFIX, DRAFT_SUFFIX].map(|suffix| folder.join(format!(".{name}{suffix}")));
        let path = folder.join(name);
        let is_odd = |path: &PathBuf| path.symlink_metadata().is_ok_and(|found| !found.is_file());
        if !folder.starts_with(&root) || is_odd(&path) || is_odd(&side) {
            return Err(outside());
        }
        Ok(Self { owner: owner.to_owned(), folder, missing_folders, path, side, draft })
    }

    pub fn create(&self, cursor: Cursor) -> Result<()> {
        self.io(fs::create_dir_all(&self.folder))?;
        for parent in self.folder.ancestors().skip(1).take(self.missing_folders) {
            self.io(File::open(parent).and_then(|parent| parent.sync_all()))?;
        }
        // Two jobs may want one name at once, even on nodes that share the folder.
        let folder = self.io(File::open(&self.folder))?;
        self.io(folder.lock())?;
        let length = self.path.metadata().ok().map(|found| found.len());
        let commit = match self.read_side()? {
            Some(commit) if commit.owner != self.owner => {
                let fix = format!("Choose another path or, if that sink is gone, remove {}", self.side.display());
                return Err(Error::refused(format!("file {} belongs to another sink", self.path.display()), fix));
            }
            Some(commit) if commit.is_made => return Ok(()),
            Some(commit) if length.unwrap_or(0) == 0 => commit,
            None if length.is_none() => {
                let commit = Commit {
                    owner: self.owner.clone(),
                    is_made: false,
                    made_folders: self.missing_folders,
                    length: 0,
                    tail: Vec::new(),
                    cursor,
                };
                self.write_side(&commit)?;
                commit
            }
            _ => {
                let cause = format!("file {} already exists", self.path.display());
                return Err(Error::refused(cause, "Choose another path, or move the file away"));
            }
        };
        if length.is_none() {
            self.io(File::create_new(&self.path).and_then(|file| file.sync_all()))?;
        }
        self.write_side(&Commit { is_made: true, ..commit })
    }

    /// Gives up the name. With `undo` the file goes too, unless it is not the one that was made.
    pub fn release(&self, undo: bool) -> Result<()> {
        let Ok(Some(commit)) = self.read_side().map(|side| side.filter(|commit| commit.owner == self.owner)) else {
            return Ok(());
        };
        let locked = match self.lock() {
            Err(error) if error.kind == crate::ErrorKind::Passing => return Err(error),
            locked => locked.ok(),
        };
        let is_ours = locked.is_some() || !commit.is_made && self.path.metadata().is_ok_and(|found| found.len() == 0);
        if undo && is_ours {
            self.remove(&self.path)?;
        }
        self.remove(&self.draft)?;
        self.remove(&self.side)?;
        self.sync_folder()?;
        for folder in self.folder.ancestors().take(if undo { commit.made_folders } else { 0 }) {
            // It stays if something else has come into it.
            let _ = fs::remove_dir(folder);
        }
        Ok(())
    }

    pub fn recover(&self) -> Result<Commit> {
        let (_file, commit) = self.lock()?;
        // A crash may have come before the side file's new name was durable.
        self.sync_folder()?;
        Ok(commit)
    }

    /// Fails, writing nothing, unless the file still stands at `last`.
    pub fn append(&self, last: &Commit, bytes: &[u8], cursor: Cursor) -> Result<Commit> {
        let (file, mut commit) = self.lock()?;
        if commit != *last {
            return Err(Error::passing(format!("an earlier run of the sink has written to {}", self.path.display())));
        }
        if !bytes.is_empty() {
            self.io(file.write_all_at(bytes, commit.length).and_then(|()| file.sync_data()))?;
            commit.length += bytes.len() as u64;
            commit.tail = bytes[bytes.len().saturating_sub(FILE_TAIL_BYTES)..].to_vec();
        }
        commit.cursor = cursor;
        self.write_side(&commit)?;
        Ok(commit)
    }

    /// Opens the file for this caller alone, checks that it is as it was left, and cuts off a torn tail.
    fn lock(&self) -> Result<(File, Commit)> {
        let file = match File::options().read(true).write(true).open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(self.tampered("has been removed")),
            opened => self.io(opened)?,
        };
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return self.io(Err(error)),
            Err(TryLockError::WouldBlock) => {
                let error = Error::passing(format!("file {} is locked", self.path.display()));
                return Err(error.with_fix("It is retried; if it lasts, end the process that holds the lock"));
            }
        }
        let commit = self.read_side()?.filter(|commit| commit.owner == self.owner && commit.is_made);
        let commit = commit.ok_or_else(|| self.tampered(&format!("has lost its cursor, {}", self.side.display())))?;
        make_private(&self.path);
        make_private(&self.side);
        let length = self.io(file.metadata())?.len();
        if length < commit.length {
            return Err(self.tampered(&format!("has been shortened from {} to {length} bytes", commit.length)));
        }
        let mut found = vec![0; commit.tail.len() + (length - commit.length).min(LINE_START.len() as u64) as usize];
        self.io(file.read_exact_at(&mut found, commit.length.saturating_sub(commit.tail.len() as u64)))?;
        // After a loss of power, a tail that was never synced may read as zeros.
        let is_torn_line = |rest: &[u8]| rest.iter().zip(LINE_START).all(|(byte, ours)| byte == ours || *byte == 0);
        if !found.strip_prefix(commit.tail.as_slice()).is_some_and(is_torn_line) {
            return Err(self.tampered("has been changed by something else"));
        }
        if length > commit.length {
            self.io(file.set_len(commit.length))?;
        }
        Ok((file, commit))
    }

    fn read_side(&self) -> Result<Option<Commit>> {
        match fs::read(&self.side) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => decode(self.io(read)?, &self.side.display().to_string()).map(Some),
        }
    }

    fn write_side(&self, commit: &Commit) -> Result<()> {
        self.remove(&self.draft)?;
        let mut draft = self.io(File::create_new(&self.draft))?;
        self.io(draft.write_all(encode(commit).as_bytes()).and_then(|()| draft.sync_data()))?;
        self.io(fs::rename(&self.draft, &self.side))?;
        self.sync_folder()
    }

    fn remove(&self, path: &Path) -> Result<()> {
        match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => self.io(removed),
        }
    }

    fn sync_folder(&self) -> Result<()> {
        self.io(File::open(&self.folder).and_then(|folder| folder.sync_all()))
    }

    fn io<T>(&self, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| {
            let cause = format!("cannot write {}: {error}", self.path.display());
            Error::refused(cause, "Check the free space and the permissions of the datanode's --sink-dir")
        })
    }

    fn tampered(&self, how: &str) -> Error {
        let fix = "Put it back as it was, or drop the sink and create it again";
        Error::refused(format!("file {} {how}", self.path.display()), fix)
    }
}

/// Follows the links in as much of `relative` as exists, and counts the parts that do not.
fn resolve(root: &Path, relative: &Path) -> io::Result<(PathBuf, usize)> {
    let (mut folder, mut missing) = (root.to_owned(), 0);
    for part in relative.components() {
        folder.push(part);
        match folder.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => missing += 1,
            _ => folder = folder.join(".").canonicalize()?,
        }
    }
    Ok((folder, missing))
}
