//! Checks a client's rows against their table's rules, and against a change that is staged.

use std::collections::HashMap;

use metasrv_catalog::region::{Reference, RegionSchema, RegionState, RowRules};
use metasrv_types::{ColumnId, RegionId, Value, encode_key};

use super::keys::read_row;
use super::lookup::{Lookup, violation};
use super::rules::Rules;
use crate::Datanode;
use crate::engine::{Batch, TextRow, serving_at};
use crate::fault::{Fault, Result};

/// The rows of one `PutRows`.
pub(super) struct Put<'a> {
    pub node: &'a Datanode,
    region: RegionId,
    state: &'a RegionState,
    texts: &'a [TextRow],
}

impl Datanode {
    pub(crate) async fn put_checked(&self, region: RegionId, version: u64, texts: Vec<TextRow>) -> Result<()> {
        let _turn = self.references().writes.lock(region).await?;
        let entry = self.engine().peek(region).await.map_err(before_writing)?;
        let state = serving_at(entry.as_ref(), version)?;
        let put = Put { node: self, region, state, texts: &texts };
        put.check_rules().await?;
        let Some(staged) = self.staged(region, state) else { return self.put_rows(region, version, texts).await };
        let keys = staged.admit(&put).await?;
        self.put_rows(region, version, texts).await?;
        keys.into_iter().for_each(|(set, keys)| set.extend(keys));
        Ok(())
    }
}

impl Put<'_> {
    /// A parent may have moved, or a foreign key have been dropped, since the rules were kept. So only current rules
    /// refuse a row, unless the leader does not answer.
    async fn check_rules(&self) -> Result<()> {
        let (kept, mut refusal) = (self.node.kept_rules(self.schema()), None);
        if let Some(kept) = &kept {
            let Err(fault) = self.check(kept).await else { return Ok(()) };
            refusal = Some((kept, fault));
        }
        match (self.node.current_rules(self.region, self.schema()).await, refusal) {
            (Ok(Some(rules)), Some((kept, fault))) if rules.of_table == kept.of_table => Err(fault),
            (Ok(Some(rules)), _) => self.check(&rules).await,
            (Ok(None), _) => Ok(()),
            (Err(unanswered), Some((_, fault))) if unanswered.is_busy() => Err(fault),
            (Err(fault), _) => Err(fault),
        }
    }

    async fn check(&self, Rules { of_table, router }: &Rules) -> Result<()> {
        let (RowRules { partition, regions, references, referenced, .. }, schema) = (of_table, self.schema());
        let keys = references.iter().flat_map(|it| {
            let own_key = if it.parent == schema.table { it.parent_key() } else { Vec::new() };
            it.columns.iter().copied().chain(own_key)
        });
        let mut wanted: Vec<_> = keys.chain(referenced.iter().flatten().copied()).collect();
        wanted.extend(
            schema
                .primary_key
                .iter()
                .filter(|_| !wanted.is_empty())
                .flat_map(|key| key.columns.clone())
                .collect::<Vec<_>>(),
        );
        let wanted: Vec<_> =
            schema.columns.iter().map(|it| wanted.contains(&it.id) || partition.columns().contains(&it.name)).collect();
        if !wanted.contains(&true) {
            return Ok(());
        }
        let rows = self.read(|position| wanted[position])?;
        let mut owners = rows.iter().map(|row| regions[router.route(row)]).enumerate();
        if let Some((number, owner)) = owners.find(|(_, owner)| *owner != self.region) {
            let reason = format!("the row belongs in region {owner}, not in region {}", self.region);
            return Err(Fault::misfit(partition.columns().first().map(String::as_str), reason).at_row(number));
        }
        if !referenced.is_empty() {
            self.keep_referenced_keys(&rows, referenced).await?;
        }
        let mut first: Option<(usize, &Reference)> = None;
        for reference in references {
            let refused = self.first_orphan(&rows, reference).await?.map(|row| (row, reference));
            first = first.into_iter().chain(refused).min_by_key(|(row, _)| *row);
        }
        first.map_or(Ok(()), |(row, reference)| Err(violation(reference, schema).at_row(row)))
    }

    async fn first_orphan(&self, rows: &[Vec<Value>], reference: &Reference) -> Result<Option<usize>> {
        let schema = self.schema();
        let look_up = async |skipped: &[bool]| {
            let mut lookup = Lookup::new(reference);
            if reference.parent == schema.table {
                let own_key = reference.parent_key();
                rows.iter().for_each(|row| lookup.grant(self.values(row, &own_key)));
            }
            for (number, row) in rows.iter().enumerate().filter(|(number, _)| skipped.get(*number) != Some(&true)) {
                lookup.add(number, 0, schema, |position| &row[position]);
            }
            lookup.missing(self.node, "").await
        };
        let missing = look_up(&[]).await?;
        if missing.is_empty() || schema.primary_key.is_none() {
            return Ok(missing.first().copied());
        }
        // As in PostgreSQL, a row from before a NOT VALID key may be replaced, as long as it keeps its own key.
        let key = |row: &[Value]| encode_key(self.values(row, &reference.columns));
        let keeps_key = |(row, old): (&Vec<Value>, Option<Vec<Value>>)| old.is_some_and(|old| key(&old) == key(row));
        let skipped: Vec<_> = rows.iter().zip(self.replaced(rows).await?).map(keeps_key).collect();
        Ok(if skipped.contains(&true) { look_up(&skipped).await? } else { missing }.first().copied())
    }

    async fn keep_referenced_keys(&self, rows: &[Vec<Value>], referenced: &[Vec<ColumnId>]) -> Result<()> {
        let Some(primary_key) = &self.schema().primary_key else { return Ok(()) };
        let (stored, mut written) = (self.replaced(rows).await?, HashMap::new());
        for (number, (row, stored)) in rows.iter().zip(&stored).enumerate() {
            let Some(old) = written.insert(encode_key(self.values(row, &primary_key.columns)), row).or(stored.as_ref())
            else {
                continue;
            };
            // Nothing refers to a key with a null in it.
            let is_changed = |key: &&Vec<ColumnId>| {
                !self.values(old, key).any(Value::is_null)
                    && encode_key(self.values(old, key)) != encode_key(self.values(row, key))
            };
            if let Some(column) = referenced.iter().find(is_changed).and_then(|key| self.schema().column(key[0])) {
                let reason = "the row would replace one with another value, and a foreign key refers to it";
                return Err(Fault::misfit(Some(&column.name), reason).at_row(number));
            }
        }
        Ok(())
    }

    /// The stored row that each would replace.
    pub async fn replaced(&self, rows: &[Vec<Value>]) -> Result<Vec<Option<Vec<Value>>>> {
        let schema = self.schema();
        let Some(key) = &schema.primary_key else { return Ok(vec![None; rows.len()]) };
        let keys = rows.iter().map(|row| self.values(row, &key.columns).cloned().collect()).collect();
        let found = self.node.find_rows(self.region, schema, &key.columns, keys, true).await;
        found
            .map_err(before_writing)?
            .iter()
            .map(|row| row.as_ref().map(|texts| read_row(schema, texts, |_| true)).transpose())
            .collect()
    }

    /// A row that does not fit is refused in the engine's words.
    pub fn read(&self, is_wanted: impl Fn(usize) -> bool) -> Result<Vec<Vec<Value>>> {
        let schema = self.schema();
        let is_sound = |row: &Vec<Value>| {
            schema
                .columns
                .iter()
                .zip(row)
                .enumerate()
                .all(|(at, (column, value))| !(is_wanted(at) && column.not_null && value.is_null()))
        };
        let rows = self.texts.iter().map(|texts| {
            read_row(schema, texts, &is_wanted).ok().filter(|row| texts.len() == row.len() && is_sound(row))
        });
        match rows.collect() {
            Some(rows) => Ok(rows),
            None => Err(Batch::read(self.state, self.texts.to_vec())?
                .misfit
                .unwrap_or_else(|| Fault::failed("a row is unreadable"))),
        }
    }

    fn values<'v>(&self, row: &'v [Value], columns: &[ColumnId]) -> impl Iterator<Item = &'v Value> {
        columns.iter().filter_map(|id| self.schema().position(*id)).map(|position| &row[position])
    }

    fn schema(&self) -> &RegionSchema {
        &self.state.schema
    }
}

/// Nothing has been written yet, so the outcome is known.
fn before_writing(fault: Fault) -> Fault {
    if fault.is_transient() { Fault::busy(fault) } else { fault }
}
