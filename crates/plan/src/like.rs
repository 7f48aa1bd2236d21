//! `CREATE TABLE ... (LIKE other)`: what is copied is defined anew, and so checked like anything else.

use metasrv_catalog::{
    Column, ColumnDefinition, Constraint, ConstraintDefinition, ConstraintKind, CreateIndex, CreateTable,
    IdentityDefinition, Index, LikeTable, SequenceOptions, Table,
};
use metasrv_types::TableId;

use super::Planner;
use super::error::{Result, refuse};

/// A `LIKE` clause, with the table that it names.
pub(super) struct Model<'a> {
    pub clause: LikeTable,
    table: &'a Table,
}

impl<'a> Planner<'a> {
    /// Call it before the new table is in the draft, so that it cannot be like itself.
    pub(super) fn find_models(&self, task: &CreateTable) -> Result<Vec<Model<'a>>> {
        let find = |clause: &LikeTable| {
            let name = &clause.table;
            if name.database != task.name.database {
                refuse!(Invalid, "table {} cannot be like table {name}, which is in another database", task.name);
            }
            if clause.position as usize > task.columns.len() {
                refuse!(Invalid, "LIKE {name} has a position beyond the columns of table {}", task.name);
            }
            Ok(Model { clause: clause.clone(), table: self.stored_table(self.draft.find_table(name)?.id) })
        };
        task.like.iter().map(find).collect()
    }

    pub(super) fn copy_columns(&mut self, table: TableId, model: &Model<'_>) -> Result {
        for column in &model.table.columns {
            let has_own_default = model.clause.defaults && column.identity.is_none();
            let definition = ColumnDefinition {
                nullable: column.not_null.then_some(false),
                not_null_name: column.not_null_name.as_deref().map(str::to_owned),
                default: column.default.as_deref().filter(|_| has_own_default).cloned(),
                identity: if model.clause.identity { self.copy_identity(column)? } else { None },
                collation: column.collation.as_deref().map(str::to_owned),
                ..ColumnDefinition::new(&column.name, column.data_type.type_name())
            };
            self.add_column(table, &definition)?;
            self.draft.column_mut(table, &column.name)?.comment = model.comment(&column.comment);
        }
        Ok(())
    }

    /// Checks keep their names. Keys and indexes get new ones, in the order in which they were made.
    pub(super) fn copy_constraints(&mut self, table: TableId, model: &Model<'_>) -> Result {
        for check in model.table.constraints.iter().filter(|found| model.clause.constraints && found.check().is_some())
        {
            self.copy_constraint(table, model, check)?;
        }
        if !model.clause.indexes {
            return Ok(());
        }
        let mut ids: Vec<_> = model.table.keys().map(|(key, _)| key.id).collect();
        ids.extend(model.table.indexes.iter().map(|index| index.id));
        ids.sort_unstable();
        for id in ids {
            if let Some(key) = model.table.constraints.iter().find(|key| key.id == id) {
                self.copy_constraint(table, model, key)?;
            } else if let Some(index) = model.table.indexes.iter().find(|index| index.id == id) {
                let index = Index { name: String::new(), comment: model.comment(&index.comment), ..index.clone() };
                let table = self.draft.table(table).name.clone();
                self.create_index(&CreateIndex { table, if_not_exists: false, index })?;
            }
        }
        Ok(())
    }

    fn copy_constraint(&mut self, table: TableId, model: &Model<'_>, original: &Constraint) -> Result {
        let name = original.key().is_none().then(|| original.name.clone());
        let mut kind = original.kind.clone();
        if let ConstraintKind::PrimaryKey(key) | ConstraintKind::Unique(key) = &mut kind {
            key.index_comment = model.comment(&key.index_comment);
        }
        let comment = model.comment(&original.comment).filter(|_| name.is_some());
        self.add_constraint(
            table,
            &ConstraintDefinition { name, kind, not_valid: false, not_enforced: original.not_enforced },
        )?;
        if let Some(added) = self.draft.table_mut(table).constraints.last_mut() {
            added.comment = comment;
        }
        Ok(())
    }

    fn copy_identity(&self, column: &Column) -> Result<Option<Box<IdentityDefinition>>> {
        let (Some(kind), Some(name)) = (column.identity, column.identity_sequence()) else { return Ok(None) };
        let sequence = self.draft.find_sequence(name)?;
        let options = SequenceOptions {
            increment: Some(sequence.increment),
            min: Some(sequence.min),
            max: Some(sequence.max),
            start: Some(sequence.start),
            cache: Some(sequence.cache),
            cycle: Some(sequence.cycle),
            ..SequenceOptions::default()
        };
        Ok(Some(Box::new(IdentityDefinition { kind, sequence_name: None, options })))
    }
}

impl Model<'_> {
    fn comment<T: Clone>(&self, original: &Option<T>) -> Option<T> {
        original.clone().filter(|_| self.clause.comments)
    }
}
