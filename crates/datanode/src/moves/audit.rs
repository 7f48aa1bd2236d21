//! Checks that the target of a move holds what the source held.
//!
//! The target sums up each snapshot as it arrives. It then reads the region back in the background, and compares.
//!
//! The writes that follow a snapshot are run again by the same rules, and can end differently only if the two engines
//! disagree on whether two keys are equal. Where they might, both sides also count their rows after the seal.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use futures::FutureExt;
use metasrv_catalog::region::{RegionColumn, RegionError, RegionSchema};
use metasrv_types::{DataType, RegionId, Value, encode_key};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::CopyChunk;
use crate::Datanode;
use crate::engine::TextRow;
use crate::fault::{Fault, Result};
use crate::limits::{MOVE_AUDITS, MOVE_SEALED_COUNT_TIMEOUT};

/// Equal for the same rows in any order.
#[derive(Clone, Copy, Default, PartialEq)]
struct Tally {
    rows: u64,
    digest: u64,
}

impl Tally {
    fn add(&mut self, columns: &[RegionColumn], rows: &[TextRow]) {
        for row in rows {
            let mut hasher = DefaultHasher::new();
            for (column, text) in columns.iter().zip(row) {
                text.is_some().hash(&mut hasher);
                let Some(text) = text.as_ref().filter(|_| !is_opaque(column)) else { continue };
                match &column.data_type {
                    DataType::Text => text.hash(&mut hasher),
                    DataType::SmallInt | DataType::Integer | DataType::BigInt => {
                        text.parse::<i64>().ok().hash(&mut hasher)
                    }
                    other => Value::parse(other, text).ok().map(|value| encode_key([&value])).hash(&mut hasher),
                }
            }
            self.rows += 1;
            self.digest = self.digest.wrapping_add(hasher.finish());
        }
    }
}

/// PostgreSQL may respell such a value, and metasrv cannot tell whether two spellings are equal.
fn is_opaque(column: &RegionColumn) -> bool {
    matches!(column.data_type.element(), DataType::Opaque(_))
}

/// Whether two keys may be equal on one node and not on another. A collation may be nondeterministic.
pub(crate) fn has_loose_key(schema: &RegionSchema) -> bool {
    let is_collated = |it: &RegionColumn| !matches!(it.collation.as_deref(), None | Some("default" | "C" | "POSIX"));
    let mut key = schema.primary_key.iter().flat_map(|key| &key.columns).filter_map(|id| schema.column(*id));
    key.any(|column| is_opaque(column) || is_collated(column))
}

/// The target's checks of one copy. Dropping it ends them.
pub(super) struct Audits {
    received: BTreeMap<RegionId, (Arc<RegionSchema>, Tally)>,
    running: JoinSet<Result<(), RegionError>>,
}

impl Audits {
    pub fn new(regions: impl Iterator<Item = (RegionId, Arc<RegionSchema>)>) -> Self {
        let received = regions.map(|(region, schema)| (region, (schema, Tally::default())));
        Self { received: received.collect(), running: JoinSet::new() }
    }

    pub fn receive(&mut self, region: RegionId, rows: &[TextRow]) {
        if let Some((schema, tally)) = self.received.get_mut(&region) {
            tally.add(&schema.columns, rows);
        }
    }

    /// Starts to read back a region whose snapshot is stored. Once this returns, later writes no longer disturb that.
    pub async fn start(&mut self, node: &Datanode, region: RegionId) -> Result<(), RegionError> {
        let Some((schema, sent)) = self.received.remove(&region).filter(|(_, sent)| sent.rows > 0) else {
            return Ok(());
        };
        self.wait_until_fewer_than(MOVE_AUDITS).await?;
        let (node, (pinned, is_pinned)) = (node.clone(), oneshot::channel::<()>());
        let audit = async move {
            let (mut held, mut pinned) = (Tally::default(), Some(pinned));
            let visit = |rows: &[TextRow]| {
                drop(pinned.take());
                held.add(&schema.columns, rows);
            };
            node.read_whole(region, visit).await?;
            require_count(held.rows, sent.rows)?;
            if held != sent {
                return Err(Fault::failed("its engine here has changed some of the values that the source sent"));
            }
            Ok(())
        };
        self.running.spawn(audit.map(move |result| result.map_err(|fault: Fault| fault.in_region(region))));
        is_pinned.await.ok();
        Ok(())
    }

    /// Waits for every audit that was started. Cancel-safe.
    pub async fn finish(&mut self) -> Result<(), RegionError> {
        self.wait_until_fewer_than(1).await
    }

    async fn wait_until_fewer_than(&mut self, count: usize) -> Result<(), RegionError> {
        while self.running.len() >= count
            && let Some(ended) = self.running.join_next().await
        {
            ended.map_err(Fault::from).map_err(|fault| RegionError::new(fault.kind(), fault.to_string()))??;
        }
        Ok(())
    }
}

pub(super) fn require_count(held: u64, at_source: u64) -> Result<()> {
    if held == at_source {
        return Ok(());
    }
    Err(Fault::failed(format!(
        "its copy has {held} rows, and its source has {at_source}. Two of its keys may be equal in one node's engine \
         and not in the other's"
    )))
}

impl Datanode {
    /// Counts the rows of a region while its writers are shut out, and so gives up soon.
    pub(super) async fn count_sealed(&self, region: RegionId) -> Result<u64> {
        let mut count = 0;
        let counted = timeout(MOVE_SEALED_COUNT_TIMEOUT, self.read_whole(region, |rows| count += rows.len() as u64));
        let late =
            |_| Fault::failed("it has too many rows to count while it is sealed. Move it while it is not written");
        counted.await.map_err(late)??;
        Ok(count)
    }

    /// Shows `visit` all the rows of one snapshot.
    async fn read_whole(&self, region: RegionId, mut visit: impl FnMut(&[TextRow])) -> Result<()> {
        let (sender, mut chunks) = mpsc::channel(1);
        let read = async {
            while let Some(chunk) = chunks.recv().await {
                if let CopyChunk::Rows(rows) = chunk {
                    visit(&rows);
                }
            }
        };
        let pause = self.moves().write_order.lock(region).boxed();
        tokio::join!(self.engine().export(region, pause, sender), read).0
    }
}

#[cfg(test)]
mod tests {
    use metasrv_types::{ColumnId, OpaqueType};

    use super::*;

    #[test]
    fn a_tally_follows_the_values_and_not_their_order_or_spelling() {
        let types = [DataType::Integer, DataType::Text, DataType::Opaque(OpaqueType::TsVector)];
        let column = |(id, data_type)| RegionColumn {
            id: ColumnId(id),
            name: format!("c{id}"),
            data_type,
            not_null: false,
            collation: None,
        };
        let columns: Vec<_> = (1..).zip(types).map(column).collect();
        let tally = |rows: &[&str]| {
            let row = |row: &&str| row.split('|').map(|text| (text != "~").then(|| text.to_owned())).collect();
            let mut tally = Tally::default();
            tally.add(&columns, &rows.iter().map(row).collect::<Vec<_>>());
            tally
        };
        let original = tally(&["1|a|x y", "2|~|z"]);
        assert!(original == tally(&["+2|~|'z'", "1|a|'x' 'y'"]));
        for changed in [["1|a|x y", "2||z"], ["2|a|x y", "1|~|z"], ["1|a|~", "2|~|z"], ["1|a|x y", "1|a|x y"]] {
            assert!(original != tally(&changed), "{changed:?}");
        }
    }
}
