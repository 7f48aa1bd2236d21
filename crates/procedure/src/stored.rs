//! Where the framework keeps things in the store, and the version stamp on every value.
//!
//! Finished procedures lie apart from live ones, so a takeover reads none of them.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, ProcedureId, Result};

/// The version of every value under `procedure/`.
const FORMAT: u32 = 1;

pub(crate) const COUNTERS: &str = "procedure/counters";
pub(crate) const LIVE: &str = "procedure/live/";
pub(crate) const FINISHED: &str = "procedure/finished/";
pub(crate) const POISONS: &str = "procedure/poison/";
pub(crate) const INDEX: &str = "procedure/index/";

pub(crate) fn live_key(id: ProcedureId) -> String {
    format!("{LIVE}{id}")
}

pub(crate) fn finished_key(id: ProcedureId) -> String {
    format!("{FINISHED}{id}")
}

pub(crate) fn poison_key(owner: ProcedureId) -> String {
    format!("{POISONS}{owner}")
}

/// The procedure that a live record's or a poison list's key names.
pub(crate) fn id_in(key: &str) -> Result<ProcedureId> {
    let id = key.rsplit('/').next().unwrap_or_default().parse();
    id.map_err(|error: Error| Error::Unreadable { key: key.to_owned(), reason: error.to_string() })
}

pub(crate) fn request_index_key(request_id: &str) -> String {
    format!("{INDEX}request/{request_id}")
}

/// A finished procedure has one index entry: under its request id if it has one.
pub(crate) fn index_key(id: ProcedureId, request_id: Option<&str>) -> String {
    request_id.map_or_else(|| format!("{INDEX}id/{id}"), request_index_key)
}

#[derive(Serialize, Deserialize)]
struct Stamped<T> {
    format: u32,
    value: T,
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(512);
    serde_json::to_writer(&mut bytes, &Stamped { format: FORMAT, value }).expect("stored types serialize");
    bytes
}

pub(crate) fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T> {
    let unreadable = |reason| Error::Unreadable { key: key.to_owned(), reason };
    let newer =
        |format| unreadable(format!("it has format {format}, and this build reads up to {FORMAT}: run a newer build"));
    match serde_json::from_slice::<Stamped<T>>(bytes) {
        Ok(stamped) if stamped.format <= FORMAT => Ok(stamped.value),
        Ok(stamped) => Err(newer(stamped.format)),
        Err(error) => match serde_json::from_slice::<Stamped<serde::de::IgnoredAny>>(bytes) {
            Ok(stamped) if stamped.format > FORMAT => Err(newer(stamped.format)),
            _ => Err(unreadable(error.to_string())),
        },
    }
}

/// Reads what it can of a value, whatever its format says.
pub(crate) fn salvage<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    serde_json::from_slice::<Stamped<T>>(bytes).ok().map(|stamped| stamped.value)
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub(crate) submitted: u64,
    pub(crate) finished: u64,
}
