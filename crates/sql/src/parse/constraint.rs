//! Keys, checks and foreign keys, on a column or on a table.

use metasrv_catalog::{
    AlterAction, ConstraintDefinition, ConstraintKind, Deferral, ForeignKey, Key, ReferentialAction,
};
use sqlparser::tokenizer::Token;

use super::words::{Words, is_word};
use super::{Reader, set_once};
use crate::error::{Refusal, Result};

const KEYS: &[(&str, bool)] = &[("PRIMARY KEY", true), ("UNIQUE", false)];
const ENFORCEMENT: &[(&str, bool)] = &[("ENFORCED", true), ("NOT ENFORCED", false)];

impl Reader<'_, '_> {
    pub(super) fn sees_table_constraint(&self) -> bool {
        let next = &self.peek_nth_token_ref(1).token;
        ["CONSTRAINT", "PRIMARY", "UNIQUE", "CHECK", "FOREIGN"].iter().any(|word| self.sees(word))
            || self.sees("EXCLUDE") && (*next == Token::LParen || is_word(next, "USING"))
    }

    pub(super) fn table_constraint(&mut self) -> Result<ConstraintDefinition> {
        let name = self.after("CONSTRAINT", |reader| reader.name())?;
        self.constraint_named(name)
    }

    /// What follows `ALTER TABLE ... ADD`.
    pub(super) fn add_constraint(&mut self) -> Result<AlterAction> {
        let name = self.after("CONSTRAINT", |reader| reader.name())?;
        match self.choose(&[("PRIMARY KEY USING INDEX", true), ("UNIQUE USING INDEX", false)]) {
            Some(primary) => Ok(AlterAction::AddConstraintUsingIndex {
                name,
                primary,
                index: self.name()?,
                deferral: self.deferral()?,
            }),
            None => self.constraint_named(name).map(AlterAction::AddConstraint),
        }
    }

    fn constraint_named(&mut self, name: Option<String>) -> Result<ConstraintDefinition> {
        let kind = if let Some(primary) = self.choose(KEYS) {
            self.key(primary, None)?
        } else if self.eat("CHECK") {
            self.check()?
        } else if self.eat("FOREIGN KEY") {
            let columns = self.names()?;
            self.expect("REFERENCES")?;
            self.references(columns)?
        } else {
            self.refuse(&["EXCLUDE"])?;
            return self.unexpected("PRIMARY KEY, UNIQUE, CHECK or FOREIGN KEY");
        };
        self.constraint_attributes(name, kind, true)
    }

    /// What may follow a check or a foreign key, in any order. Only a table's constraint can be `NOT VALID`.
    pub(super) fn constraint_attributes(
        &mut self,
        name: Option<String>,
        kind: ConstraintKind,
        is_on_table: bool,
    ) -> Result<ConstraintDefinition> {
        let (mut definition, mut enforced) = (ConstraintDefinition { name, ..ConstraintDefinition::new(kind) }, None);
        while matches!(definition.kind, ConstraintKind::Check(_) | ConstraintKind::ForeignKey(_)) {
            let at = self.here();
            if let Some(choice) = self.choose(ENFORCEMENT) {
                set_once(&mut enforced, choice, at, "ENFORCED")?;
            } else if is_on_table && self.eat("NOT VALID") {
                definition.not_valid = true;
            } else {
                break;
            }
            if let ConstraintKind::ForeignKey(key) = &mut definition.kind
                && key.deferral == Deferral::NotDeferrable
            {
                key.deferral = self.deferral()?;
            }
        }
        Ok(ConstraintDefinition { not_enforced: enforced == Some(false), ..definition })
    }

    /// What follows `ALTER TABLE ... ALTER CONSTRAINT`.
    pub(super) fn alter_constraint(&mut self) -> Result<AlterAction> {
        let name = self.name()?;
        self.refuse_in("ALTER CONSTRAINT", &["INHERIT", "NO INHERIT"])?;
        Ok(match self.choose(ENFORCEMENT) {
            Some(enforced) => AlterAction::EnforceConstraint { name, enforced },
            None => AlterAction::AlterConstraint { name, deferral: self.deferral()? },
        })
    }

    pub(super) fn column_constraint(&mut self, column: &str) -> Result<Option<ConstraintKind>> {
        if let Some(primary) = self.choose(KEYS) {
            self.key(primary, Some(column)).map(Some)
        } else if self.eat("CHECK") {
            self.check().map(Some)
        } else {
            self.after("REFERENCES", |reader| reader.references(vec![column.to_owned()]))
        }
    }

    fn key(&mut self, primary: bool, column: Option<&str>) -> Result<ConstraintKind> {
        let mut key = Key { nulls_not_distinct: !primary && self.nulls_not_distinct(), ..Key::default() };
        if let Some(column) = column {
            key.columns = vec![column.to_owned()];
        } else {
            key.columns = self.names()?;
            key.include = self.after("INCLUDE", Self::names)?.unwrap_or_default();
        }
        key.storage = self.after("WITH", |reader| reader.list(Self::storage_option))?.unwrap_or_default();
        self.after("USING INDEX TABLESPACE", Self::ignore_storage_name)?;
        key.deferral = self.deferral()?;
        Ok(if primary { ConstraintKind::PrimaryKey(key) } else { ConstraintKind::Unique(key) })
    }

    pub(super) fn nulls_not_distinct(&mut self) -> bool {
        self.choose(&[("NULLS NOT DISTINCT", true), ("NULLS DISTINCT", false)]).unwrap_or(false)
    }

    fn check(&mut self) -> Result<ConstraintKind> {
        let condition = self.parenthesized_expr()?;
        self.ignore_no_inherit();
        Ok(ConstraintKind::Check(condition))
    }

    fn references(&mut self, columns: Vec<String>) -> Result<ConstraintKind> {
        let mut key = ForeignKey::new(columns, self.qualified_name()?, self.optional_names()?);
        self.refuse(&["MATCH PARTIAL"])?;
        key.match_full = self.choose(&[("MATCH FULL", true), ("MATCH SIMPLE", false)]).unwrap_or(false);
        let (mut on_update, mut on_delete) = (None, None);
        loop {
            let at = self.here();
            if let Some(action) = self.after("ON UPDATE", Self::referential_action)? {
                set_once(&mut on_update, action, at, "ON UPDATE")?;
            } else if let Some(action) = self.after("ON DELETE", Self::referential_action)? {
                set_once(&mut on_delete, action, at, "ON DELETE")?;
                if matches!(action, ReferentialAction::SetNull | ReferentialAction::SetDefault) {
                    key.on_delete_columns = self.optional_names()?;
                }
            } else {
                break;
            }
        }
        (key.on_update, key.on_delete) = (on_update.unwrap_or_default(), on_delete.unwrap_or_default());
        key.deferral = self.deferral()?;
        Ok(ConstraintKind::ForeignKey(Box::new(key)))
    }

    fn referential_action(&mut self) -> Result<ReferentialAction> {
        let actions = [
            ("NO ACTION", ReferentialAction::NoAction),
            ("RESTRICT", ReferentialAction::Restrict),
            ("CASCADE", ReferentialAction::Cascade),
            ("SET NULL", ReferentialAction::SetNull),
            ("SET DEFAULT", ReferentialAction::SetDefault),
        ];
        self.choose(&actions)
            .map_or_else(|| self.unexpected("NO ACTION, RESTRICT, CASCADE, SET NULL or SET DEFAULT"), Ok)
    }

    pub(super) fn deferral(&mut self) -> Result<Deferral> {
        let at = self.here();
        let permissions = [("DEFERRABLE", true), ("NOT DEFERRABLE", false)];
        let first = self.choose(&permissions);
        let deferred = self.choose(&[("INITIALLY DEFERRED", true), ("INITIALLY IMMEDIATE", false)]) == Some(true);
        match (first.or_else(|| self.choose(&permissions)), deferred) {
            (Some(false), true) => {
                Err(Refusal::syntax(at, "a constraint that is INITIALLY DEFERRED must be DEFERRABLE"))
            }
            (_, true) => Ok(Deferral::InitiallyDeferred),
            (Some(true), false) => Ok(Deferral::InitiallyImmediate),
            (_, false) => Ok(Deferral::NotDeferrable),
        }
    }
}
