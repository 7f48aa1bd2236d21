//! SQL over snapshots of a cluster's state. Internal to metasrv: its API may change at any time.
//!
//! It knows nothing of gRPC or of what the tables mean. The caller asks a [`Query`] what it reads, fetches that, and
//! hands both to an [`Engine`]. An engine plays up to three roles, and lacks one by not implementing its trait.
//!
//! | Engine | [`Delivery`] | [`Observation`] | [`Control`] |
//! |---|---|---|---|
//! | [`Sqlite`], embedded | yes | yes | yes |
//! | [`ClickHouse`], a pool of one-shot processes | yes | | |

mod clickhouse;
mod engine;
mod error;
mod limits;
mod query;
mod run;
mod sqlite;
mod table;

pub use clickhouse::{ClickHouse, Pool, Worker};
pub use engine::{Control, Delivery, Engine, Observation, Progress};
pub use error::Error;
pub use limits::{MAX_QUERY_BYTES, MAX_RESULT_BYTES};
pub use query::{Dialect, Query};
pub use run::{Body, Bound, Data, Frame, Run, RunId, Terminal};
pub use sqlite::Sqlite;
pub use table::{Column, Kind, Row, Table};
