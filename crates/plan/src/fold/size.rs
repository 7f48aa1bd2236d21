//! The limits of a transaction. All that its commit will write is sized here, before it has any effect.

use std::io;

use metasrv_catalog::{Edit, MAX_CHANGE_BYTES, MAX_CHANGE_EDITS};
use serde::Serialize;

use crate::error::{Result, refuse};

const WAY_OUT: &str = "Divide it with COMMIT, or first remove some of what depends on its subject";

/// Refuses edits that would not fit one commit.
pub fn check_size(edits: &[Edit]) -> Result {
    check_count(edits.len())?;
    check_bytes(stored_bytes(&edits))
}

pub(crate) fn check_count(objects: usize) -> Result {
    if objects > MAX_CHANGE_EDITS {
        refuse!(TooLarge, "the transaction would change more than {MAX_CHANGE_EDITS} objects. {WAY_OUT}");
    }
    Ok(())
}

pub(super) fn check_bytes(bytes: usize) -> Result {
    if bytes > MAX_CHANGE_BYTES {
        refuse!(TooLarge, "the transaction's plan would take more than {} MiB. {WAY_OUT}", MAX_CHANGE_BYTES >> 20);
    }
    Ok(())
}

/// The length of the value as JSON, or just past the limit. In memory its parts are shared, so it may be far longer
/// than it is large.
pub(super) fn stored_bytes(value: &impl Serialize) -> usize {
    struct Counter(usize);

    impl io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            if self.0 > MAX_CHANGE_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(bytes.len()) }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut counter = Counter(0);
    let _ = serde_json::to_writer(&mut counter, value);
    counter.0
}
