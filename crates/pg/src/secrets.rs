//! The files of a datanode's secrets folder.

use std::path::{Component, Path, PathBuf};

use metasrv_net::internal::read_text;

use crate::Error;
use crate::limits::MAX_SECRET_BYTES;

/// Read on every connection, so that a password can be changed while jobs run.
pub(crate) fn read_secret(name: &str, folder: Option<&Path>) -> Result<String, Error> {
    let refuse = |problem: &str| {
        let fix = "Put the password in a file of that name in each datanode's --secrets-dir";
        Error::refused(format!("secret {name:?} {problem}"), fix)
    };
    let path = find_secret(name, folder).map_err(|problem| refuse(&problem))?;
    let text = std::fs::File::open(path).and_then(|file| read_text(file, MAX_SECRET_BYTES));
    Ok(text.map_err(|error| refuse(&format!("cannot be read: {error}")))?.trim_matches(['\r', '\n']).to_owned())
}

/// The file of this name in the secrets folder, or else the rest of a sentence that says why there is none.
pub(crate) fn find_secret(name: &str, folder: Option<&Path>) -> Result<PathBuf, String> {
    const OUTSIDE: &str = "is outside the secrets folder";
    let unreadable = |error: std::io::Error| format!("cannot be read: {error}");
    if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(OUTSIDE.into());
    }
    let folder = folder.ok_or("cannot be read: the datanode has no --secrets-dir")?;
    let folder = folder.canonicalize().map_err(unreadable)?;
    // Links are followed, as Kubernetes mounts secrets that way, but only within the folder.
    let path = folder.join(name).canonicalize().map_err(unreadable)?;
    if !path.starts_with(&folder) {
        return Err(OUTSIDE.into());
    }
    if path.is_file() { Ok(path) } else { Err("is not a file".into()) }
}
