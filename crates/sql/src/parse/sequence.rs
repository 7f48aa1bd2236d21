//! Sequences, identity columns and enums.

use metasrv_catalog::{
    AlterEnum, AlterSequence, CreateEnum, CreateSequence, EnumAction, Identity, IdentityDefinition, LabelPosition,
    OwnedBy, SequenceAction, SequenceOptions, Task,
};
use sqlparser::tokenizer::Token;

use super::words::Words;
use super::{Reader, STORAGE_IGNORED, set_once};
use crate::error::{Refusal, Result};

impl Reader<'_, '_> {
    pub(super) fn create_sequence(&mut self, unlogged: bool) -> Result<Task> {
        if unlogged {
            self.warn(STORAGE_IGNORED);
        }
        let (if_not_exists, name) = (self.eat("IF NOT EXISTS"), self.qualified_name()?);
        Ok(Task::CreateSequence(CreateSequence { name, if_not_exists, options: self.sequence_options()? }))
    }

    pub(super) fn alter_sequence(&mut self) -> Result<Option<Task>> {
        let (if_exists, name) = (self.eat("IF EXISTS"), self.qualified_name()?);
        let action = if self.eat("RENAME TO") {
            SequenceAction::Rename(self.name()?)
        } else if self.eat("SET SCHEMA") {
            SequenceAction::SetSchema(self.name()?)
        } else if self.eat_any(&["SET LOGGED", "SET UNLOGGED"]) {
            self.warn(STORAGE_IGNORED);
            return Ok(None);
        } else if self.at_end() {
            return self.unexpected("a sequence option");
        } else {
            SequenceAction::Options(Box::new(self.sequence_options()?))
        };
        Ok(Some(Task::AlterSequence(AlterSequence { name, if_exists, action })))
    }

    fn sequence_options(&mut self) -> Result<SequenceOptions> {
        let mut options = SequenceOptions::default();
        while self.sequence_option(&mut options)? {}
        Ok(options)
    }

    /// Takes one option, if one stands here.
    pub(super) fn sequence_option(&mut self, options: &mut SequenceOptions) -> Result<bool> {
        let at = self.here();
        let numbers = [
            ("INCREMENT BY", "INCREMENT", &mut options.increment),
            ("START WITH", "START", &mut options.start),
            ("MINVALUE", "MINVALUE", &mut options.min),
            ("MAXVALUE", "MAXVALUE", &mut options.max),
            ("CACHE", "CACHE", &mut options.cache),
        ];
        if let Some((_, clause, place)) = numbers.into_iter().find(|(long, short, _)| self.eat_any(&[long, short])) {
            set_once(place, self.integer()?, at, clause)?;
        } else if self.eat("RESTART") {
            if self.eat("WITH") || matches!(self.peek_token_ref().token, Token::Number(..) | Token::Minus | Token::Plus)
            {
                set_once(&mut options.restart_with, self.integer()?, at, "RESTART")?;
            } else {
                options.restart = true;
            }
        } else if self.eat("NO MINVALUE") {
            options.no_min = true;
        } else if self.eat("NO MAXVALUE") {
            options.no_max = true;
        } else if let Some(cycle) = self.choose(&[("CYCLE", true), ("NO CYCLE", false)]) {
            set_once(&mut options.cycle, cycle, at, "CYCLE")?;
        } else if self.eat("AS") {
            set_once(&mut options.data_type, self.type_name()?, at, "AS")?;
        } else if self.eat("OWNED BY") {
            set_once(&mut options.owned_by, self.owned_by()?, at, "OWNED BY")?;
        } else {
            return Ok(false);
        }
        let twice = [
            options.no_min && options.min.is_some(),
            options.no_max && options.max.is_some(),
            options.restart && options.restart_with.is_some(),
        ];
        if twice.contains(&true) {
            return Err(Refusal::syntax(at, "this sequence option contradicts an earlier one: remove one"));
        }
        Ok(true)
    }

    fn owned_by(&mut self) -> Result<OwnedBy> {
        if self.peek_nth_token_ref(1).token != Token::Period && self.eat("NONE") {
            return Ok(OwnedBy::None);
        }
        self.column_reference().map(|(table, column)| OwnedBy::Column { table, column })
    }

    /// What follows `GENERATED`.
    pub(super) fn identity(&mut self) -> Result<Box<IdentityDefinition>> {
        let at = self.get_current_token().span.start;
        let kind = self.identity_kind()?;
        self.expect("AS")?;
        if self.sees_token(&Token::LParen) {
            return Err(Refusal::unsupported(at, "a generated column"));
        }
        self.expect("IDENTITY")?;
        let mut identity = IdentityDefinition { kind, sequence_name: None, options: SequenceOptions::default() };
        if self.consume_token(&Token::LParen) {
            while !self.consume_token(&Token::RParen) {
                let at = self.here();
                if self.eat("SEQUENCE NAME") {
                    let name = self.dotted_name(3)?.pop().unwrap_or_default();
                    set_once(&mut identity.sequence_name, name, at, "SEQUENCE NAME")?;
                } else if self.eat_any(&["LOGGED", "UNLOGGED"]) {
                    self.warn(STORAGE_IGNORED);
                } else if !self.sequence_option(&mut identity.options)? {
                    return self.unexpected("a sequence option or )");
                }
            }
        }
        Ok(Box::new(identity))
    }

    pub(super) fn identity_kind(&mut self) -> Result<Identity> {
        let kind = self.choose(&[("ALWAYS", Identity::Always), ("BY DEFAULT", Identity::ByDefault)]);
        kind.map_or_else(|| self.unexpected("ALWAYS or BY DEFAULT"), Ok)
    }

    pub(super) fn create_enum(&mut self) -> Result<Task> {
        let name = self.qualified_name()?;
        if self.eat("AS ENUM") {
            Ok(Task::CreateEnum(CreateEnum { name, labels: self.list_or_empty(|reader| reader.string())? }))
        } else if self.sees("AS") || self.sees_token(&Token::LParen) || self.at_end() {
            Err(Refusal::unsupported(self.start, "CREATE TYPE, other than AS ENUM,"))
        } else {
            self.unexpected("AS ENUM")
        }
    }

    pub(super) fn alter_enum(&mut self) -> Result<Task> {
        let name = self.qualified_name()?;
        let action = if self.eat("ADD VALUE") {
            let (if_not_exists, label) = (self.eat("IF NOT EXISTS"), self.string()?);
            let position = match self.choose(&[("BEFORE", true), ("AFTER", false)]) {
                Some(true) => LabelPosition::Before(self.string()?),
                Some(false) => LabelPosition::After(self.string()?),
                None => LabelPosition::Last,
            };
            EnumAction::AddValue { label, if_not_exists, position }
        } else if self.eat("RENAME VALUE") {
            let from = self.string()?;
            self.expect("TO")?;
            EnumAction::RenameValue { from, to: self.string()? }
        } else if self.eat("RENAME TO") {
            EnumAction::Rename(self.name()?)
        } else if self.eat("SET SCHEMA") {
            EnumAction::SetSchema(self.name()?)
        } else {
            self.refuse_in(
                "ALTER TYPE",
                &["ADD ATTRIBUTE", "DROP ATTRIBUTE", "ALTER ATTRIBUTE", "RENAME ATTRIBUTE", "SET"],
            )?;
            return self.unexpected("ADD VALUE, RENAME or SET SCHEMA");
        };
        Ok(Task::AlterEnum(AlterEnum { name, action }))
    }
}
