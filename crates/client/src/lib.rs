//! A client for a metasrv cluster.
//!
//! [`Client`] finds the leader from any member and follows it through a failover. It sends a change again under the
//! same request id until it has an answer, so nothing runs twice, and its [`Error`] tells a refusal from an unknown
//! outcome. Requests and responses are the protocol's own messages, in [`v1`].
//!
//! ```no_run
//! use metasrv_client::{Client, v1};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::new(["10.0.0.1:3002", "10.0.0.2:3002"])?;
//! let response = client
//!     .execute_sql(v1::ExecuteSqlRequest {
//!         sql: "CREATE TABLE users (id serial PRIMARY KEY, name text)".into(),
//!         options: Some(v1::SubmitOptions { wait: true, ..Default::default() }),
//!         ..Default::default()
//!     })
//!     .await?;
//! assert_eq!(response.procedure.unwrap_or_default().state(), v1::ProcedureState::Done);
//!
//! let mut users = client.rows(v1::Name { name: "users".into(), ..Default::default() }).await?;
//! users.put(&[r#"{"name": "Ada"}"#]).await?;
//! let mut scan = users.scan();
//! while let Some(page) = scan.next().await? {
//!     println!("{}", page.join("\n"));
//! }
//! # Ok(())
//! # }
//! ```
//!
//! An error says what became of the request:
//!
//! ```
//! use metasrv_client::{Client, Error};
//!
//! fn advice(error: &Error) -> &str {
//!     match error {
//!         Error::Unreachable { .. } => "nothing changed: try again",
//!         Error::OutcomeUnknown { .. } => "send it again under the same request id",
//!         _ => "correct it first",
//!     }
//! }
//!
//! assert_eq!(advice(&Client::new(["no port"]).unwrap_err()), "correct it first");
//! ```

#![warn(missing_docs)]

mod catalog;
mod client;
mod cluster;
mod connect;
mod ddl;
mod error;
mod fleet;
mod job;
mod leader;
mod limits;
mod procedure;
mod recovery;
mod rows;
mod watch;

pub use client::Client;
pub use error::{Error, Result};
pub use metasrv_net::{Channel, Connector, Error as CredentialsError, Tls, TlsOptions, Token};
pub use metasrv_proto::v1;
pub use recovery::Backup;
pub use rows::{BadRow, PutError, RowOutcome, Rows, Scan};
pub use watch::{CatalogChange, CatalogWatch, ProcedureWatch};
