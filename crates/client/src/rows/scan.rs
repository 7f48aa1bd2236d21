//! Reads a table, one region after another.

use metasrv_proto::v1::{ScanRowsRequest, ScanRowsResponse};
use metasrv_types::row_to_json;
use tonic::{Code, Streaming};

use super::{Failure, Retries, Rows};
use crate::error::{Error, Result};

impl Rows {
    /// Reads every row, in no particular order. The regions are read in turn, so it is not a snapshot of writes.
    /// But every region is read at one version of the table: the scan waits for a region that is behind, and fails with
    /// `ABORTED` if the table changes after the first rows.
    pub fn scan(&mut self) -> Scan<'_> {
        Scan { rows: self, partition: 0, stream: None, started: false, region_started: false }
    }
}

/// A table's rows, page by page. No row comes twice: a scan that cannot go on from where it broke off fails.
#[derive(Debug)]
pub struct Scan<'a> {
    rows: &'a mut Rows,
    partition: usize,
    stream: Option<Streaming<ScanRowsResponse>>,
    /// Whether any row has been returned, and any of the current region.
    started: bool,
    region_started: bool,
}

impl Scan<'_> {
    /// The next rows, each a JSON object, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<String>>> {
        let mut retries = Retries::new();
        while self.partition < self.rows.layout.table.routes.len() {
            match self.read_page().await {
                Ok(Some(page)) if page.rows.is_empty() => {}
                Ok(Some(page)) => {
                    (self.started, self.region_started) = (true, true);
                    return self.to_json(page).map(Some);
                }
                Ok(None) => (self.partition, self.region_started) = (self.partition + 1, false),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::NotDone(cause) | Failure::Unknown(cause)) => self.recover(&mut retries, &cause).await?,
            }
        }
        Ok(None)
    }

    /// Keeps the stream only while it has more to give.
    async fn read_page(&mut self) -> Result<Option<ScanRowsResponse>, Failure> {
        let (layout, partition) = (&self.rows.layout, self.partition);
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None if self.region_started => {
                return Err(Failure::Unknown(format!("{}: interrupted", layout.place(partition))));
            }
            None => {
                let route = layout.table.routes[partition];
                let request = ScanRowsRequest {
                    cluster_id: layout.cluster_id.clone(),
                    node_id: route.node.0,
                    region_id: route.region.0,
                    schema_version: layout.table.region_version,
                };
                let opened = layout.service(partition).map_err(Failure::Final)?.scan_rows(request).await;
                opened.map_err(|status| layout.classify(partition, &status))?.into_inner()
            }
        };
        let page = stream.message().await.map_err(|status| layout.classify(partition, &status))?;
        self.stream = page.is_some().then_some(stream);
        Ok(page)
    }

    async fn recover(&mut self, retries: &mut Retries, cause: &str) -> Result<()> {
        if self.region_started {
            return Err(match self.rows.refresh().await {
                Ok(true) => self.changed(),
                _ => Error::Unreachable { message: format!("the scan broke off and is incomplete: {cause}") },
            });
        }
        retries.pause(&self.rows.client, cause).await?;
        if self.rows.refresh().await? {
            if self.started {
                return Err(self.changed());
            }
            self.partition = 0;
        }
        Ok(())
    }

    /// Also keeps the scan from going on, in case its caller asks again.
    fn changed(&mut self) -> Error {
        self.region_started = true;
        let message =
            format!("{} changed during the scan, which is incomplete. Scan again", self.rows.layout.table.name);
        Error::Refused { code: Code::Aborted, message }
    }

    fn to_json(&self, page: ScanRowsResponse) -> Result<Vec<String>> {
        let schema = self.rows.layout.table.region_schema();
        let rows = page.rows.into_iter().map(|row| {
            let values = row.into_values(&schema).map_err(Error::invalid_response)?;
            Ok(row_to_json(schema.columns.iter().map(|column| column.name.as_str()), &values))
        });
        rows.collect()
    }
}
