//! Reads text as people save it: UTF-8 or UTF-16, with or without a byte order mark, with any line ending.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read, Seek};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::limits::MAX_LINE_BYTES;

/// A file, or standard input when its path is `-`.
#[derive(Clone, Debug)]
pub(crate) struct Source(PathBuf);

impl Source {
    pub(crate) fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    fn is_stdin(&self) -> bool {
        self.0 == Path::new("-")
    }

    pub(crate) fn name(&self) -> String {
        if self.is_stdin() { "<stdin>".to_owned() } else { self.0.display().to_string() }
    }

    pub(crate) fn unreadable(&self, cause: impl std::fmt::Display) -> Error {
        Error::failed(format!("cannot read {}: {cause}", self.name()))
    }

    fn open(&self) -> io::Result<Box<dyn Read + Send>> {
        Ok(if self.is_stdin() { Box::new(io::stdin()) } else { Box::new(File::open(&self.0)?) })
    }

    /// The whole text, with `\n` line endings.
    pub(crate) fn read_text(&self, max_bytes: u64) -> Result<String> {
        self.open().and_then(|reader| read_text(reader, max_bytes)).map_err(|error| self.unreadable(error))
    }

    /// A file that can be read more than once. A pipe is first copied to a temporary file.
    pub(crate) fn rereadable(&self) -> Result<File> {
        let open = || {
            if !self.is_stdin() && self.0.metadata()?.is_file() {
                return File::open(&self.0);
            }
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut self.open()?, &mut copy)?;
            copy.rewind()?;
            Ok(copy)
        };
        open().map_err(|error| self.unreadable(error))
    }
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message.into())
}

fn not_utf8(line: usize) -> io::Error {
    invalid(format!("line {line} is not UTF-8. Save the file as UTF-8, or convert it with iconv"))
}

fn read_text(reader: impl Read + Send + 'static, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    decode(reader)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        return Err(invalid(format!("it is larger than the limit of {} MiB", max_bytes >> 20)));
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        not_utf8(valid.iter().filter(|&&byte| byte == b'\n').count() + 1)
    })?;
    // Where endings are mixed, a carriage return may be data inside a string, so it stays.
    Ok(match (text.matches('\n').count(), text.matches("\r\n").count()) {
        (0, _) => text.replace('\r', "\n"),
        (feeds, pairs) if feeds == pairs => text.replace("\r\n", "\n"),
        _ => text,
    })
}

/// Turns a stream into UTF-8 without a byte order mark, going by its first bytes.
fn decode(mut reader: impl Read + Send + 'static) -> io::Result<Box<dyn BufRead + Send>> {
    let mut head = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut head)?;
    let (mark, unit): (usize, Option<UnitDecoder>) = match head[..] {
        [0x1f, 0x8b, ..] => return Err(invalid("it is compressed with gzip. Pipe it through zcat and pass -")),
        [b'P', b'G', b'D', b'M'] => return Err(invalid("it is a pg_dump archive. Convert it with: pg_restore -f -")),
        [0xff, 0xfe, 0, 0] | [0, 0, 0xfe, 0xff] => return Err(invalid("it is UTF-32. Save it as UTF-8")),
        [0xef, 0xbb, 0xbf, ..] => (3, None),
        [0xff, 0xfe, ..] => (2, Some(u16::from_le_bytes)),
        [0xfe, 0xff, ..] => (2, Some(u16::from_be_bytes)),
        [1..=0x7f, 0, 1..=0x7f, 0] => (0, Some(u16::from_le_bytes)),
        [0, 1..=0x7f, 0, 1..=0x7f] => (0, Some(u16::from_be_bytes)),
        _ => (0, None),
    };
    let bytes = BufReader::new(Cursor::new(head.split_off(mark)).chain(reader));
    Ok(match unit {
        None => Box::new(bytes),
        Some(unit) => Box::new(BufReader::new(Utf16 { bytes, unit })),
    })
}

type UnitDecoder = fn([u8; 2]) -> u16;

/// Transcodes UTF-16 to UTF-8. It is read only through a `BufReader`, whose buffer always has room for a character.
struct Utf16<R> {
    bytes: R,
    unit: UnitDecoder,
}

impl<R: BufRead> Utf16<R> {
    fn next_unit(&mut self) -> io::Result<u16> {
        let mut pair = [0; 2];
        self.bytes.read_exact(&mut pair).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => invalid("it ends in the middle of a UTF-16 character"),
            _ => error,
        })?;
        Ok((self.unit)(pair))
    }

    fn next_char(&mut self) -> io::Result<char> {
        let first = self.next_unit()?;
        if let Some(character) = char::from_u32(first.into()) {
            return Ok(character);
        }
        let pair = char::decode_utf16([first, self.next_unit()?]).next();
        pair.and_then(Result::ok).ok_or_else(|| invalid("it starts as UTF-16 but holds an invalid character"))
    }
}

impl<R: BufRead> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled + 4 <= buffer.len() && !self.bytes.fill_buf()?.is_empty() {
            filled += self.next_char()?.encode_utf8(&mut buffer[filled..]).len();
        }
        Ok(filled)
    }
}

/// The lines that are not blank, each with its number, in bounded memory.
pub(crate) struct Lines {
    reader: Box<dyn BufRead + Send>,
    number: usize,
}

impl Lines {
    pub(crate) fn new(reader: impl Read + Send + 'static) -> io::Result<Self> {
        Ok(Self { reader: decode(reader)?, number: 0 })
    }

    pub(crate) fn next(&mut self) -> io::Result<Option<(usize, String)>> {
        while !self.reader.fill_buf()?.is_empty() {
            self.number += 1;
            let line = String::from_utf8(self.read_line()?).map_err(|_| not_utf8(self.number))?;
            // Files joined with `cat` keep their byte order marks.
            let text = line.trim_start_matches('\u{feff}');
            if !text.trim().is_empty() {
                return Ok(Some((self.number, text.to_owned())));
            }
        }
        Ok(None)
    }

    fn read_line(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            let length = buffer.iter().position(|byte| matches!(byte, b'\r' | b'\n')).unwrap_or(buffer.len());
            let (ending, at_end) = (buffer.get(length).copied(), buffer.is_empty());
            line.extend_from_slice(&buffer[..length]);
            self.reader.consume(length + usize::from(ending.is_some()));
            if line.len() > MAX_LINE_BYTES {
                let limit = MAX_LINE_BYTES >> 20;
                return Err(invalid(format!("line {} is longer than the limit of {limit} MiB", self.number)));
            }
            if ending == Some(b'\r') && self.reader.fill_buf()?.first() == Some(&b'\n') {
                self.reader.consume(1);
            }
            if ending.is_some() || at_end {
                return Ok(line);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "één 😀\n\ntwo\n";

    fn saved_forms() -> Vec<Vec<u8>> {
        let windows = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
        vec![
            CLEAN.into(),
            CLEAN.replace('\n', "\r").into(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            windows.into(),
        ]
    }

    fn failure(bytes: &[u8], max_bytes: u64) -> String {
        read_text(Cursor::new(bytes.to_vec()), max_bytes).unwrap_err().to_string()
    }

    #[test]
    fn every_saved_form_reads_like_the_clean_one() {
        for bytes in saved_forms() {
            assert_eq!(read_text(Cursor::new(bytes.clone()), 100).unwrap(), CLEAN);
            let mut lines = Lines::new(Cursor::new(bytes)).unwrap();
            let read: Vec<_> = std::iter::from_fn(|| lines.next().unwrap()).collect();
            assert_eq!(read, [(1, "één 😀".to_owned()), (3, "two".to_owned())]);
        }
    }

    #[test]
    fn a_carriage_return_inside_a_unix_file_is_data() {
        assert_eq!(read_text(Cursor::new("'a\r\nb';\n"), 100).unwrap(), "'a\r\nb';\n");
    }

    #[test]
    fn what_is_not_text_is_refused_with_the_cause() {
        assert!(failure(b"ok\ncaf\xe9", 100).contains("line 2 is not UTF-8"));
        assert!(failure(b"\x1f\x8b\x08\0", 100).contains("zcat"));
        assert!(failure(b"\xff\xfea\0b", 100).contains("middle of a UTF-16 character"));
        assert!(failure(b"too long", 4).contains("larger than the limit"));
    }

    #[test]
    fn an_endless_line_is_refused() {
        let error = Lines::new(io::repeat(b'x')).unwrap().next().unwrap_err();
        assert!(error.to_string().contains("line 1 is longer"));
    }
}
