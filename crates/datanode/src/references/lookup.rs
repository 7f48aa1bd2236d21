//! The child's side of a foreign key: takes rows' keys to the parent's regions.

use std::collections::{BTreeMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use metasrv_catalog::Route;
use metasrv_catalog::region::{Reference, RegionColumn, RegionErrorKind, RegionSchema};
use metasrv_proto::v1::region_key_service_client::RegionKeyServiceClient;
use metasrv_proto::v1::{FindKeysRequest, RegionRow};
use metasrv_types::{CastContext, DataType, Value, encode_key};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::keys::KeyQuery;
use crate::Datanode;
use crate::fault::{Fault, Result};
use crate::limits::{LOOKUP_KEYS, PAGE_BYTES, PEER_CALL_TIMEOUT, PEER_WHOLE_REGION_TIMEOUT, REGIONS_AT_ONCE};

/// The keys that some rows need their parent to have.
pub(super) struct Lookup<'a> {
    reference: &'a Reference,
    /// In the parent's types, without lengths or precisions.
    keys: Vec<Key>,
    seen: HashSet<(u32, Vec<u8>)>,
    /// The rows that break the foreign key whatever the parent holds.
    broken: Vec<usize>,
}

struct Key {
    /// The caller's name for the first row with this key.
    row: usize,
    statement: u32,
    values: Vec<Value>,
}

impl<'a> Lookup<'a> {
    pub fn new(reference: &'a Reference) -> Self {
        Self { reference, keys: Vec::new(), seen: HashSet::new(), broken: Vec::new() }
    }

    /// Counts a key of the parent as found.
    pub fn grant<'v>(&mut self, key: impl IntoIterator<Item = &'v Value>) {
        self.seen.insert((0, encode_key(key)));
    }

    /// `value` gives the row's value at a position of `schema`. The parent is taken as of `statement`, if it is staged.
    pub fn add<'v>(&mut self, row: usize, statement: u32, schema: &RegionSchema, value: impl Fn(usize) -> &'v Value) {
        let Reference { columns, parent_columns, match_full, parent_is_staged, .. } = self.reference;
        let positions = || columns.iter().filter_map(|id| schema.position(*id));
        let nulls = positions().filter(|position| value(*position).is_null()).count();
        if nulls > 0 {
            return self.broken.extend((*match_full && nulls < columns.len()).then_some(row));
        }
        let convert = |(position, parent): (usize, &RegionColumn)| {
            as_parent(value(position), &schema.columns[position].data_type, &parent.data_type)
        };
        let statement = if *parent_is_staged { statement } else { 0 };
        match positions().zip(parent_columns).map(convert).collect::<Option<Vec<_>>>() {
            Some(values) if self.seen.insert((statement, encode_key(&values))) => {
                self.keys.push(Key { row, statement, values });
            }
            Some(_) => {}
            None => self.broken.push(row),
        }
    }

    /// The first row of each key that the parent lacks, in order. `change_id` is that of the prepared change, if any.
    pub async fn missing(self, node: &Datanode, change_id: &str) -> Result<Vec<usize>> {
        let Self { reference, keys, mut broken, .. } = self;
        if reference.parent_routes.is_empty() {
            broken.extend(keys.iter().map(|key| key.row));
        } else if !keys.is_empty() {
            let calls = batches(reference, keys)?.into_iter().map(|(route, keys)| async move {
                let rows: Vec<_> = keys.iter().map(|key| key.row).collect();
                let missing = node.ask_parent(reference, route, change_id, keys).await;
                let missing = missing.map_err(|fault| unanswered(reference, route, fault))?;
                Ok::<_, Fault>(missing.into_iter().filter_map(|at| rows.get(at as usize).copied()).collect::<Vec<_>>())
            });
            let calls = stream::iter(calls.collect::<Vec<_>>()).buffer_unordered(REGIONS_AT_ONCE);
            broken.extend(calls.try_concat().await?);
        }
        broken.sort_unstable();
        Ok(broken)
    }
}

/// The refusal of a row of `schema` that has no parent.
pub(super) fn violation(reference: &Reference, schema: &RegionSchema) -> Fault {
    let column = reference.columns.first().and_then(|id| schema.column(*id)).map(|column| column.name.as_str());
    let Reference { name, parent_name, .. } = reference;
    Fault::misfit(
        column,
        format!("key violates foreign key constraint \"{name}\": table {parent_name} has no such row"),
    )
}

/// The parent's value that equals this one, if there can be one. PostgreSQL casts a value that casts implicitly, and
/// compares the others, such as a `bigint` with an `integer`, exactly.
fn as_parent(value: &Value, from: &DataType, to: &DataType) -> Option<Value> {
    if from == to || (from.is_integer() && to.is_integer()) || from.element().enum_ref().is_some() {
        return Some(value.clone());
    }
    let (from, to) = (from.unconstrained(), to.unconstrained());
    let cast = value.cast(&from, &to, CastContext::Assignment).ok()?;
    let is_exact = || cast.cast(&to, &from, CastContext::Assignment).is_ok_and(|back| back.compare(value).is_eq());
    (from.can_cast(&to, CastContext::Implicit) || is_exact()).then_some(cast)
}

/// Divides the keys among the parent's regions, in messages of bounded size.
fn batches(reference: &Reference, keys: Vec<Key>) -> Result<Vec<(Route, Vec<Key>)>> {
    let columns: Vec<_> = reference.parent_columns.iter().map(|it| (it.name.as_str(), &it.data_type)).collect();
    let router = reference.parent_partition.router(&columns).map_err(Fault::failed)?;
    let (mut open, mut full) = (BTreeMap::<Route, (usize, Vec<Key>)>::new(), Vec::new());
    for key in keys {
        let route = reference.parent_routes[router.route(&key.values)];
        let (bytes, batch) = open.entry(route).or_default();
        *bytes += key.values.iter().map(Value::heap_bytes).sum::<usize>();
        batch.push(key);
        if batch.len() >= LOOKUP_KEYS || *bytes >= PAGE_BYTES {
            full.extend(open.remove(&route).map(|(_, batch)| (route, batch)));
        }
    }
    full.extend(open.into_iter().map(|(route, (_, batch))| (route, batch)));
    Ok(full)
}

/// Nothing was written, so a parent that may yet answer only makes the child busy.
fn unanswered(reference: &Reference, Route { region, node }: Route, fault: Fault) -> Fault {
    let Reference { name, parent_name, .. } = reference;
    let message =
        format!("foreign key \"{name}\" needs region {region} of table {parent_name} on node {node}: {fault}");
    if matches!(fault, Fault::Engine(RegionErrorKind::Failed, _)) {
        Fault::failed(message)
    } else {
        Fault::busy(message)
    }
}

impl Datanode {
    /// The positions of the keys that the region lacks.
    async fn ask_parent(
        &self,
        reference: &Reference,
        route: Route,
        change_id: &str,
        keys: Vec<Key>,
    ) -> Result<Vec<u32>> {
        let change_id = reference.parent_is_staged.then(|| change_id.to_owned());
        let (statements, keys): (Vec<_>, Vec<_>) = keys.into_iter().map(|key| (key.statement, key.values)).unzip();
        if route.node == self.id() {
            let (version, columns) = (reference.parent_version, reference.parent_key());
            return self.missing_keys(route.region, KeyQuery { version, columns, keys, change_id, statements }).await;
        }
        // A staged parent may first have to read all its rows.
        let patience = if change_id.is_some() { PEER_WHOLE_REGION_TIMEOUT } else { PEER_CALL_TIMEOUT };
        let request = FindKeysRequest {
            cluster_id: self.admission().cluster_id,
            node_id: route.node.0,
            region_id: route.region.0,
            schema_version: reference.parent_version,
            columns: reference.parent_columns.iter().map(Into::into).collect(),
            keys: keys.iter().map(|key| RegionRow::from(&key[..])).collect(),
            statements: if change_id.is_some() { statements } else { Vec::new() },
            change_id,
        };
        let directory = self.references().directory.get().ok_or_else(|| Fault::failed("this node has no servers"))?;
        let mut service = RegionKeyServiceClient::new(directory.peer(route.node).await.map_err(Fault::busy)?.channel);
        let answer = timeout(patience, service.find_keys(request)).await;
        match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("it does not answer"))) {
            Ok(response) => Ok(response.into_inner().missing),
            Err(status) if matches!(status.code(), Code::Internal | Code::Unimplemented) => {
                Err(Fault::failed(status.message()))
            }
            Err(status) => {
                directory.note_failure(route.node);
                Err(Fault::busy(status.message()))
            }
        }
    }
}
