//! `ALTER TABLE`.

use metasrv_catalog::{AlterAction, AlterTable, ColumnAction, SequenceOptions, Task};
use sqlparser::tokenizer::Token;

use super::not_null::NotNull;
use super::table::Column;
use super::words::Words;
use super::{OWNERS_IGNORED, Reader, STORAGE_IGNORED};
use crate::error::{Refusal, Result};

#[rustfmt::skip]
const UNSUPPORTED_ACTIONS: &[&str] = &[
    "ATTACH PARTITION", "DETACH PARTITION", "INHERIT", "NO INHERIT", "OF", "NOT OF", "OPTIONS", "REPLICA IDENTITY",
    "SET LOGGED", "SET UNLOGGED", "ENABLE ROW LEVEL SECURITY", "DISABLE ROW LEVEL SECURITY",
    "FORCE ROW LEVEL SECURITY", "NO FORCE ROW LEVEL SECURITY", "ENABLE TRIGGER", "ENABLE ALWAYS", "ENABLE REPLICA",
    "DISABLE TRIGGER", "ENABLE RULE", "DISABLE RULE",
];

impl Reader<'_, '_> {
    /// Gives no task if every action is one that is ignored.
    pub(super) fn alter_table(&mut self) -> Result<Option<Task>> {
        self.refuse(&["ALL IN TABLESPACE"])?;
        let if_exists = self.eat("IF EXISTS");
        let name = self.relation()?;
        let actions: Vec<_> = if self.eat("RENAME") {
            vec![self.rename()?]
        } else if self.eat("SET SCHEMA") {
            vec![AlterAction::SetSchema(self.name()?)]
        } else if self.eat("PARTITION") {
            vec![AlterAction::Repartition(self.partition()?)]
        } else {
            self.comma_separated(Self::table_action)?.into_iter().flatten().collect()
        };
        Ok((!actions.is_empty()).then_some(Task::AlterTable(AlterTable { name, if_exists, actions })))
    }

    fn rename(&mut self) -> Result<AlterAction> {
        if self.eat("TO") {
            return self.name().map(AlterAction::Rename);
        }
        let constraint = self.choose(&[("CONSTRAINT", true), ("COLUMN", false)]) == Some(true);
        let from = self.name()?;
        self.expect("TO")?;
        let to = self.name()?;
        Ok(if constraint { AlterAction::RenameConstraint { from, to } } else { AlterAction::RenameColumn { from, to } })
    }

    fn table_action(&mut self) -> Result<Option<AlterAction>> {
        self.refuse_in("ALTER TABLE", UNSUPPORTED_ACTIONS)?;
        Ok(Some(if self.eat("ADD") {
            self.add()?
        } else if self.eat("DROP CONNECTOR") {
            AlterAction::DropConnector
        } else if self.eat("DROP CONSTRAINT") {
            AlterAction::DropConstraint {
                if_exists: self.eat("IF EXISTS"),
                name: self.name()?,
                cascade: self.cascade(),
            }
        } else if self.eat_any(&["DROP COLUMN", "DROP"]) {
            AlterAction::DropColumn { if_exists: self.eat("IF EXISTS"), name: self.name()?, cascade: self.cascade() }
        } else if self.eat("VALIDATE CONSTRAINT") {
            AlterAction::ValidateConstraint { name: self.name()? }
        } else if self.eat("ALTER CONSTRAINT") {
            self.alter_constraint()?
        } else if self.eat_any(&["ALTER COLUMN", "ALTER"]) {
            let name = self.name()?;
            return Ok(self.column_action()?.map(|action| AlterAction::AlterColumn { name, action }));
        } else {
            return self.ignored_table_action().map(|()| None);
        }))
    }

    fn add(&mut self) -> Result<AlterAction> {
        match self.not_null_constraint()? {
            Some(NotNull { at, not_valid: true, .. }) => {
                Err(Refusal::unsupported(at, "NOT NULL ... NOT VALID")
                    .hint("write CHECK (column IS NOT NULL) NOT VALID"))
            }
            Some(NotNull { name, column, .. }) => {
                let action = name.map_or(ColumnAction::SetNotNull, ColumnAction::SetNamedNotNull);
                Ok(AlterAction::AlterColumn { name: column, action })
            }
            None if self.sees_table_constraint() => self.add_constraint(),
            None => self.add_column(),
        }
    }

    fn add_column(&mut self) -> Result<AlterAction> {
        self.eat("COLUMN");
        let if_not_exists = self.eat("IF NOT EXISTS");
        match self.column()? {
            Column { time_index: Some(at), .. } => Err(Refusal::unsupported(at, "adding a TIME INDEX to a table")),
            Column { definition, constraints, time_index: None } => {
                Ok(AlterAction::AddColumn { column: definition, constraints, if_not_exists })
            }
        }
    }

    fn ignored_table_action(&mut self) -> Result<()> {
        if self.eat("OWNER TO") {
            self.session.warn(self.start, OWNERS_IGNORED);
            self.label().map(drop)
        } else if self.eat_any(&["SET TABLESPACE", "SET ACCESS METHOD", "CLUSTER ON"]) {
            self.ignore_storage_name()
        } else if self.eat_any(&["SET WITHOUT CLUSTER", "SET WITHOUT OIDS"]) {
            self.warn(STORAGE_IGNORED);
            Ok(())
        } else if self.eat_any(&["SET", "RESET"]) {
            let options = self.list(|reader| Ok((reader.here(), reader.storage_option()?)))?;
            options.iter().try_for_each(|(at, option)| self.ignore_table_option(*at, &option.name))
        } else {
            self.unexpected("ADD, DROP, ALTER, RENAME or another action")
        }
    }

    fn column_action(&mut self) -> Result<Option<ColumnAction>> {
        self.refuse_in("ALTER COLUMN", &["DROP EXPRESSION", "SET EXPRESSION", "OPTIONS"])?;
        Ok(Some(if self.eat_any(&["TYPE", "SET DATA TYPE"]) {
            let (data_type, collation) = (self.type_name()?, self.collation()?);
            ColumnAction::SetType { data_type, collation, using: self.after("USING", Self::expr)? }
        } else if self.eat("SET DEFAULT") {
            ColumnAction::SetDefault(self.expr()?)
        } else if self.eat("DROP DEFAULT") {
            ColumnAction::DropDefault
        } else if self.eat("SET NOT NULL") {
            ColumnAction::SetNotNull
        } else if self.eat("DROP NOT NULL") {
            ColumnAction::DropNotNull
        } else if self.eat("ADD GENERATED") {
            ColumnAction::AddIdentity(self.identity()?)
        } else if self.eat("DROP IDENTITY") {
            ColumnAction::DropIdentity { if_exists: self.eat("IF EXISTS") }
        } else if self.ignore_storage_change()? {
            return Ok(None);
        } else if self.sees("SET") || self.sees("RESTART") {
            self.set_identity()?
        } else {
            return self.unexpected("TYPE, SET, DROP, ADD GENERATED or RESTART");
        }))
    }

    /// Takes a change to how a column or an index is stored or analysed, if one stands here.
    pub(super) fn ignore_storage_change(&mut self) -> Result<bool> {
        if self.eat_any(&["SET STORAGE", "SET COMPRESSION"]) {
            self.label()?;
        } else if self.eat("SET STATISTICS") {
            if !self.eat("DEFAULT") {
                self.integer()?;
            }
        } else if self.peek_nth_token_ref(1).token == Token::LParen && self.eat_any(&["SET", "RESET"]) {
            self.list(Self::storage_option)?;
        } else {
            return Ok(false);
        }
        self.warn(STORAGE_IGNORED);
        Ok(true)
    }

    fn set_identity(&mut self) -> Result<ColumnAction> {
        let (mut kind, mut options) = (None, SequenceOptions::default());
        while self.sees("RESTART") || self.eat("SET") {
            if self.eat("GENERATED") {
                kind = Some(self.identity_kind()?);
            } else if !self.sequence_option(&mut options)? {
                return self.unexpected("DEFAULT, NOT NULL, DATA TYPE, GENERATED or a sequence option");
            }
        }
        Ok(ColumnAction::SetIdentity { kind, options: Box::new(options) })
    }
}
