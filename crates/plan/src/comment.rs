//! `COMMENT ON`.

use std::sync::Arc;

use metasrv_catalog::{
    Comment, CommentTarget, ConstraintKind, Database, Enum, MAX_COMMENT_BYTES, Object, Schema, Table,
};
use metasrv_types::DatabaseName;

use super::Planner;
use super::error::{Result, refusal, refuse};

impl Planner<'_> {
    pub(super) fn comment(&mut self, task: &Comment) -> Result {
        let comment = comment_text(task.text.as_deref())?;
        let catalog = self.draft.catalog;
        match &task.target {
            CommentTarget::Database(name) => {
                let missing = || refusal!(NotFound, "database {} does not exist", DatabaseName(name));
                let old = Database::clone(catalog.database(name).ok_or_else(missing)?);
                self.draft.put(Object::Database(Arc::new(Database { comment, ..old })));
            }
            CommentTarget::Schema(name) => {
                let missing = || refusal!(NotFound, "schema {name} does not exist");
                let old = Schema::clone(catalog.schema(name).ok_or_else(missing)?);
                self.draft.put(Object::Schema(Arc::new(Schema { comment, ..old })));
            }
            CommentTarget::Table(name) => self.draft.table_mut(self.draft.find_table(name)?.id).comment = comment,
            CommentTarget::Column { table, column } => {
                self.draft.column_mut(self.draft.find_table(table)?.id, column)?.comment = comment.map(Into::into);
            }
            CommentTarget::Constraint { table, constraint } => {
                self.constraint_mut(self.draft.find_table(table)?.id, constraint)?.comment = comment;
            }
            CommentTarget::Index(name) => {
                comment_on_index(self.draft.table_mut(self.draft.find_index(name)?.id), &name.name, comment);
            }
            CommentTarget::Sequence(name) => {
                self.draft.sequence_mut(self.draft.find_sequence(name)?.id).comment = comment;
            }
            CommentTarget::Enum(name) => {
                let old = Enum::clone(self.draft.find_enum(name)?);
                self.draft.put(Object::Enum(Arc::new(Enum { comment, ..old })));
            }
        }
        Ok(())
    }
}

/// The comment to store.
pub(super) fn comment_text(text: Option<&str>) -> Result<Option<String>> {
    match text {
        None | Some("") => Ok(None),
        Some(text) if text.len() > MAX_COMMENT_BYTES => {
            refuse!(TooLarge, "the comment is longer than {MAX_COMMENT_BYTES} bytes. Shorten it")
        }
        Some(text) if text.contains('\0') => refuse!(Invalid, "the comment contains a NUL character"),
        Some(text) => Ok(Some(text.to_owned())),
    }
}

fn comment_on_index(table: &mut Table, name: &str, comment: Option<String>) {
    let own = table.indexes.iter_mut().find(|index| index.name == name).map(|index| &mut index.comment);
    let of_key = table.constraints.iter_mut().find_map(|constraint| match &mut constraint.kind {
        ConstraintKind::PrimaryKey(key) | ConstraintKind::Unique(key) if constraint.name == name => {
            Some(&mut key.index_comment)
        }
        _ => None,
    });
    if let Some(slot) = own.or(of_key) {
        *slot = comment;
    }
}
