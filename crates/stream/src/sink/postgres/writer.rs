//! Writes changes to a sink's PostgreSQL table, in few statements, and only if they arrive there unchanged.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::region::RegionSchema;
use metasrv_types::{DataType, Value, encode_key, quote_identifier};
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Statement, Transaction};

use super::statements::Layout;
use super::table::TargetFacts;
use crate::error::{Error, Result, with_key};
use crate::sink::Change;

pub(super) struct Writer {
    table: String,
    key: Vec<usize>,
    facts: TargetFacts,
    narrower: Vec<Narrower>,
    has_loose_key: bool,
    upsert: Statement,
    delete: Option<Statement>,
}

/// A column whose type in PostgreSQL cannot hold every value that it may be given.
struct Narrower {
    position: usize,
    name: String,
    from: DataType,
    to: DataType,
}

/// The rows of one statement. No key is among them twice.
struct Run {
    deletes: bool,
    rows: Vec<Vec<Value>>,
}

impl Writer {
    pub async fn prepare(
        client: &Client,
        layout: &Layout<'_>,
        schema: &RegionSchema,
        facts: TargetFacts,
    ) -> Result<Self> {
        let types: Vec<_> = facts.columns.iter().map(|column| column.cast_type.as_str()).collect();
        let loose: Vec<_> = layout.key.iter().copied().filter(|position| facts.columns[*position].is_loose).collect();
        let upsert = client.prepare(&layout.upsert(&types, &loose)).await?;
        let delete = match layout.key {
            [] => None,
            _ => Some(client.prepare(&layout.delete(&types)).await?),
        };
        let narrower = layout.columns.iter().zip(&facts.columns).enumerate().filter_map(|(position, (own, theirs))| {
            let (from, to) = (schema.column(own.id)?.data_type.clone(), theirs.data_type.clone()?);
            (!to.holds(&from)).then(|| Narrower { position, name: quote_identifier(&own.name).into(), from, to })
        });
        let (table, key, narrower) = (layout.table.to_owned(), layout.key.to_vec(), narrower.collect());
        Ok(Self { table, key, facts, narrower, has_loose_key: !loose.is_empty(), upsert, delete })
    }

    pub async fn write(
        &self,
        transaction: &Transaction<'_>,
        changes: Vec<Change>,
        failure: impl Fn(tokio_postgres::Error) -> Error,
    ) -> Result<()> {
        let table = &self.table;
        changes.iter().filter_map(|change| change.new.as_deref()).try_for_each(|row| self.check_kept(row))?;
        for Run { deletes, rows } in if self.facts.minds_order { self.in_order(changes) } else { self.net(changes) } {
            let (statement, columns) = match &self.delete {
                _ if rows.is_empty() => continue,
                Some(delete) if deletes => (delete, self.key.clone()),
                _ => (&self.upsert, (0..self.facts.columns.len()).collect()),
            };
            let column = |position: usize| rows.iter().map(|row| row[position].to_text()).collect::<Vec<_>>();
            let arrays: Vec<_> = columns.into_iter().map(column).collect();
            let parameters: Vec<_> = arrays.iter().map(|array| array as &(dyn ToSql + Sync)).collect();
            let count = transaction.execute(statement, &parameters).await.map_err(&failure)?;
            if !deletes && self.has_loose_key && count < rows.len() as u64 {
                let cause = format!("PostgreSQL table {table} takes two different keys for one");
                return Err(Error::refused(cause, "Give its key a type and a collation that tell them apart"));
            }
        }
        // Only now does the transaction hold a lock that keeps the table as it is.
        if TargetFacts::version(transaction, table).await? != self.facts.version {
            return Err(Error::passing(format!("PostgreSQL table {table} was altered, and is checked again")));
        }
        Ok(())
    }

    /// A value that the column's type does not take at all is left for PostgreSQL to refuse.
    fn check_kept(&self, row: &[Value]) -> Result<()> {
        for Narrower { position, name, from, to } in &self.narrower {
            let (value, table) = (&row[*position], &self.table);
            let Some(Ok(stored)) = value.to_text().map(|text| Value::parse(to, &text)) else { continue };
            value.check_kept(from, &stored, to).map_err(|error| {
                let key: Vec<_> = self.key.iter().map(|position| row[*position].to_string()).collect();
                let cause = format!("column {name} of PostgreSQL table {table}: {error}");
                let fix = format!("In PostgreSQL, run: ALTER TABLE {table} ALTER COLUMN {name} TYPE {from}");
                Error::refused(with_key(cause, key.iter().map(String::as_str)), fix)
            })?;
        }
        Ok(())
    }

    /// Each change as a delete, a write, or both if it changes the key. A table without a key is only appended to.
    fn steps(&self, changes: Vec<Change>) -> impl Iterator<Item = (Option<Vec<u8>>, bool, Vec<Value>)> {
        let key_of = |row: &[Value]| (!self.key.is_empty()).then(|| encode_key(self.key.iter().map(|at| &row[*at])));
        changes.into_iter().flat_map(move |Change { old, new, .. }| {
            let new = new.map(|row| (key_of(&row), false, row));
            let old = old.map(|row| (key_of(&row), true, row));
            let old = old.filter(|(key, ..)| key.is_some() && new.as_ref().is_none_or(|(same, ..)| same != key));
            old.into_iter().chain(new)
        })
    }

    /// Keeps every step. PostgreSQL takes a statement's rows in the order given.
    fn in_order(&self, changes: Vec<Change>) -> Vec<Run> {
        let (mut runs, mut keys) = (Vec::<Run>::new(), BTreeSet::new());
        for (key, deletes, row) in self.steps(changes) {
            match runs.last_mut() {
                Some(run) if run.deletes == deletes && (key.is_none() || !keys.contains(&key)) => run.rows.push(row),
                _ => {
                    keys.clear();
                    runs.push(Run { deletes, rows: vec![row] });
                }
            }
            keys.insert(key);
        }
        runs
    }

    /// Keeps only the last step on each key.
    fn net(&self, changes: Vec<Change>) -> Vec<Run> {
        if self.key.is_empty() {
            return self.in_order(changes);
        }
        let last: BTreeMap<_, _> = self.steps(changes).map(|(key, deletes, row)| (key, (deletes, row))).collect();
        let mut runs = [true, false].map(|deletes| Run { deletes, rows: Vec::new() });
        last.into_values().for_each(|(deletes, row)| runs[usize::from(!deletes)].rows.push(row));
        runs.into()
    }
}
