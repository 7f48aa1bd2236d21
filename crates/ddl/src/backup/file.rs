//! The backup file.
//!
//! ```text
//! metasrv backup 1\n
//! {"cluster_id":"…","term":7,"taken_ms":…}\n
//! for each entry of the store: the key's length and the value's as big-endian u32, the key, the value
//! a zero u32, and the SHA-256 of all before it
//! ```

use std::io::{self, BufRead, ErrorKind, Read};

use metasrv_kv::{MAX_KEY_BYTES, MAX_WRITE_BYTES};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::BackupError;

/// What every backup file starts with.
pub const BACKUP_SIGNATURE: &str = "metasrv backup ";
const FORMAT: u32 = 1;
const MAX_LINE_BYTES: u64 = 4_096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Header {
    pub(super) cluster_id: String,
    /// The term of the leader that took it.
    pub(super) term: u64,
    pub(super) taken_ms: u64,
}

/// Gathers the file's bytes, for its caller to take as they come.
pub(super) struct Writer {
    pending: Vec<u8>,
    hash: Sha256,
}

impl Writer {
    pub(super) fn new(header: &Header) -> Self {
        let header = serde_json::to_string(header).expect("the header serializes");
        Self { pending: format!("{BACKUP_SIGNATURE}{FORMAT}\n{header}\n").into_bytes(), hash: Sha256::new() }
    }

    /// The store's limits keep both lengths within a `u32`.
    pub(super) fn push(&mut self, key: &str, value: &[u8]) {
        let lengths = [key.len(), value.len()].map(|length| (length as u32).to_be_bytes());
        for part in [lengths.as_flattened(), key.as_bytes(), value] {
            self.pending.extend_from_slice(part);
        }
    }

    pub(super) fn take(&mut self) -> Vec<u8> {
        self.hash.update(&self.pending);
        std::mem::take(&mut self.pending)
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        self.pending.extend(0u32.to_be_bytes());
        let mut rest = self.take();
        rest.extend(self.hash.finalize());
        rest
    }
}

/// Nothing that it gives can be trusted until [`Self::next_entry`] has returned `None`.
pub(super) struct Reader<R> {
    input: R,
    hash: Sha256,
}

fn damaged(reason: &str) -> BackupError {
    BackupError::File { reason: format!("it is damaged: {reason}. Use another backup") }
}

fn unreadable(error: io::Error) -> BackupError {
    match error.kind() {
        ErrorKind::UnexpectedEof => damaged("it is truncated"),
        _ => BackupError::File { reason: error.to_string() },
    }
}

impl<R: BufRead> Reader<R> {
    pub(super) fn open(input: R) -> Result<(Self, Header), BackupError> {
        let mut reader = Self { input, hash: Sha256::new() };
        let first = reader.line()?;
        let format = str::from_utf8(&first).ok().and_then(|line| line.strip_prefix(BACKUP_SIGNATURE));
        let refuse = |reason| Err(BackupError::File { reason });
        match format.map(|format| format.trim_end().parse::<u32>()) {
            Some(Ok(FORMAT)) => {}
            Some(Ok(newer)) if newer > FORMAT => {
                return refuse(format!(
                    "it has format {newer}, and this build reads up to {FORMAT}: run a newer build"
                ));
            }
            Some(_) => return Err(damaged("it names no format")),
            None => return refuse("it is not a metasrv backup. Make one with: metasrv backup FILE".into()),
        }
        let header = serde_json::from_slice(&reader.line()?).map_err(|error| match error.is_eof() {
            true => damaged("it is truncated"),
            false => damaged("its header is unreadable"),
        })?;
        Ok((reader, header))
    }

    /// `None` once the checksum has matched.
    pub(super) fn next_entry(&mut self) -> Result<Option<(String, Vec<u8>)>, BackupError> {
        let key_bytes = self.length(MAX_KEY_BYTES)?;
        if key_bytes == 0 {
            return self.check_end().map(|()| None);
        }
        let value_bytes = self.length(MAX_WRITE_BYTES)?;
        let key = String::from_utf8(self.bytes(key_bytes)?).map_err(|_| damaged("a key is not text"))?;
        Ok(Some((key, self.bytes(value_bytes)?)))
    }

    fn check_end(&mut self) -> Result<(), BackupError> {
        let expected = self.hash.clone().finalize();
        if self.bytes(expected.len())? != expected[..] {
            return Err(damaged("its checksum does not match"));
        }
        match self.input.fill_buf().map_err(unreadable)? {
            [] => Ok(()),
            _ => Err(damaged("something follows its checksum")),
        }
    }

    fn line(&mut self) -> Result<Vec<u8>, BackupError> {
        let mut line = Vec::new();
        self.input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).map_err(unreadable)?;
        self.hash.update(&line);
        Ok(line)
    }

    fn length(&mut self, limit: usize) -> Result<usize, BackupError> {
        let length = self.bytes(size_of::<u32>())?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        if length > limit { Err(damaged("an entry has an impossible length")) } else { Ok(length) }
    }

    fn bytes(&mut self, count: usize) -> Result<Vec<u8>, BackupError> {
        let mut bytes = vec![0; count];
        self.input.read_exact(&mut bytes).map_err(unreadable)?;
        self.hash.update(&bytes);
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(file: &[u8]) -> Result<Vec<(String, Vec<u8>)>, BackupError> {
        let (mut reader, _) = Reader::open(file)?;
        std::iter::from_fn(|| reader.next_entry().transpose()).collect()
    }

    #[test]
    fn any_cut_and_any_changed_bit_is_refused() {
        let entries = vec![("a".to_owned(), b"\xff\n\0".to_vec()), ("b/é".to_owned(), Vec::new())];
        let mut writer = Writer::new(&Header { cluster_id: "c".into(), term: 7, taken_ms: 1 });
        let mut file = writer.take();
        entries.iter().for_each(|(key, value)| writer.push(key, value));
        file.extend(writer.finish());
        assert_eq!(read(&file).unwrap(), entries);

        assert!(read(&[&file[..], b"\n"].concat()).is_err());
        for position in 0..file.len() {
            assert!(read(&file[..position]).is_err(), "cut at {position}");
            for bit in 0..8 {
                let mut changed = file.clone();
                changed[position] ^= 1 << bit;
                assert!(read(&changed).is_err(), "bit {bit} of byte {position}");
            }
        }
    }
}
