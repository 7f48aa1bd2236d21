//! Conversions between messages and the `metasrv-catalog` model.

mod actor;
mod expr;
mod job;
mod model;
mod moving;
mod names;
mod object;
mod references;
mod region;
mod region_change;
mod task;
mod types;

use snafu::Snafu;
use tonic::Status;

/// A message that does not describe a model value.
#[derive(Clone, Debug, PartialEq, Eq, Snafu)]
#[snafu(display("{path}{}{reason}", if path.is_empty() { "" } else { ": " }))]
pub struct InvalidMessage {
    path: String,
    reason: String,
}

impl InvalidMessage {
    /// An error in the message itself. See [`within`](Self::within) for one in a field.
    pub fn new(reason: impl ToString) -> Self {
        Self { path: String::new(), reason: reason.to_string() }
    }

    /// Says that the error lies in `field` of the enclosing message.
    #[must_use]
    pub fn within(mut self, field: &str) -> Self {
        let dot = if self.path.is_empty() || self.path.starts_with('[') { "" } else { "." };
        self.path = format!("{field}{dot}{}", self.path);
        self
    }
}

impl From<InvalidMessage> for Status {
    fn from(error: InvalidMessage) -> Self {
        crate::status::Reason::Invalid.status(error.to_string())
    }
}
