//! `CREATE INDEX` and `ALTER INDEX`.

use metasrv_catalog::{CreateIndex, Index, IndexKey, IndexMethod, IndexTarget, RenameIndex, Task};
use metasrv_types::Expr;
use sqlparser::tokenizer::Token;

use super::Reader;
use super::words::Words;
use crate::error::{Refusal, Result};

impl Reader<'_, '_> {
    pub(super) fn create_index(&mut self, unique: bool) -> Result<Task> {
        self.ignore_concurrently();
        let if_not_exists = self.eat("IF NOT EXISTS");
        let name = if !if_not_exists && self.sees("ON") { String::new() } else { self.name()? };
        self.expect("ON")?;
        let table = self.relation()?;
        let mut index = Index {
            name,
            unique,
            method: self.after("USING", Self::index_method)?.unwrap_or_default(),
            keys: self.list(Self::index_key)?,
            include: self.after("INCLUDE", Self::names)?.unwrap_or_default(),
            nulls_not_distinct: self.nulls_not_distinct(),
            storage: self.after("WITH", |reader| reader.list(Self::storage_option))?.unwrap_or_default(),
            ..Index::default()
        };
        self.after("TABLESPACE", Self::ignore_storage_name)?;
        index.predicate = self.after("WHERE", Self::expr)?.map(Box::new);
        Ok(Task::CreateIndex(CreateIndex { table, if_not_exists, index }))
    }

    pub(super) fn ignore_concurrently(&mut self) {
        if self.eat("CONCURRENTLY") {
            self.warn("CONCURRENTLY is not needed: writes go on while an index is built");
        }
    }

    fn index_method(&mut self) -> Result<IndexMethod> {
        let (at, name) = (self.here(), self.label()?);
        IndexMethod::from_name(&name).ok_or_else(|| Refusal::unsupported(at, format_args!("the index method {name}")))
    }

    fn index_key(&mut self) -> Result<IndexKey> {
        let is_column = matches!(self.peek_token_ref().token, Token::Word(_))
            && !matches!(self.peek_nth_token_ref(1).token, Token::LParen | Token::Period);
        let (expr, collation) = match if is_column { Expr::Column(self.name()?) } else { self.expr()? } {
            Expr::Collate { expr, collation } => (*expr, Some(collation)),
            expr => (expr, self.collation()?),
        };
        let mut key = IndexKey::new(match expr {
            Expr::Column(name) => IndexTarget::Column(name),
            expr => IndexTarget::Expression(Box::new(expr)),
        });
        key.collation = collation;
        let ordering = ["ASC", "DESC", "NULLS FIRST", "NULLS LAST"];
        if matches!(self.peek_token_ref().token, Token::Word(_)) && !ordering.iter().any(|phrase| self.sees(phrase)) {
            key.operator_class = Some(self.builtin_name("operator class")?);
            if self.sees_token(&Token::LParen) {
                return Err(Refusal::unsupported(self.here(), "a parameter of an operator class"));
            }
        }
        key.descending = self.choose(&[("DESC", true), ("ASC", false)]).unwrap_or(false);
        key.nulls_first = self.choose(&[("NULLS FIRST", true), ("NULLS LAST", false)]);
        Ok(key)
    }

    pub(super) fn alter_index(&mut self) -> Result<Option<Task>> {
        self.refuse(&["ALL IN TABLESPACE"])?;
        let (if_exists, name) = (self.eat("IF EXISTS"), self.qualified_name()?);
        self.refuse(&["ATTACH PARTITION", "DEPENDS ON EXTENSION", "NO DEPENDS ON EXTENSION"])?;
        if self.eat("RENAME TO") {
            return Ok(Some(Task::RenameIndex(RenameIndex { name, if_exists, to: self.name()? })));
        }
        if self.eat_any(&["ALTER COLUMN", "ALTER"]) {
            self.integer()?;
        }
        if self.after("SET TABLESPACE", Self::ignore_storage_name)?.is_some() || self.ignore_storage_change()? {
            Ok(None)
        } else {
            self.unexpected("RENAME TO, SET or RESET")
        }
    }
}
