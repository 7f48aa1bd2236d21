//! `CREATE SEQUENCE`, `ALTER SEQUENCE` and `setval`.

use std::sync::Arc;

use metasrv_catalog::{
    AlterSequence, CreateSequence, Object, OwnedBy, Sequence, SequenceAction, SequenceOptions, SequenceOwner,
    SequencePosition,
};
use metasrv_types::{DataType, QualifiedName, SequenceId};

use super::error::{Result, refuse};
use super::{PlanErrorKind, Planner};

impl Planner<'_> {
    pub(super) fn create_sequence(&mut self, task: &CreateSequence) -> Result {
        self.draft.require_schema(&task.name.schema_name())?;
        if let Err(taken) = self.claim_relation_name("sequence", &task.name) {
            return self.skip_if(task.if_not_exists && taken.kind() == PlanErrorKind::AlreadyExists, taken);
        }
        self.add_sequence(&task.name, &task.options).map(drop)
    }

    pub(super) fn alter_sequence(&mut self, task: &AlterSequence) -> Result {
        let sequence = match self.draft.find_sequence(&task.name) {
            Ok(sequence) => sequence.clone(),
            Err(error) => return self.skip_if(task.if_exists && error.kind() == PlanErrorKind::NotFound, error),
        };
        match &task.action {
            SequenceAction::Options(options) => self.set_sequence_options(sequence.id, options),
            SequenceAction::SetValue { value, is_called } => self.set_value(&sequence, *value, *is_called),
            SequenceAction::Rename(to) => self.move_sequence(&sequence, &task.name.sibling(to)),
            SequenceAction::SetSchema(schema) => self.set_schema(&task.name, schema),
        }
    }

    /// The caller has claimed the name.
    pub(super) fn add_sequence(&mut self, name: &QualifiedName, options: &SequenceOptions) -> Result<SequenceId> {
        self.require_no_enum(name)?;
        let id = SequenceId(self.environment.next_id());
        self.draft.put(Object::Sequence(Arc::new(Sequence {
            id,
            name: name.clone(),
            data_type: DataType::BigInt,
            start: 1,
            increment: 1,
            min: 1,
            max: i64::MAX,
            cache: 1,
            cycle: false,
            owner: None,
            comment: None,
            dropped_as: None,
        })));
        self.configure_sequence(id, options, true)?;
        Ok(id)
    }

    pub(super) fn set_sequence_options(&mut self, id: SequenceId, options: &SequenceOptions) -> Result {
        self.configure_sequence(id, options, false)
    }

    pub(super) fn restart_sequence(&mut self, id: SequenceId, next_value: i64) {
        self.memory.positions.0.insert(id, SequencePosition::Next(next_value));
    }

    fn configure_sequence(&mut self, id: SequenceId, options: &SequenceOptions, is_new: bool) -> Result {
        let mut sequence = self.draft.sequence_mut(id).clone();
        let restart = self
            .apply_options(&mut sequence, options, is_new)
            .map_err(|error| error.about(format_args!("sequence {}", sequence.name)))?;
        match restart.or(is_new.then_some(sequence.start)) {
            Some(value) => self.restart_sequence(id, value),
            None => self.keep_position(&sequence)?,
        }
        *self.draft.sequence_mut(id) = sequence;
        Ok(())
    }

    /// Bounds that left the current value out would use the sequence up, and stop every insert that needs it.
    fn keep_position(&mut self, new: &Sequence) -> Result {
        let Some(old) = self.draft.catalog.sequence_by_id(new.id) else { return Ok(()) };
        let own = self.memory.positions.0.get(&new.id).map(|position| position.value());
        if own.is_none() && old.start != new.start {
            self.environment.pin(old);
        }
        let current = own.or_else(|| self.environment.current_value(old)).map(|value| value.clamp(old.min, old.max));
        if let Some(value) = current.filter(|value| !(new.min..=new.max).contains(value)) {
            let Sequence { name, min, max, .. } = new;
            refuse!(Invalid, "sequence {name} stands at {value}, which is not from {min} to {max}. RESTART it too");
        }
        Ok(())
    }

    /// Answers the value to restart with, if any.
    fn apply_options(&self, sequence: &mut Sequence, options: &SequenceOptions, is_new: bool) -> Result<Option<i64>> {
        let data_type = match &options.data_type {
            Some(name) => self.resolve_type(&sequence.name.database, name)?,
            None => sequence.data_type.clone(),
        };
        sequence.increment = options.increment.unwrap_or(sequence.increment);
        sequence.cache = options.cache.unwrap_or(sequence.cache);
        sequence.cycle = options.cycle.unwrap_or(sequence.cycle);
        if sequence.increment == 0 {
            refuse!(Invalid, "INCREMENT must not be zero");
        }
        if sequence.cache < 1 {
            refuse!(Invalid, "CACHE must be greater than zero");
        }
        set_bounds(sequence, data_type, options, is_new)?;
        let first = if sequence.increment > 0 { sequence.min } else { sequence.max };
        sequence.start = options.start.unwrap_or(if is_new { first } else { sequence.start });
        check_bounds(sequence, "START", sequence.start)?;
        if let Some(owned_by) = &options.owned_by {
            sequence.owner = self.resolve_owner(sequence, owned_by)?;
        }
        let restart = options.restart_with.or(options.restart.then_some(sequence.start));
        restart.iter().try_for_each(|value| check_bounds(sequence, "RESTART", *value))?;
        Ok(restart)
    }

    fn resolve_owner(&self, sequence: &Sequence, owned_by: &OwnedBy) -> Result<Option<SequenceOwner>> {
        if sequence.is_identity() {
            refuse!(Invalid, "it belongs to an identity column, so its owner cannot change");
        }
        let OwnedBy::Column { table, column } = owned_by else { return Ok(None) };
        let id = self.draft.find_table(table)?.id;
        if table.schema_name() != sequence.name.schema_name() {
            refuse!(Invalid, "it must be in the same schema as its owner, table {table}");
        }
        Ok(Some(SequenceOwner { table: id, column: self.draft.column(id, column)?.id, identity: false }))
    }

    fn set_value(&mut self, sequence: &Sequence, value: i64, is_called: bool) -> Result {
        let name = &sequence.name;
        check_bounds(sequence, "the value", value).map_err(|error| error.about(format_args!("sequence {name}")))?;
        let position =
            if is_called { SequencePosition::After { served: value } } else { SequencePosition::Next(value) };
        self.memory.positions.0.insert(sequence.id, position);
        Ok(())
    }
}

/// A bound that was the old type's own becomes the new type's.
fn set_bounds(sequence: &mut Sequence, data_type: DataType, options: &SequenceOptions, is_new: bool) -> Result {
    let Some((least, greatest)) = data_type.integer_range() else {
        refuse!(Invalid, "its type must be smallint, integer or bigint, not {data_type}");
    };
    if (options.no_min && options.min.is_some()) || (options.no_max && options.max.is_some()) {
        refuse!(Invalid, "a bound is both given and declined with NO");
    }
    let old_range = sequence.data_type.integer_range().filter(|_| !is_new && options.data_type.is_some());
    let ascends = sequence.increment > 0;
    if old_range.is_some_and(|(old_least, _)| sequence.min == old_least) {
        sequence.min = least;
    } else if is_new || options.no_min {
        sequence.min = if ascends { 1 } else { least };
    }
    if old_range.is_some_and(|(_, old_greatest)| sequence.max == old_greatest) {
        sequence.max = greatest;
    } else if is_new || options.no_max {
        sequence.max = if ascends { greatest } else { -1 };
    }
    let (min, max) = (options.min.unwrap_or(sequence.min), options.max.unwrap_or(sequence.max));
    if let Some(bound) = [min, max].into_iter().find(|bound| !(least..=greatest).contains(bound)) {
        refuse!(Invalid, "the bound {bound} is out of range for type {data_type}");
    }
    if min >= max {
        refuse!(Invalid, "MINVALUE ({min}) must be less than MAXVALUE ({max})");
    }
    (sequence.min, sequence.max, sequence.data_type) = (min, max, data_type);
    Ok(())
}

fn check_bounds(sequence: &Sequence, what: &str, value: i64) -> Result {
    if !(sequence.min..=sequence.max).contains(&value) {
        refuse!(Invalid, "{what} ({value}) must be from {} to {}", sequence.min, sequence.max);
    }
    Ok(())
}
