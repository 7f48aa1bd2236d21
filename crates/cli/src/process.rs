//! The settings that a process inherits, and that do not suit metasrv.

use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

/// Every file and folder that the process makes, through SQLite or a child too, is then its owner's alone.
pub(crate) fn keep_files_private() {
    umask(Mode::RWXG | Mode::RWXO);
}

/// A login shell's soft limit of 1,024 is meant for programs that use `select`.
pub(crate) fn raise_open_files_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit of open files");
    }
}
