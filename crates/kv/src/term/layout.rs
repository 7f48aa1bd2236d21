//! The keys that a term keeps in its back end.
//!
//! | Key | Value |
//! |---|---|
//! | `data/KEY` | the caller's value as it is, or a pointer to a blob |
//! | `blob/BLOB` | the `data/` key that the blob was written for; stored before its parts, and removed after them |
//! | `part/BLOB/N` | one part of the blob |

use std::fmt;

use bytes::Bytes;

use crate::limits::{MAX_WRITE_BYTES, PART_BYTES};

pub(super) const DATA: &str = "data/";
pub(super) const BLOBS: &str = "blob/";
/// A caller's value that happens to begin like this is stored as a blob, so no value needs escaping.
const POINTER: &[u8] = b"\xffblob:";

pub(super) fn data_key(key: &str) -> String {
    [DATA, key].concat()
}

pub(super) fn is_pointer(value: &[u8]) -> bool {
    value.starts_with(POINTER)
}

/// Names a value that is stored in parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Blob {
    pub term: u64,
    pub number: u64,
    pub bytes: usize,
}

impl Blob {
    fn parse(name: &str) -> Option<Self> {
        let (term, rest) = name.split_once('-')?;
        let (number, bytes) = rest.split_once('-')?;
        let blob = Self { term: term.parse().ok()?, number: number.parse().ok()?, bytes: bytes.parse().ok()? };
        (blob.bytes <= MAX_WRITE_BYTES).then_some(blob)
    }

    pub fn from_pointer(value: &[u8]) -> Option<Self> {
        Self::parse(str::from_utf8(value.strip_prefix(POINTER)?).ok()?)
    }

    pub fn from_marker_key(key: &str) -> Option<Self> {
        Self::parse(key.strip_prefix(BLOBS)?)
    }

    pub fn pointer(self) -> Bytes {
        [POINTER, self.to_string().as_bytes()].concat().into()
    }

    pub fn marker_key(self) -> String {
        format!("{BLOBS}{self}")
    }

    pub fn part_keys(self) -> impl Iterator<Item = String> {
        (0..self.bytes.div_ceil(PART_BYTES)).map(move |index| format!("part/{self}/{index}"))
    }
}

impl fmt::Display for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.term, self.number, self.bytes)
    }
}
