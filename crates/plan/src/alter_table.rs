//! `ALTER TABLE`: its actions run in PostgreSQL's passes, whatever the order in which they were written.

use std::mem;

use metasrv_catalog::{AlterAction, AlterTable, ColumnAction, ConstraintDefinition, MAX_ALTER_ACTIONS};
use metasrv_types::TableId;

use super::constraint::{check_count, split_keys};
use super::draft::{column_of, no_column};
use super::error::{Result, refuse};
use super::{PlanErrorKind, Planner};

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Drop,
    Retype,
    AddColumn,
    /// Only sorts the new constraints into keys and others, behind those of the new columns.
    QueueConstraint,
    SetNotNull,
    AdoptIndex,
    SetDefault,
    Rest,
}

/// Constraints that wait for their pass.
#[derive(Default)]
struct Queued {
    keys: Vec<ConstraintDefinition>,
    others: Vec<ConstraintDefinition>,
}

impl Planner<'_> {
    pub(super) fn alter_table(&mut self, task: &AlterTable) -> Result {
        let name = &task.name;
        if task.actions.len() > MAX_ALTER_ACTIONS {
            refuse!(TooLarge, "ALTER TABLE {name} has more than {MAX_ALTER_ACTIONS} actions. Split it");
        }
        if self.draft.relation(name).is_none() {
            return self.skip_if(task.if_exists, self.draft.wrong_relation("table", name, None));
        }
        match task.actions.as_slice() {
            [] => refuse!(Invalid, "ALTER TABLE {name} has no action"),
            [AlterAction::Rename(to)] => self.rename_relation(name, to),
            [AlterAction::SetSchema(schema)] => self.set_schema(name, schema),
            [AlterAction::RenameColumn { from, to }] => self.rename_column(self.draft.find_table(name)?.id, from, to),
            [AlterAction::RenameConstraint { from, to }] => {
                self.rename_constraint(self.draft.find_table(name)?.id, from, to)
            }
            [AlterAction::Repartition(rule)] => self.repartition(self.draft.find_table(name)?.id, rule),
            actions => self.run_passes(self.draft.find_table(name)?.id, actions),
        }
    }

    fn run_passes(&mut self, table: TableId, actions: &[AlterAction]) -> Result {
        let mut queued = Queued::default();
        self.run_pass(table, actions, Pass::Drop, &mut queued)?;
        self.run_pass(table, actions, Pass::Retype, &mut queued)?;
        self.recheck_retyped(table)?;
        for pass in [Pass::AddColumn, Pass::QueueConstraint, Pass::SetNotNull, Pass::AdoptIndex] {
            self.run_pass(table, actions, pass, &mut queued)?;
        }
        mem::take(&mut queued.keys).iter().try_for_each(|key| self.add_constraint(table, key))?;
        self.run_pass(table, actions, Pass::SetDefault, &mut queued)?;
        mem::take(&mut queued.others).iter().try_for_each(|other| self.add_constraint(table, other))?;
        self.run_pass(table, actions, Pass::Rest, &mut queued)
    }

    fn run_pass(&mut self, table: TableId, actions: &[AlterAction], pass: Pass, queued: &mut Queued) -> Result {
        let mut actions = actions.iter().filter(|action| pass_of(action) == pass);
        actions.try_for_each(|action| self.run_action(table, action, queued))
    }

    fn run_action(&mut self, table: TableId, action: &AlterAction, queued: &mut Queued) -> Result {
        match action {
            AlterAction::AddColumn { column, constraints, if_not_exists } => {
                if let Err(error) = self.check_new_column_name(table, &column.name) {
                    return self.skip_if(*if_not_exists && error.kind() == PlanErrorKind::AlreadyExists, error);
                }
                self.add_column(table, column)?;
                self.fill_new_column(table, &column.name)?;
                self.queue(table, constraints, queued)
            }
            AlterAction::DropColumn { name, if_exists, cascade } => self.drop_column(table, name, *if_exists, *cascade),
            AlterAction::AlterColumn { name, action } => self.alter_column(table, name, action),
            AlterAction::AddConstraint(definition) => self.queue(table, std::slice::from_ref(definition), queued),
            AlterAction::AddConstraintUsingIndex { name, index, primary, deferral } => {
                self.adopt_index(table, name.as_deref(), index, *primary, *deferral)
            }
            AlterAction::DropConstraint { name, if_exists, cascade } => {
                self.drop_constraint(table, name, *if_exists, *cascade)
            }
            AlterAction::ValidateConstraint { name } => self.validate_constraint(table, name),
            AlterAction::AlterConstraint { name, deferral } => self.set_deferral(table, name, *deferral),
            AlterAction::EnforceConstraint { name, enforced } => self.enforce_constraint(table, name, *enforced),
            AlterAction::DropConnector => self.drop_connector(table),
            AlterAction::Rename(_)
            | AlterAction::SetSchema(_)
            | AlterAction::Repartition(_)
            | AlterAction::RenameColumn { .. }
            | AlterAction::RenameConstraint { .. } => {
                let name = &self.draft.table(table).name;
                refuse!(Invalid, "ALTER TABLE {name}: RENAME and SET SCHEMA each need a statement of their own")
            }
        }
    }

    fn queue(&self, table: TableId, definitions: &[ConstraintDefinition], queued: &mut Queued) -> Result {
        check_count(self.draft.table(table), queued.keys.len() + queued.others.len() + definitions.len())?;
        let (keys, others) = split_keys(definitions);
        queued.keys.extend(keys);
        queued.others.extend(others);
        Ok(())
    }

    fn drop_column(&mut self, table: TableId, name: &str, if_exists: bool, cascade: bool) -> Result {
        let current = self.draft.table(table);
        if current.column(name).is_none() {
            return self.skip_if(if_exists, no_column(&current.name, name));
        }
        let subject = column_of(&current.name, name);
        let dependents = self.remove_column(table, name)?;
        self.settle_drop(subject, &dependents, cascade)
    }
}

fn pass_of(action: &AlterAction) -> Pass {
    match action {
        AlterAction::AddColumn { .. } => Pass::AddColumn,
        AlterAction::AddConstraint(_) => Pass::QueueConstraint,
        AlterAction::AddConstraintUsingIndex { .. } => Pass::AdoptIndex,
        AlterAction::ValidateConstraint { .. }
        | AlterAction::AlterConstraint { .. }
        | AlterAction::EnforceConstraint { .. } => Pass::Rest,
        AlterAction::AlterColumn { action, .. } => match action {
            ColumnAction::DropDefault | ColumnAction::DropNotNull | ColumnAction::DropIdentity { .. } => Pass::Drop,
            ColumnAction::SetType { .. } => Pass::Retype,
            ColumnAction::SetNotNull | ColumnAction::SetNamedNotNull(_) => Pass::SetNotNull,
            ColumnAction::SetDefault(_) | ColumnAction::AddIdentity(_) => Pass::SetDefault,
            ColumnAction::SetIdentity { .. } => Pass::Rest,
        },
        AlterAction::DropColumn { .. }
        | AlterAction::DropConstraint { .. }
        | AlterAction::DropConnector
        | AlterAction::Rename(_)
        | AlterAction::SetSchema(_)
        | AlterAction::Repartition(_)
        | AlterAction::RenameColumn { .. }
        | AlterAction::RenameConstraint { .. } => Pass::Drop,
    }
}
