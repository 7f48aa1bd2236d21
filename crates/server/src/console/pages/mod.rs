//! The data of each page, as JSON. `console/types.d.ts` gives the shapes.
//!
//! Commands are put together here, where they are quoted. Ids of nodes and regions are text, since JavaScript's
//! numbers cannot hold them all. Times are milliseconds since the Unix epoch, by the leader's clock.

mod concerns;
mod fleets;
mod hosts;
mod jobs;
mod overview;
mod procedure;
mod procedures;
mod tables;
mod waits;

use std::collections::HashMap;
use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use metasrv_ddl::Leader;
use metasrv_explain::{Move, shell_word};
use metasrv_proto::status::Reason;
use metasrv_proto::v1::GetPageRequest;
use serde_json::{Value, json};

use super::limits::PAGE_ROWS;
use crate::grpc::refusal::{Refusal, Result, invalid};
use crate::leadership::LeaderServices;

/// `address` is this server's own.
pub(crate) async fn page(services: Arc<LeaderServices>, address: &str, request: GetPageRequest) -> Result<String> {
    let GetPageRequest { name, parameters } = request;
    let program = format!("metasrv --server {}", shell_word(address));
    let visit = Visit { leader: services.leader.clone(), program, parameters };
    let page = match name.as_str() {
        "overview" => overview::page(&visit, &services.chart, address).await,
        "procedures" => procedures::page(&visit).await,
        "procedure" => procedure::page(&visit).await,
        "waits" => waits::page(&visit).await,
        "poisons" => concerns::poisons_page(&visit),
        "tables" => tables::list(visit).await,
        "table" => tables::one(&visit).await,
        "dropped" => tables::dropped(&visit).await,
        "fleets" => fleets::list(&visit),
        "fleet" => fleets::one(&visit).await,
        "jobs" => jobs::list(&visit).await,
        "job" => jobs::one(&visit).await,
        _ => Err(Refusal::new(Reason::NotFound, format!("the console has no page {name:?}"))),
    }?;
    Ok(json!({ "now": now_ms(), "leader": address, "term": services.term.number(), "page": page }).to_string())
}

fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// One request for a page.
struct Visit {
    leader: Leader,
    /// How a command starts.
    program: String,
    parameters: HashMap<String, String>,
}

impl Visit {
    /// A blank parameter counts as absent.
    fn optional<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let text = self.parameters.get(name).map(|text| text.trim()).filter(|text| !text.is_empty());
        text.map(|text| text.parse().map_err(|error| invalid(format!("{name}: {error}")))).transpose()
    }

    fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| invalid(format!("this page needs the parameter {name}")))
    }

    /// The page of `items` that starts at the offset in the parameter `name`.
    fn slice<T>(&self, name: &str, items: impl IntoIterator<Item = T>, row: impl FnMut(T) -> Value) -> Result<Value> {
        let offset: usize = self.optional(name)?.unwrap_or(0);
        let mut items = items.into_iter().skip(offset);
        let rows: Vec<_> = items.by_ref().take(PAGE_ROWS).map(row).collect();
        Ok(json!({ "rows": rows, "offset": offset, "size": PAGE_ROWS, "more": items.next().is_some() }))
    }

    fn moves(&self, moves: impl IntoIterator<Item = Move>) -> Value {
        let command = |arguments: String| format!("{} {arguments}", self.program);
        moves
            .into_iter()
            .map(|next| json!({ "purpose": next.purpose, "command": next.arguments.map(command) }))
            .collect()
    }
}
