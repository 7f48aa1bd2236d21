//! `UPDATE`, with expressions of the row alone.

use metasrv_catalog::{Task, Update};
use metasrv_types::Expr;
use sqlparser::tokenizer::Token;

use super::Reader;
use super::words::{Words, is_word};
use crate::error::{Refusal, Result};

const ROW_ALONE: &str = "an UPDATE may use only the row that it changes";

impl Reader<'_, '_> {
    pub(super) fn update(&mut self) -> Result<Task> {
        self.refuse_other_rows()?;
        let table = self.relation()?;
        let alias = if self.eat("AS") || !self.sees("SET") { Some(self.name()?) } else { None };
        // As in PostgreSQL, an alias hides the table's own name.
        let own_name = || vec![table.database.clone(), table.schema.clone(), table.name.clone()];
        self.session.row_name = Some(alias.map_or_else(own_name, |alias| vec![alias]));
        self.expect("SET")?;
        let assignments = self.comma_separated(Self::assignment)?.concat();
        self.refuse_in("UPDATE", &["WHERE CURRENT OF"])?;
        let filter = self.after("WHERE", Self::expr)?;
        self.refuse_in("UPDATE", &["RETURNING"])?;
        Ok(Task::Update(Update { table, assignments, filter }))
    }

    /// Looks ahead, because the expressions that come before a `FROM` refer to its tables and would be refused first.
    fn refuse_other_rows(&self) -> Result<()> {
        let mut depth = 0_usize;
        for index in self.index().. {
            let (previous, found) = (&self.token_at(index - 1).token, self.token_at(index));
            let is = |word| is_word(&found.token, word) && *previous != Token::Period;
            let refuse = |what| Err(Refusal::unsupported(found.span.start, what).hint(ROW_ALONE));
            match found.token {
                Token::EOF => break,
                Token::LParen => depth += 1,
                Token::RParen => depth = depth.saturating_sub(1),
                _ if is("SELECT") => return refuse("a subquery in UPDATE"),
                _ if is("FROM") && depth == 0 && !is_word(previous, "DISTINCT") => {
                    return refuse("UPDATE ... FROM (a join)");
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// `a = value`, or `(a, b) = [ROW] (value, value)`.
    fn assignment(&mut self) -> Result<Vec<(String, Option<Expr>)>> {
        if !self.sees_token(&Token::LParen) {
            let column = self.assigned_column()?;
            self.expect_token(&Token::Eq)?;
            return Ok(vec![(column, self.cell()?)]);
        }
        let columns = self.list(Self::assigned_column)?;
        self.expect_token(&Token::Eq)?;
        let (at, is_row) = (self.here(), self.eat("ROW"));
        let values = self.list(Self::cell)?;
        if values.len() != columns.len() {
            let message = format!("{} columns are given {} values: give each one value", columns.len(), values.len());
            return Err(Refusal::syntax(at, message));
        }
        if values.len() == 1 && !is_row {
            return Err(Refusal::syntax(at, "a list of one column takes ROW(value): or drop the parentheses"));
        }
        Ok(columns.into_iter().zip(values).collect())
    }

    fn assigned_column(&mut self) -> Result<String> {
        let at = self.here();
        let column = self.name()?;
        match self.peek_token_ref().token {
            Token::LBracket => Err(Refusal::unsupported(at, "UPDATE of a subscript").hint("assign the whole column")),
            Token::Period => Err(Refusal::syntax(at, "syntax error: after SET, name the column without its table")),
            _ => Ok(column),
        }
    }
}
