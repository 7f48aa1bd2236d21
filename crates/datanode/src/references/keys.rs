//! The parent's side of a foreign key: says which keys a region lacks.

use futures::future::join;
use metasrv_catalog::region::{RegionColumn, RegionSchema};
use metasrv_types::{ColumnId, RegionId, Value, encode_key};
use tokio::sync::mpsc;

use crate::Datanode;
use crate::engine::{Pages, Search, TextRow, serving_at};
use crate::fault::{Fault, Result};
use crate::limits::LOOKUP_KEYS;

/// As `FindKeysRequest`.
pub(super) struct KeyQuery {
    pub version: u64,
    pub columns: Vec<ColumnId>,
    pub keys: Vec<Vec<Value>>,
    pub change_id: Option<String>,
    pub statements: Vec<u32>,
}

impl Datanode {
    pub(super) async fn missing_keys(&self, region: RegionId, query: KeyQuery) -> Result<Vec<u32>> {
        let entry = self.engine().peek(region).await?;
        let state = serving_at(entry.as_ref(), query.version)?;
        let found = match &query.change_id {
            None => self.has_keys(region, &state.schema, &query.columns, query.keys).await?,
            Some(id) => {
                let staged = self.staged(region, state).filter(|staged| staged.prepared.id == *id);
                staged.ok_or_else(|| Fault::busy("it has yet to stage the change"))?.has_keys(self, &query).await?
            }
        };
        Ok((0..).zip(found).filter(|(_, is_found)| !is_found).map(|(position, _)| position).collect())
    }

    /// Whether the region has each key, which may be of a wider type than its columns.
    pub(super) async fn has_keys(
        &self,
        region: RegionId,
        schema: &RegionSchema,
        columns: &[ColumnId],
        keys: Vec<Vec<Value>>,
    ) -> Result<Vec<bool>> {
        let fit = |(value, id): (&Value, &ColumnId)| {
            let fitted = Value::parse(&schema.column(*id)?.data_type, &value.to_text()?).ok()?;
            (encode_key([&fitted]) == encode_key([value])).then_some(fitted)
        };
        let mut found = vec![false; keys.len()];
        let fitted = keys
            .iter()
            .enumerate()
            .filter_map(|(at, key)| Some((at, key.iter().zip(columns).map(fit).collect::<Option<_>>()?)));
        let (positions, keys): (Vec<_>, _) = fitted.unzip();
        for (position, row) in positions.into_iter().zip(self.find_rows(region, schema, columns, keys, false).await?) {
            found[position] = row.is_some();
        }
        Ok(found)
    }

    /// As [`Engine::find`](crate::engine::Engine::find), for any number of keys.
    pub(super) async fn find_rows(
        &self,
        region: RegionId,
        schema: &RegionSchema,
        columns: &[ColumnId],
        keys: Vec<Vec<Value>>,
        is_whole: bool,
    ) -> Result<Vec<Option<TextRow>>> {
        let (mut rows, mut keys) = (Vec::new(), keys.into_iter());
        while keys.len() > 0 {
            let search =
                Search { columns: columns.to_vec(), keys: keys.by_ref().take(LOOKUP_KEYS).collect(), is_whole };
            rows.extend(self.engine().find(region, schema.version, search).await?);
        }
        Ok(rows)
    }

    /// Shows `visit` the region's rows, a page at a time.
    pub(super) async fn visit_rows<F: Future<Output = Result<()>>>(
        &self,
        region: RegionId,
        schema: &RegionSchema,
        mut visit: impl FnMut(Vec<TextRow>) -> F,
    ) -> Result<()> {
        let (sender, mut receiver) = mpsc::channel(1);
        let scan = async move { self.engine().scan(region, schema.version, &Pages(sender)).await };
        let visits = async move {
            while let Some(page) = receiver.recv().await {
                visit(page.rows).await?;
            }
            Ok(())
        };
        let (scanned, visited): (_, Result<()>) = join(scan, visits).await;
        visited.and(scanned)
    }
}

/// A row's values, in the columns that `is_wanted` picks by position. The others are null.
pub(super) fn read_row(
    schema: &RegionSchema,
    texts: &TextRow,
    is_wanted: impl Fn(usize) -> bool,
) -> Result<Vec<Value>> {
    let read = |(position, column): (usize, &RegionColumn)| match texts.get(position) {
        Some(Some(text)) if is_wanted(position) => {
            Value::parse(&column.data_type, text).map_err(|error| Fault::misfit(Some(&column.name), error))
        }
        _ => Ok(Value::Null),
    };
    schema.columns.iter().enumerate().map(read).collect()
}
