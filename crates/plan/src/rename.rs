//! Renames and moves between schemas, with every reference following.

use metasrv_catalog::{ColumnAction, ConstraintKind, Relation, RenameIndex, Sequence, Table};
use metasrv_types::{QualifiedName, TableId};

use super::Planner;
use super::constraint::not_null_column;
use super::error::{Result, refuse};
use super::naming::check_name;

impl Planner<'_> {
    pub(super) fn rename_index(&mut self, task: &RenameIndex) -> Result {
        if self.draft.relation(&task.name).is_none() {
            return self.skip_if(task.if_exists, self.draft.wrong_relation("index", &task.name, None));
        }
        self.rename_relation(&task.name, &task.to)
    }

    pub(super) fn rename_relation(&mut self, name: &QualifiedName, to: &str) -> Result {
        let new_name = name.sibling(to);
        match self.draft.relation(name) {
            Some(Relation::Table(table)) => self.move_table(table.id, &new_name),
            Some(Relation::Sequence(sequence)) => self.move_sequence(&Sequence::clone(sequence), &new_name),
            Some(Relation::Index(table)) => {
                self.draft.note_read(&table.name);
                let Some(position) = table.indexes.iter().position(|index| index.name == name.name) else {
                    return self.rename_constraint(table.id, &name.name, to);
                };
                self.claim_relation_name("index", &new_name)?;
                self.draft.table_mut(table.id).indexes[position].name = new_name.name;
                Ok(())
            }
            found => Err(self.draft.wrong_relation("table", name, found)),
        }
    }

    pub(super) fn rename_constraint(&mut self, table: TableId, from: &str, to: &str) -> Result {
        if let Some(column) = not_null_column(self.draft.table(table), from) {
            return self.alter_column(table, &column, &ColumnAction::SetNamedNotNull(to.to_owned()));
        }
        let is_key = self.constraint_mut(table, from)?.key().is_some();
        self.claim_constraint_name(table, to, is_key)?;
        to.clone_into(&mut self.constraint_mut(table, from)?.name);
        Ok(())
    }

    pub(super) fn rename_column(&mut self, table: TableId, from: &str, to: &str) -> Result {
        self.draft.column(table, from)?;
        self.check_new_column_name(table, to)?;
        let edited = self.draft.table_mut(table);
        edited.rename_column(from, to);
        let name = edited.name.clone();
        for id in self.draft.referrers(&name) {
            let mut referrer = self.draft.table(id).clone();
            if rename_referenced_column(&mut referrer, &name, from, to) {
                *self.draft.table_mut(id) = referrer;
            }
        }
        Ok(())
    }

    /// A table takes its indexes and its sequences along.
    pub(super) fn set_schema(&mut self, name: &QualifiedName, schema: &str) -> Result {
        let new_name = self.name_in_schema(name, schema)?;
        match self.draft.relation(name) {
            Some(Relation::Sequence(sequence)) if sequence.owner.is_some() => {
                refuse!(Invalid, "sequence {name} is owned by a column, and moves only with its table")
            }
            Some(Relation::Sequence(_) | Relation::Table(_)) if new_name == *name => Ok(()),
            Some(Relation::Sequence(sequence)) => self.move_sequence(&Sequence::clone(sequence), &new_name),
            Some(Relation::Table(table)) => {
                let id = table.id;
                table
                    .index_names()
                    .try_for_each(|index| self.claim_relation_name("index", &new_name.sibling(index)))?;
                self.move_table(id, &new_name)?;
                for sequence in self.draft.owned_sequences(id) {
                    self.move_sequence(&sequence, &new_name.sibling(&sequence.name.name))?;
                }
                Ok(())
            }
            found => Err(self.draft.wrong_relation("table", name, found)),
        }
    }

    /// The same name in another schema, which must exist.
    pub(super) fn name_in_schema(&self, name: &QualifiedName, schema: &str) -> Result<QualifiedName> {
        check_name("schema", schema)?;
        let new_name = QualifiedName::new(&name.database, schema, &name.name);
        self.draft.require_schema(&new_name.schema_name())?;
        Ok(new_name)
    }

    pub(super) fn move_sequence(&mut self, sequence: &Sequence, to: &QualifiedName) -> Result {
        self.claim_relation_name("sequence", to)?;
        self.draft.sequence_mut(sequence.id).name = to.clone();
        self.redirect_referrers(&sequence.name, to)
    }

    fn move_table(&mut self, table: TableId, to: &QualifiedName) -> Result {
        self.claim_relation_name("table", to)?;
        self.require_no_enum(to)?;
        let from = std::mem::replace(&mut self.draft.table_mut(table).name, to.clone());
        self.redirect_referrers(&from, to)
    }

    fn redirect_referrers(&mut self, from: &QualifiedName, to: &QualifiedName) -> Result {
        let logical = self.draft.catalog.logical_tables(from).map(|table| table.id);
        for referrer in self.draft.referrers(from).into_iter().chain(logical) {
            self.draft.table_mut(referrer).rename_reference(from, to);
            self.draft.check_size()?;
        }
        Ok(())
    }
}

/// Answers whether any foreign key referred to the column.
fn rename_referenced_column(referrer: &mut Table, table: &QualifiedName, from: &str, to: &str) -> bool {
    let mut renamed = false;
    for constraint in &mut referrer.constraints {
        if let ConstraintKind::ForeignKey(key) = &mut constraint.kind
            && key.referenced_table == *table
            && let Some(column) = key.referenced_columns.iter_mut().find(|column| *column == from)
        {
            to.clone_into(column);
            renamed = true;
        }
    }
    renamed
}
