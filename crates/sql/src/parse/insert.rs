//! `INSERT ... VALUES` and `TRUNCATE`.

use metasrv_catalog::{Insert, InsertConflict, Overriding, Task, Truncate};
use metasrv_types::Expr;
use sqlparser::tokenizer::Token;

use super::Reader;
use super::words::{Words, is_word};
use crate::error::{Refusal, Result};

impl Reader<'_, '_> {
    pub(super) fn insert(&mut self) -> Result<Task> {
        self.expect("INTO")?;
        let table = self.qualified_name()?;
        // Only the clauses that are refused below could use an alias.
        self.after("AS", |reader| reader.name())?;
        self.refuse_query()?;
        let columns = self.optional_names()?;
        let overrides =
            [("OVERRIDING SYSTEM VALUE", Overriding::SystemValue), ("OVERRIDING USER VALUE", Overriding::UserValue)];
        let overriding = self.choose(&overrides).unwrap_or_default();
        self.refuse_query()?;
        let rows = if columns.is_empty() && self.eat("DEFAULT VALUES") {
            vec![Vec::new()]
        } else {
            self.expect("VALUES")?;
            self.comma_separated(|reader| reader.list(Self::cell))?
        };
        let on_conflict = self.after("ON CONFLICT", Self::on_conflict)?.unwrap_or_default();
        self.refuse_in("INSERT", &["RETURNING", "UNION", "INTERSECT", "EXCEPT", "ORDER BY", "LIMIT"])?;
        Ok(Task::Insert(Insert { table, columns, rows, overriding, on_conflict }))
    }

    fn refuse_query(&self) -> Result<()> {
        let mut tokens = (self.index()..).map(|index| &self.token_at(index).token);
        let first = tokens.find(|token| **token != Token::LParen).unwrap_or(&Token::EOF);
        if ["SELECT", "WITH", "TABLE"].iter().any(|word| is_word(first, word)) {
            return Err(Refusal::unsupported(self.start, "INSERT ... SELECT"));
        }
        Ok(())
    }

    /// An expression, or `None` for `DEFAULT`.
    pub(super) fn cell(&mut self) -> Result<Option<Expr>> {
        if self.eat("DEFAULT") { Ok(None) } else { self.expr().map(Some) }
    }

    fn on_conflict(&mut self) -> Result<InsertConflict> {
        self.refuse_in("ON CONFLICT", &["ON CONSTRAINT"])?;
        let at = self.here();
        let targets = if self.sees_token(&Token::LParen) { self.list(Self::expr)? } else { Vec::new() };
        self.refuse_in("ON CONFLICT", &["WHERE", "DO UPDATE"])?;
        self.expect("DO NOTHING")?;
        let column = |target| match target {
            Expr::Column(name) => Ok(name),
            _ => Err(Refusal::unsupported(at, "ON CONFLICT on an expression")),
        };
        Ok(InsertConflict::DoNothing { columns: targets.into_iter().map(column).collect::<Result<_>>()? })
    }

    pub(super) fn truncate(&mut self) -> Result<Task> {
        self.eat("TABLE");
        let names = self.comma_separated(Self::relation)?;
        let restart_identity = self.choose(&[("RESTART IDENTITY", true), ("CONTINUE IDENTITY", false)]) == Some(true);
        Ok(Task::Truncate(Truncate { names, restart_identity, cascade: self.cascade() }))
    }
}
