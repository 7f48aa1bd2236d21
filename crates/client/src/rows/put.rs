//! Writes rows: one atomic call for each region, and an account of every row if any call fails.

use std::collections::BTreeMap;
use std::fmt;

use futures::{StreamExt, stream};
use metasrv_proto::v1::{PutRowsRequest, RegionRow};
use tonic::Code;

use super::waves::waves;
use super::{BadRow, Failure, Retries, Rows};
use crate::error::Error;
use crate::limits::MAX_PARALLEL_REGIONS;

/// What became of one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RowOutcome {
    /// It is stored.
    Written,
    /// It is not stored, and will not be.
    NotWritten,
    /// It was sent, and no answer came.
    Unknown,
}

/// Why not every row was written, and which were.
#[derive(Debug)]
#[non_exhaustive]
pub struct PutError {
    /// One for each row that was given, in order.
    pub outcomes: Vec<RowOutcome>,
    /// The row that was refused, if that is the cause.
    pub bad_row: Option<BadRow>,
    /// The cause.
    pub error: Error,
}

impl fmt::Display for PutError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for PutError {}

enum Stop {
    Row(BadRow),
    Other(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// The rows for one region, and their positions among those given.
#[derive(Default)]
struct Batch {
    indexes: Vec<usize>,
    rows: Vec<RegionRow>,
}

/// The batches that are still to be written, by [wave](waves) and partition.
type Batches = BTreeMap<(usize, usize), Batch>;

impl Rows {
    /// Writes rows, each a JSON object whose absent columns take their defaults. A row replaces the one with its primary
    /// key; without a primary key it is appended.
    ///
    /// Every row is checked before any is sent. The rows of one region are written together or not at all, but there is
    /// no transaction across regions. An append whose outcome is unknown is never sent again. If the table refers to
    /// itself, a row whose parent goes to another region is written after it, apart from its region's other rows.
    pub async fn put(&mut self, rows: &[impl AsRef<str>]) -> Result<(), PutError> {
        self.put_until(rows, std::future::pending()).await
    }

    /// Like [`put`](Self::put), and gives up when `stop` ends, with its text as the cause. Unlike a `put` that is
    /// dropped, it still tells what became of each row.
    pub async fn put_until(
        &mut self,
        rows: &[impl AsRef<str>],
        stop: impl Future<Output = String>,
    ) -> Result<(), PutError> {
        let rows: Vec<&str> = rows.iter().map(AsRef::as_ref).collect();
        let mut outcomes = vec![RowOutcome::NotWritten; rows.len()];
        let written = tokio::select! {
            written = self.write(&rows, &mut outcomes) => written,
            message = stop => Err(Error::Unreachable { message }.into()),
        };
        let (bad_row, error) = match written {
            Ok(()) => return Ok(()),
            Err(Stop::Row(bad)) => {
                let message = format!("row {}: {bad}", bad.index + 1);
                (Some(bad), Error::Refused { code: Code::InvalidArgument, message })
            }
            Err(Stop::Other(Error::Unreachable { message })) if outcomes.contains(&RowOutcome::Unknown) => {
                (None, Error::OutcomeUnknown { request_id: None, message })
            }
            Err(Stop::Other(error)) => (None, error),
        };
        Err(PutError { outcomes, bad_row, error })
    }

    async fn write(&mut self, rows: &[&str], outcomes: &mut [RowOutcome]) -> Result<(), Stop> {
        let mut retries = Retries::new();
        let (mut batches, mut generated) = self.route_by_latest(rows, outcomes, &mut retries).await?;
        while let Some(cause) = self.send(&mut batches, outcomes).await? {
            retries.pause(&self.client, &cause).await?;
            if self.refresh().await? {
                // Rows without an answer may be stored. If they were fitted again, they would get new keys or have
                // none, and be stored twice.
                if outcomes.contains(&RowOutcome::Unknown) && (generated || self.appends()) {
                    let message = format!("{cause}; and the table has changed since");
                    return Err(Error::OutcomeUnknown { request_id: None, message }.into());
                }
                (batches, generated) = self.route_by_latest(rows, outcomes, &mut retries).await?;
            }
        }
        Ok(())
    }

    /// Like [`route`](Self::route), but a refusal stands only if the table has not changed since it was read. Otherwise
    /// a row may name a column that is new, or a default may draw from a sequence that is gone.
    async fn route_by_latest(
        &mut self,
        rows: &[&str],
        outcomes: &[RowOutcome],
        retries: &mut Retries,
    ) -> Result<(Batches, bool), Stop> {
        loop {
            let refusal = match self.route(rows, outcomes).await {
                Err(refusal @ (Stop::Row(_) | Stop::Other(Error::Refused { .. }))) => refusal,
                routed => return routed,
            };
            let used = self.layout.table.clone();
            if self.refresh().await.is_err() || self.layout.table == used {
                return Err(refusal);
            }
            retries.pause(&self.client, &format!("{} keeps changing", used.name)).await?;
        }
    }

    fn appends(&self) -> bool {
        self.layout.table.primary_key().is_none()
    }

    /// Fits the rows that are not written yet and divides them among the regions.
    async fn route(&self, rows: &[&str], outcomes: &[RowOutcome]) -> Result<(Batches, bool), Stop> {
        let pending: Vec<usize> = (0..rows.len()).filter(|&index| outcomes[index] != RowOutcome::Written).collect();
        let fitted = self.fit(rows, &pending).await?.map_err(Stop::Row)?;
        let mut batches = Batches::new();
        let routed: Vec<_> = fitted.rows.iter().map(|(_, row)| (self.layout.router.route(row), &row[..])).collect();
        for (((index, values), (partition, _)), wave) in
            fitted.rows.iter().zip(&routed).zip(waves(&self.layout.table, &routed))
        {
            let batch = batches.entry((wave, *partition)).or_default();
            batch.indexes.push(*index);
            batch.rows.push(RegionRow::from(&values[..]));
        }
        Ok((batches, fitted.generated))
    }

    /// Sends every batch once, and removes those that were written. Returns why the rest should be sent again.
    async fn send(&self, batches: &mut Batches, outcomes: &mut [RowOutcome]) -> Result<Option<String>, Stop> {
        while let Some(&(wave, _)) = batches.keys().next() {
            if let Some(cause) = self.send_wave(wave, batches, outcomes).await? {
                return Ok(Some(cause));
            }
        }
        Ok(None)
    }

    /// `wave` is the first of those in `batches`.
    async fn send_wave(
        &self,
        wave: usize,
        batches: &mut Batches,
        outcomes: &mut [RowOutcome],
    ) -> Result<Option<String>, Stop> {
        let first = batches.range(..(wave + 1, 0));
        let calls: Vec<_> = first.clone().map(|(&(_, partition), batch)| self.send_batch(partition, batch)).collect();
        // This may be dropped while the calls are under way.
        let before = outcomes.to_vec();
        first.flat_map(|(_, batch)| &batch.indexes).for_each(|&index| outcomes[index] = RowOutcome::Unknown);
        let answers: Vec<_> = stream::iter(calls).buffered(MAX_PARALLEL_REGIONS).collect().await;
        outcomes.copy_from_slice(&before);
        let (mut again, mut stops) = (None, Vec::new());
        for (batch, answer) in batches.values().zip(answers) {
            let mut mark = |outcome| batch.indexes.iter().for_each(|&index| outcomes[index] = outcome);
            match answer {
                Ok(None) => mark(RowOutcome::Written),
                Ok(Some(bad)) => stops.push(Stop::Row(bad)),
                Err(Failure::Final(error)) => stops.push(error.into()),
                Err(Failure::NotDone(cause)) => again = Some(cause),
                Err(Failure::Unknown(message)) => {
                    mark(RowOutcome::Unknown);
                    if self.appends() {
                        stops.push(Error::OutcomeUnknown { request_id: None, message }.into());
                    } else {
                        again = Some(message);
                    }
                }
            }
        }
        batches.retain(|_, batch| outcomes[batch.indexes[0]] != RowOutcome::Written);
        let first = stops.into_iter().min_by_key(|stop| match stop {
            Stop::Other(_) => None,
            Stop::Row(bad) => Some(bad.index),
        });
        first.map_or(Ok(again), Err)
    }

    async fn send_batch(&self, partition: usize, batch: &Batch) -> Result<Option<BadRow>, Failure> {
        let (layout, route) = (&self.layout, self.layout.table.routes[partition]);
        let request = PutRowsRequest {
            cluster_id: layout.cluster_id.clone(),
            node_id: route.node.0,
            region_id: route.region.0,
            schema_version: layout.table.region_version,
            rows: batch.rows.clone(),
        };
        let answer = layout.service(partition).map_err(Failure::Final)?.put_rows(request).await;
        let Some(refusal) = answer.map_err(|status| layout.classify(partition, &status))?.into_inner().refusal else {
            return Ok(None);
        };
        match batch.indexes.get(refusal.row as usize) {
            Some(&index) => Ok(Some(BadRow { index, column: refusal.column, reason: refusal.reason })),
            None => Err(Failure::Final(Error::invalid_response("it refuses a row that was not sent"))),
        }
    }
}
