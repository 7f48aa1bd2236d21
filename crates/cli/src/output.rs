//! Standard output (JSON Lines or aligned tables) and standard error. Neither panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use comfy_table::{Table, presets};
pub(crate) use metasrv_explain::{count, join, shell_word};
use serde::Serialize;

use crate::error::{Error, Result};

/// Where results go. Once the reader has gone, output is discarded, so the exit code still tells the outcome.
#[derive(Debug)]
pub(crate) struct Output {
    json: bool,
    closed: AtomicBool,
}

/// Something that prints as one JSON object or as one row of a table.
pub(crate) trait Listed: Serialize {
    const HEADER: &'static [&'static str];

    fn cells(&self) -> Vec<String>;
}

impl Output {
    pub(crate) fn new(json: bool) -> Self {
        Self { json, closed: AtomicBool::new(false) }
    }

    pub(crate) fn is_json(&self) -> bool {
        self.json
    }

    /// Whether the reader has gone, so that an endless command should stop.
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    pub(crate) fn write(&self, bytes: &[u8]) -> Result {
        let mut stdout = io::stdout().lock();
        match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
            Ok(()) => Ok(()),
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                self.closed.store(true, Ordering::Relaxed);
                Ok(())
            }
            Err(error) => Err(Error::failed(format!("cannot write to standard output: {error}"))),
        }
    }

    pub(crate) fn line(&self, text: impl Display) -> Result {
        self.write(format!("{text}\n").as_bytes())
    }

    pub(crate) fn json_lines<T: Serialize>(&self, items: impl IntoIterator<Item = T>) -> Result {
        let mut bytes = Vec::new();
        for item in items {
            serde_json::to_writer(&mut bytes, &item).map_err(Error::failed)?;
            bytes.push(b'\n');
        }
        self.write(&bytes)
    }

    /// Prints one result, as JSON or as `text`.
    pub(crate) fn item(&self, item: &impl Serialize, text: impl Display) -> Result {
        if self.json { self.json_lines([item]) } else { self.line(text) }
    }

    /// Prints a list. People are told `when_empty` on standard error in place of a bare header.
    pub(crate) fn list<T: Listed>(&self, items: &[T], when_empty: &str) -> Result {
        if self.json {
            self.json_lines(items)
        } else if items.is_empty() {
            note(when_empty);
            Ok(())
        } else {
            self.line(listing(items))
        }
    }
}

/// Prints a line on standard error.
pub(crate) fn note(text: impl Display) {
    if crate::logging::divert(&text) {
        return;
    }
    // There is nowhere left to report that standard error failed.
    let _ = writeln!(io::stderr().lock(), "{text}");
}

pub(crate) fn listing<T: Listed>(items: &[T]) -> String {
    table(T::HEADER, items.iter().map(Listed::cells))
}

/// Aligns rows under a header, which may be empty.
pub(crate) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if !header.is_empty() {
        table.set_header(header);
    }
    for row in rows {
        table.add_row(row.iter().map(|cell| one_line(cell)));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// Aligns labelled values, leaving out the empty ones.
pub(crate) fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let filled = fields.into_iter().filter(|(_, value)| !value.is_empty());
    table(&[], filled.map(|(label, value)| vec![label.to_owned(), value]))
}

pub(crate) fn indent(text: &str) -> String {
    text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

/// Escapes control characters, so that a name can neither break a table nor drive the terminal.
pub(crate) fn one_line(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() { result.extend(character.escape_default()) } else { result.push(character) }
    }
    result
}

/// `None` is a size that a node did not tell.
pub(crate) fn size(bytes: Option<u64>) -> String {
    bytes.map_or_else(|| "?".to_owned(), |bytes| indicatif::HumanBytes(bytes).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_align_wide_characters_and_escape_control_characters() {
        let rows = [vec!["注文".to_owned(), "1".to_owned()], vec!["a\nb".to_owned(), "2".to_owned()]];
        assert_eq!(table(&["NAME", "ID"], rows), "NAME  ID\n注文  1\na\\nb  2");
    }
}
