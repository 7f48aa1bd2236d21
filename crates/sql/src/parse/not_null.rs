//! `NOT NULL` as a constraint of its own, which PostgreSQL has since version 18. Here it stays a property of its column.

use sqlparser::tokenizer::Location;

use super::Reader;
use super::words::{Words, is_word};
use crate::error::Result;

/// `[CONSTRAINT name] NOT NULL column [NO INHERIT] [NOT VALID]`
pub(super) struct NotNull {
    pub at: Location,
    pub name: Option<String>,
    pub column: String,
    pub not_valid: bool,
}

impl Reader<'_, '_> {
    pub(super) fn not_null_constraint(&mut self) -> Result<Option<NotNull>> {
        let start = if self.sees("CONSTRAINT") { 2 } else { 0 };
        if ![(start, "NOT"), (start + 1, "NULL")]
            .iter()
            .all(|(at, word)| is_word(&self.peek_nth_token_ref(*at).token, word))
        {
            return Ok(None);
        }
        let at = self.here();
        let name = self.after("CONSTRAINT", |reader| reader.name())?;
        self.expect("NOT NULL")?;
        let (column, not_valid) = (self.name()?, self.eat("NOT VALID"));
        self.ignore_no_inherit();
        Ok(Some(NotNull { at, name, column, not_valid: not_valid || self.eat("NOT VALID") }))
    }

    pub(super) fn ignore_no_inherit(&mut self) {
        if self.eat("NO INHERIT") {
            self.warn("NO INHERIT is ignored: no table inherits from another");
        }
    }
}
