//! `CREATE TABLE`, and the column definitions that `ALTER TABLE` shares.

use metasrv_catalog::{ColumnDefinition, ConstraintDefinition, CreateTable, LikeTable, StorageOption, TableFeed, Task};
use metasrv_types::{Expr, PartitionRule, QualifiedName};
use sqlparser::tokenizer::{Location, Token};

use super::expr::relation_name;
use super::not_null::NotNull;
use super::settings::boolean;
use super::words::{Words, is_word};
use super::{Reader, STORAGE_IGNORED, set_once};
use crate::error::{Refusal, Result};

/// PostgreSQL's storage parameters for tables, apart from those that start with `autovacuum_` or `toast.`.
const STORAGE_PARAMETERS: &[&str] = &[
    "fillfactor",
    "log_autovacuum_min_duration",
    "oids",
    "parallel_workers",
    "toast_tuple_target",
    "user_catalog_table",
    "vacuum_index_cleanup",
    "vacuum_max_eager_freeze_failure_rate",
    "vacuum_truncate",
];

/// A column, with what was written on it but belongs to its table.
pub(super) struct Column {
    pub definition: ColumnDefinition,
    pub constraints: Vec<ConstraintDefinition>,
    pub time_index: Option<Location>,
}

impl Reader<'_, '_> {
    pub(super) fn create_table(&mut self, unlogged: bool) -> Result<Task> {
        let if_not_exists = self.eat("IF NOT EXISTS");
        let mut table = CreateTable { if_not_exists, ..CreateTable::new(self.qualified_name()?, Vec::new()) };
        self.refuse_other_table_forms()?;
        let star = self.here();
        let all_columns = self.consume_tokens(&[Token::LParen, Token::Mul, Token::RParen]);
        let mut not_nulls = Vec::new();
        if !all_columns {
            self.list_or_empty(|reader| match reader.not_null_constraint()? {
                None => reader.table_element(&mut table),
                found => {
                    not_nulls.extend(found);
                    Ok(())
                }
            })?;
        }
        let (mut partition, mut feed, mut relation, mut skip_wal) = (None, None, None, unlogged.then_some(true));
        while !self.at_end() {
            let at = self.here();
            self.refuse(&["INHERITS", "ON COMMIT"])?;
            if self.eat("PARTITION") {
                set_once(&mut partition, self.partition()?, at, "PARTITION")?;
            } else if self.eat("WITH") {
                self.table_options(&mut table, &mut skip_wal, &mut relation)?;
            } else if self.eat_any(&["TABLESPACE", "USING"]) {
                self.ignore_storage_name()?;
            } else if self.eat("FROM") {
                set_once(&mut feed, self.table_feed()?, at, "FROM")?;
            } else if !self.eat("WITHOUT OIDS") {
                break;
            }
        }
        if feed.is_none() && (all_columns || relation.is_some()) {
            return Err(Refusal::syntax(star, "(*) and relation need a source: add FROM source TABLE 'schema.table'"));
        }
        // A new table has no rows, so NOT VALID leaves nothing unchecked.
        not_nulls.into_iter().try_for_each(|not_null| set_not_null(&mut table, not_null))?;
        table.from = feed.map(|feed| Box::new(TableFeed { all_columns, relation: relation == Some(true), ..feed }));
        table.partition = partition.unwrap_or_default();
        table.wal.skip_wal = skip_wal.unwrap_or(false);
        Ok(Task::CreateTable(table))
    }

    fn refuse_other_table_forms(&self) -> Result<()> {
        self.refuse(&["PARTITION OF"])?;
        if self.sees("OF") {
            return Err(Refusal::unsupported(self.here(), "CREATE TABLE ... OF a type"));
        }
        let mut depth = 0_isize;
        for token in (self.index()..).map(|index| self.token_at(index)).take_while(|token| token.token != Token::EOF) {
            match &token.token {
                Token::LParen => depth += 1,
                Token::RParen => depth -= 1,
                // A second statement is here only because a semicolon is missing.
                word if depth == 0 && is_word(word, "CREATE") => break,
                word if depth == 0 && is_word(word, "AS") => {
                    return Err(Refusal::unsupported(token.span.start, "CREATE TABLE ... AS"));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn table_element(&mut self, table: &mut CreateTable) -> Result<()> {
        let at = self.here();
        if self.eat("LIKE") {
            table.like.push(self.like(table.columns.len() as u32)?);
        } else if self.eat("TIME INDEX") {
            self.expect_token(&Token::LParen)?;
            set_once(&mut table.time_index, self.name()?, at, "TIME INDEX")?;
            self.expect_token(&Token::RParen)?;
        } else if self.sees_table_constraint() {
            table.constraints.push(self.table_constraint()?);
        } else {
            let Column { definition, constraints, time_index } = self.column()?;
            if let Some(at) = time_index {
                set_once(&mut table.time_index, definition.name.clone(), at, "TIME INDEX")?;
            }
            table.columns.push(definition);
            table.constraints.extend(constraints);
        }
        Ok(())
    }

    fn like(&mut self, position: u32) -> Result<LikeTable> {
        let mut included = [false; 5];
        let table = self.qualified_name()?;
        while let Some(including) = self.choose(&[("INCLUDING", true), ("EXCLUDING", false)]) {
            let parts = ["DEFAULTS", "CONSTRAINTS", "INDEXES", "IDENTITY", "COMMENTS"];
            if let Some(part) = parts.iter().position(|part| self.eat(part)) {
                included[part] = including;
            } else if self.eat("ALL") {
                included.fill(including);
            } else if !self.eat_any(&["COMPRESSION", "GENERATED", "STATISTICS", "STORAGE"]) {
                // No table has any of those four, so there is nothing to copy.
                return self.unexpected("ALL, DEFAULTS, CONSTRAINTS, INDEXES, IDENTITY or COMMENTS");
            }
        }
        let [defaults, constraints, indexes, identity, comments] = included;
        Ok(LikeTable { table, position, defaults, constraints, indexes, identity, comments })
    }

    pub(super) fn column(&mut self) -> Result<Column> {
        let definition = ColumnDefinition::new(self.name()?, self.type_name()?);
        let mut column = Column { definition, constraints: Vec::new(), time_index: None };
        while matches!(self.peek_token_ref().token, Token::Word(_)) {
            let name = self.after("CONSTRAINT", |reader| reader.name())?;
            let is_not_null = self.sees("NOT NULL");
            if let Some(kind) = self.column_constraint(&column.definition.name)? {
                column.constraints.push(self.constraint_attributes(name, kind, false)?);
            } else if !self.column_option(&mut column)? {
                return if name.is_some() { self.unexpected("a constraint") } else { Ok(column) };
            } else if is_not_null && name.is_some() {
                // PostgreSQL keeps no name of a default or an identity either.
                column.definition.not_null_name = name;
            }
        }
        Ok(column)
    }

    fn column_option(&mut self, column: &mut Column) -> Result<bool> {
        let (at, definition) = (self.here(), &mut column.definition);
        if let Some(nullable) = self.choose(&[("NOT NULL", false), ("NULL", true)]) {
            if definition.nullable.replace(nullable) == Some(!nullable) {
                return Err(Refusal::syntax(at, format!("column {} is both NULL and NOT NULL", definition.name)));
            }
            self.ignore_no_inherit();
        } else if self.eat("DEFAULT") {
            let mut default = self.expr()?;
            // In `DEFAULT 'a' COLLATE "C"` the collation is the column's.
            if self.get_current_token().token != Token::RParen
                && let Expr::Collate { expr, collation } = default
            {
                set_once(&mut definition.collation, collation, at, "COLLATE")?;
                default = *expr;
            }
            set_once(&mut definition.default, default, at, "DEFAULT")?;
        } else if self.eat("GENERATED") {
            set_once(&mut definition.identity, self.identity()?, at, "GENERATED")?;
        } else if let Some(collation) = self.collation()? {
            set_once(&mut definition.collation, collation, at, "COLLATE")?;
        } else if self.eat("TIME INDEX") {
            set_once(&mut column.time_index, at, at, "TIME INDEX")?;
        } else if self.eat_any(&["STORAGE", "COMPRESSION"]) {
            self.ignore_storage_name()?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    pub(super) fn partition(&mut self) -> Result<PartitionRule> {
        let at = self.get_current_token().span.start;
        if self.eat("ON COLUMNS") {
            return Ok(PartitionRule::Range { columns: self.names()?, partitions: self.list(Self::expr)? });
        }
        if self.sees("BY RANGE") || self.sees("BY LIST") {
            let refusal = Refusal::unsupported(at, "PARTITION BY RANGE or LIST");
            return Err(refusal.hint("write PARTITION ON COLUMNS (a) (a < 10, a >= 10)"));
        }
        if !self.eat("BY HASH") {
            return self.unexpected("BY HASH or ON COLUMNS");
        }
        let columns = self.names()?;
        if !self.eat("PARTITIONS") {
            return Err(Refusal::unsupported(at, "PARTITION BY HASH without a count").hint("add PARTITIONS 4, say"));
        }
        let at = self.here();
        let partitions = u32::try_from(self.integer()?)
            .map_err(|_| Refusal::syntax(at, "the number of partitions is out of range"))?;
        Ok(PartitionRule::Hash { columns, partitions })
    }

    fn table_options(
        &mut self,
        table: &mut CreateTable,
        skip_wal: &mut Option<bool>,
        relation: &mut Option<bool>,
    ) -> Result<()> {
        let options = self.list(|reader| {
            let at = reader.here();
            if !reader.eat("ON_PHYSICAL_TABLE") {
                return Ok(Some((at, reader.storage_option()?)));
            }
            set_once(&mut table.on_physical_table, reader.physical_table()?.into(), at, "on_physical_table")?;
            Ok(None)
        })?;
        for (at, option) in options.into_iter().flatten() {
            if option.name == "relation" {
                let value = boolean(&option.value).ok_or_else(|| Refusal::syntax(at, "relation must be true or false"));
                set_once(relation, value?, at, "relation")?;
                continue;
            }
            if option.name != "skip_wal" {
                self.ignore_table_option(at, &option.name)?;
                continue;
            }
            let skip = boolean(&option.value).ok_or_else(|| Refusal::syntax(at, "skip_wal must be true or false"))?;
            if skip_wal.replace(skip) == Some(!skip) {
                return Err(Refusal::syntax(at, "skip_wal is both true and false (UNLOGGED means true)"));
            }
        }
        Ok(())
    }

    /// `= name`, bare or in a string.
    fn physical_table(&mut self) -> Result<QualifiedName> {
        self.expect_token(&Token::Eq)?;
        if matches!(self.peek_token_ref().token, Token::Word(_)) {
            return self.qualified_name();
        }
        let (at, text) = (self.here(), self.string()?);
        relation_name(&text, self.session).map_err(|refusal| Refusal::syntax(at, refusal.message))
    }

    pub(super) fn ignore_table_option(&mut self, at: Location, name: &str) -> Result<()> {
        if STORAGE_PARAMETERS.contains(&name) || name.starts_with("autovacuum_") || name.starts_with("toast.") {
            self.session.warn(at, STORAGE_IGNORED);
            Ok(())
        } else if name == "on_physical_table" {
            Err(Refusal::unsupported(at, "changing on_physical_table"))
        } else if name == "skip_wal" {
            Err(Refusal::unsupported(at, "changing skip_wal"))
        } else {
            Err(Refusal::syntax(
                at,
                format!("unknown table option {name}: use skip_wal, on_physical_table or a storage parameter"),
            ))
        }
    }

    /// `name [= value]`. A name alone means true.
    pub(super) fn storage_option(&mut self) -> Result<StorageOption> {
        let name = self.parameter_name()?;
        let value = if self.consume_token(&Token::Eq) { self.parameter_value()? } else { "true".to_owned() };
        Ok(StorageOption { name, value })
    }

    /// Takes the name of a tablespace, access method, storage mode or the like.
    pub(super) fn ignore_storage_name(&mut self) -> Result<()> {
        self.warn(STORAGE_IGNORED);
        self.label().map(drop)
    }
}

fn set_not_null(table: &mut CreateTable, NotNull { at, name, column, .. }: NotNull) -> Result<()> {
    match table.columns.iter_mut().find(|definition| definition.name == column) {
        Some(definition) => {
            (definition.nullable, definition.not_null_name) = (Some(false), name.or(definition.not_null_name.take()));
        }
        None if table.like.is_empty() => return Err(Refusal::syntax(at, format!("column {column} does not exist"))),
        None => return Err(Refusal::unsupported(at, "a NOT NULL constraint on a column that LIKE copies")),
    }
    Ok(())
}
