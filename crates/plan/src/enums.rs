//! `CREATE TYPE ... AS ENUM` and `ALTER TYPE`. The tables that embed an enum change with it.

use std::sync::Arc;

use metasrv_catalog::{
    AlterEnum, CreateEnum, Enum, EnumAction, LabelPosition, MAX_ENUM_LABELS, MAX_NAME_BYTES, Object, Relation,
};
use metasrv_types::{EnumId, QualifiedName, quote_literal};

use super::Planner;
use super::constraint::first_repeat;
use super::draft::column_of;
use super::error::{Result, refusal, refuse};
use super::naming::check_name;
use super::relabel::Relabel;

impl Planner<'_> {
    pub(super) fn create_enum(&mut self, task: &CreateEnum) -> Result {
        self.draft.require_schema(&task.name.schema_name())?;
        self.claim_enum_name(&task.name)?;
        let id = EnumId(self.environment.next_id());
        self.put_enum(Enum { id, name: task.name.clone(), labels: task.labels.clone(), comment: None })
    }

    pub(super) fn alter_enum(&mut self, task: &AlterEnum) -> Result {
        let mut new = Enum::clone(self.draft.find_enum(&task.name)?);
        match &task.action {
            EnumAction::AddValue { label, if_not_exists, position } => {
                if new.labels.contains(label) {
                    let exists =
                        refusal!(AlreadyExists, "type {} already has label {}", new.name, quote_literal(label));
                    return self.skip_if(*if_not_exists, exists);
                }
                let place = match position {
                    LabelPosition::Last => new.labels.len(),
                    LabelPosition::Before(neighbour) => find_label(&new, neighbour)?,
                    LabelPosition::After(neighbour) => find_label(&new, neighbour)? + 1,
                };
                new.labels.insert(place, label.clone());
            }
            EnumAction::RenameValue { from, to } => self.rename_label(&mut new, from, to)?,
            EnumAction::Rename(to) => {
                new.name = task.name.sibling(to);
                self.claim_enum_name(&new.name)?;
            }
            EnumAction::SetSchema(schema) if *schema == task.name.schema => {}
            EnumAction::SetSchema(schema) => {
                new.name = self.name_in_schema(&task.name, schema)?;
                self.claim_enum_name(&new.name)?;
            }
        }
        self.put_enum(new)
    }

    fn rename_label(&mut self, definition: &mut Enum, from: &str, to: &str) -> Result {
        let place = find_label(definition, from)?;
        if definition.labels.iter().any(|label| label == to) {
            refuse!(AlreadyExists, "type {} already has label {}", definition.name, quote_literal(to));
        }
        to.clone_into(&mut definition.labels[place]);
        let relabel = Relabel { id: definition.id, from, to };
        for id in self.draft.enum_users(definition.id) {
            let before = self.draft.table(id).clone();
            let mut columns = before.partition.columns().iter().filter_map(|name| before.column(name));
            if let Some(column) = columns.find(|c| c.data_type.enum_ref().is_some_and(|found| found.id == relabel.id)) {
                let (name, column) = (&definition.name, column_of(&before.name, &column.name));
                refuse!(InUse, "cannot rename a label of type {name}: rows are routed by the label in {column}");
            }
            relabel.table(&before, self.draft.table_mut(id));
            self.draft.check_size()?;
        }
        Ok(())
    }

    fn put_enum(&mut self, definition: Enum) -> Result {
        check_labels(&definition)?;
        let embedded = definition.reference();
        for table in self.draft.enum_users(definition.id) {
            self.draft.table_mut(table).update_enum(&embedded);
            self.draft.check_size()?;
        }
        self.draft.put(Object::Enum(Arc::new(definition)));
        Ok(())
    }

    pub(super) fn claim_enum_name(&self, name: &QualifiedName) -> Result {
        check_name("type", &name.name)?;
        self.draft.claim(name);
        if matches!(self.draft.relation(name), Some(Relation::Table(_))) {
            refuse!(AlreadyExists, "{name} already exists, as a table");
        }
        self.require_no_enum(name)
    }
}

fn find_label(definition: &Enum, label: &str) -> Result<usize> {
    let missing = || refusal!(NotFound, "type {} has no label {}", definition.name, quote_literal(label));
    definition.labels.iter().position(|found| found == label).ok_or_else(missing)
}

fn check_labels(Enum { name, labels, .. }: &Enum) -> Result {
    if labels.len() > MAX_ENUM_LABELS {
        refuse!(TooLarge, "type {name} would have more than {MAX_ENUM_LABELS} labels");
    }
    if labels.iter().any(|label| label.len() > MAX_NAME_BYTES || label.contains('\0')) {
        refuse!(Invalid, "a label of type {name} is longer than {MAX_NAME_BYTES} bytes, or contains a NUL character");
    }
    if let Some(label) = first_repeat(labels) {
        refuse!(Invalid, "type {name} has label {} twice", quote_literal(label));
    }
    Ok(())
}
