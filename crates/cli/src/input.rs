//! Reads text as people save it: UTF-8, or UTF-16 with a byte order mark, with any line ending.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};
use std::path::{Path, PathBuf};

use encoding_rs::{Decoder, DecoderResult, UTF_8};
use metasrv_net::internal::{self as text, not_text};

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

/// Names the two binary forms that a dump often comes in, each with a better remedy than iconv.
fn refuse_archive(mut reader: impl BufRead) -> io::Result<impl BufRead> {
    match reader.fill_buf()? {
        [0x1f, 0x8b, ..] => Err(invalid("it is compressed with gzip. Pipe it through zcat and pass -")),
        [b'P', b'G', b'D', b'M', b'P', ..] => Err(invalid("it is a pg_dump archive. Convert it with: pg_restore -f -")),
        _ => Ok(reader),
    }
}

fn read_text(reader: impl Read, max_bytes: u64) -> io::Result<String> {
    let text = text::read_text(refuse_archive(BufReader::new(reader))?, max_bytes)?;
    // Beside line feeds, a carriage return may be data inside a string, as it is to psql.
    Ok(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}

/// The lines that are not blank, each with its number, in bounded memory.
pub(crate) struct Lines {
    reader: Box<dyn BufRead + Send>,
    /// `None` once the input has ended.
    decoder: Option<Decoder>,
    /// The last block that was decoded, and how much of it has been taken.
    block: String,
    taken: usize,
    /// Malformed bytes follow the block.
    is_malformed: bool,
    number: usize,
}

impl Lines {
    pub(crate) fn new(reader: impl Read + Send + 'static) -> io::Result<Self> {
        let (reader, decoder) = (Box::new(refuse_archive(BufReader::new(reader))?), Some(UTF_8.new_decoder()));
        Ok(Self { reader, decoder, block: String::new(), taken: 0, is_malformed: false, number: 0 })
    }

    pub(crate) fn next(&mut self) -> io::Result<Option<(usize, String)>> {
        while !self.rest()?.is_empty() || self.is_malformed {
            self.number += 1;
            let line = self.read_line()?;
            // Files joined with `cat` keep their byte order marks.
            let text = line.trim_start_matches('\u{feff}');
            if !text.trim().is_empty() {
                return Ok(Some((self.number, text.to_owned())));
            }
        }
        Ok(None)
    }

    fn read_line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        loop {
            let rest = self.rest()?;
            let length = rest.bytes().position(|byte| matches!(byte, b'\r' | b'\n' | 0)).unwrap_or(rest.len());
            let (ending, at_end) = (rest.as_bytes().get(length).copied(), rest.is_empty());
            line += &rest[..length];
            self.taken += length + usize::from(ending.is_some());
            if ending == Some(0) || at_end && self.is_malformed {
                return Err(not_text(self.number));
            }
            if line.len() > MAX_LINE_BYTES {
                let limit = MAX_LINE_BYTES >> 20;
                return Err(invalid(format!("line {} is longer than the limit of {limit} MiB", self.number)));
            }
            if ending == Some(b'\r') && self.rest()?.starts_with('\n') {
                self.taken += 1;
            }
            if ending.is_some() || at_end {
                return Ok(line);
            }
        }
    }

    /// The text that is decoded and not yet taken. It is empty only at the end of the input, or at malformed bytes.
    fn rest(&mut self) -> io::Result<&str> {
        while self.taken == self.block.len()
            && let Some(decoder) = &mut self.decoder
        {
            let bytes = self.reader.fill_buf()?;
            let is_last = bytes.is_empty();
            self.block.clear();
            self.block.reserve(decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or_default());
            let (result, read) = decoder.decode_to_string_without_replacement(bytes, &mut self.block, is_last);
            self.reader.consume(read);
            (self.taken, self.is_malformed) = (0, matches!(result, DecoderResult::Malformed(..)));
            if is_last || self.is_malformed {
                self.decoder = None;
            }
        }
        Ok(&self.block[self.taken..])
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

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

    fn lines(bytes: &[u8]) -> io::Result<Vec<(usize, String)>> {
        let mut lines = Lines::new(Cursor::new(bytes.to_vec()))?;
        std::iter::from_fn(|| lines.next().transpose()).collect()
    }

    #[test]
    fn every_saved_form_reads_like_the_clean_one() {
        for bytes in saved_forms() {
            assert_eq!(read_text(Cursor::new(bytes.clone()), 100).unwrap().replace("\r\n", "\n"), CLEAN);
            assert_eq!(lines(&bytes).unwrap(), [(1, "één 😀".to_owned()), (3, "two".to_owned())]);
        }
    }

    #[test]
    fn a_carriage_return_inside_a_string_is_data() {
        assert_eq!(read_text(Cursor::new("'a\r\nb';\r\n"), 100).unwrap(), "'a\r\nb';\r\n");
        assert_eq!(read_text(Cursor::new("'a\r\nb';\n"), 100).unwrap(), "'a\r\nb';\n");
    }

    #[test]
    fn what_is_not_text_is_refused_with_the_cause() {
        for (bytes, cause) in [
            (&b"ok\ncaf\xe9"[..], "line 2 is not UTF-8"),
            (b"ok\r\n\xe9\nmore", "line 2 is not UTF-8"),
            (b"\x1f\x8b\x08\0", "zcat"),
            (b"\xff\xfea\0\n\0b", "line 2 is not UTF-8"),
            (b"\xff\xfe\x00\xd8a\0", "line 1 is not UTF-8"),
            (b"a\0b\0", "line 1 is not UTF-8"),
            (b"\xff\xfe\0\0a\0\0\0", "line 1 is not UTF-8"),
        ] {
            for error in [read_text(bytes, 100).unwrap_err(), lines(bytes).unwrap_err()] {
                assert!(error.to_string().contains(cause), "{bytes:?}: {error}");
            }
        }
        assert!(read_text(&b"too long"[..], 4).unwrap_err().to_string().contains("larger than the limit"));
    }

    #[test]
    fn characters_and_line_endings_survive_the_border_of_a_block() {
        let expected: Vec<_> = (1..=20_000).map(|number| (number, "\u{fffd}😀".to_owned())).collect();
        assert_eq!(lines("\u{fffd}😀\r\n".repeat(20_000).as_bytes()).unwrap(), expected);
    }

    #[test]
    fn an_endless_line_is_refused() {
        let error = Lines::new(io::repeat(b'x')).unwrap().next().unwrap_err();
        assert!(error.to_string().contains("line 1 is longer"));
    }
}
