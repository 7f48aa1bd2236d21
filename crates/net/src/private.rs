//! Closes files that every user of the machine can open, as an earlier release left them.
//!
//! What is shared with a group alone is left as it is, since somebody chose that.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Leaves a file or a folder to its owner, and warns if that fails. A link is not followed.
pub fn make_private(path: &Path) {
    let Ok(found) = path.symlink_metadata() else { return };
    let mode = found.permissions().mode();
    if mode & 0o007 != 0
        && !found.is_symlink()
        && let Err(error) = fs::set_permissions(path, Permissions::from_mode(mode & !0o077))
    {
        tracing::warn!("{} is open to other users, and its mode cannot be changed: {error}", path.display());
    }
}

/// The same for the entries of a folder whose names are `own`, and for the folder unless it holds anything else.
pub fn make_folder_private(folder: &Path, own: impl Fn(&str) -> bool) -> io::Result<()> {
    let (folder, mut is_shared) = (folder.canonicalize()?, false);
    for entry in fs::read_dir(&folder)? {
        let entry = entry?;
        match entry.file_name().to_str().is_some_and(&own) {
            true => make_private(&entry.path()),
            false => is_shared = true,
        }
    }
    // The sticky bit marks a folder that is meant for everyone, such as /tmp.
    if !is_shared && folder.metadata()?.permissions().mode() & 0o1000 == 0 {
        make_private(&folder);
    }
    Ok(())
}
