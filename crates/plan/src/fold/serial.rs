//! Numbering the rows that a table already has when it gains a column fed by a sequence.

use metasrv_catalog::region::SerialFill;
use metasrv_catalog::{Catalog, Change, Edit, Object, Sequence, SequencePosition};
use metasrv_types::ObjectId;

use crate::Environment;
use crate::error::{Result, refuse};
use crate::memory::Positions;

/// Takes a run of `rows` values for each fill of one region, and returns where each run starts.
pub(super) fn first_values<'a, 'f>(
    fills: impl IntoIterator<Item = &'f SerialFill>,
    rows: u64,
    object: impl Fn(ObjectId) -> Option<&'a Object>,
    positions: &mut Positions,
    environment: &mut dyn Environment,
) -> Result<Vec<i64>> {
    let first = |fill: &SerialFill| match object(fill.sequence.into()) {
        Some(Object::Sequence(sequence)) if rows == 0 => Ok(sequence.start),
        Some(Object::Sequence(sequence)) => {
            positions.take(&Sequence { cycle: fill.cycle.is_some(), ..Sequence::clone(sequence) }, rows, environment)
        }
        _ => refuse!(NotFound, "sequence {} is gone", fill.sequence),
    };
    fills.into_iter().map(first).collect()
}

/// Completes the change of a lone statement once its regions have [counted their rows](Environment::rows). A longer
/// transaction is planned again instead, since its later statements draw on the sequences after the fills.
pub fn number_rows(change: &mut Change, catalog: &Catalog, environment: &mut dyn Environment) -> Result {
    let Change { edits, regions, sequence_restarts, .. } = change;
    let put = || edits.iter().filter_map(Edit::put);
    let new = put().filter_map(|object| match object {
        Object::Sequence(new) if catalog.object(new.id).is_none() => Some((new.id, SequencePosition::Next(new.start))),
        _ => None,
    });
    let mut positions = Positions(new.chain(sequence_restarts.drain(..)).collect());
    let object = |id| put().find(|object| object.id() == id).or(catalog.object(id));
    for work in regions.iter_mut().filter(|work| work.is_uncounted()) {
        let Some(alter) = work.alter().cloned() else { continue };
        for route in &work.routes {
            let rows = environment.rows(route.region).unwrap_or(0);
            let firsts = first_values(alter.serial_fills(), rows, object, &mut positions, environment)?;
            work.first_values.push((route.region, firsts));
        }
    }
    sequence_restarts.extend(positions.0);
    Ok(())
}
