//! Turns a file's bytes into text: UTF-8, or UTF-16 if a byte order mark says so. Anything else is an error.

use std::io::{self, ErrorKind, Read};

use encoding_rs::UTF_8;

/// The whole text, without its byte order mark.
pub fn read_text(reader: impl Read, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if reader.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        let limit = if max_bytes < 1 << 20 { format!("{max_bytes} bytes") } else { format!("{} MiB", max_bytes >> 20) };
        return Err(io::Error::new(ErrorKind::InvalidData, format!("it is larger than the limit of {limit}")));
    }
    let (text, _, is_malformed) = UTF_8.decode(&bytes);
    match text.find(|character| character == '\0' || is_malformed && character == char::REPLACEMENT_CHARACTER) {
        Some(offset) => Err(not_text(text[..offset].matches('\n').count() + 1)),
        None => Ok(text.into_owned()),
    }
}

/// The error for a line with malformed bytes, or with a NUL, which UTF-32 and unmarked UTF-16 are full of.
pub fn not_text(line: usize) -> io::Error {
    let message = format!("line {line} is not UTF-8 text. Save the file as UTF-8, or convert it with iconv");
    io::Error::new(ErrorKind::InvalidData, message)
}
