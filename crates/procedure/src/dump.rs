//! A procedure's state as versioned JSON.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::StepError;

/// What [`Procedure::dump`](crate::Procedure::dump) writes and a loader reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dump {
    version: u32,
    state: Arc<RawValue>,
}

impl Dump {
    /// Serializes `state`. Raise `version` whenever older code could misread it.
    pub fn new(version: u32, state: &impl Serialize) -> Result<Self, StepError> {
        Ok(Self { version, state: serde_json::value::to_raw_value(state)?.into() })
    }

    /// The version that wrote it, for a loader that migrates old state.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The state, as JSON text.
    pub fn json(&self) -> &str {
        self.state.get()
    }

    /// Deserializes the state, unless it was written by a version after `newest_version`.
    pub fn read<T: DeserializeOwned>(&self, newest_version: u32) -> Result<T, StepError> {
        if self.version > newest_version {
            return Err(StepError::fatal(format!(
                "its dump has version {}, and this build reads up to version {newest_version}: run a newer build",
                self.version
            )));
        }
        serde_json::from_str(self.json()).map_err(|error| StepError::fatal(format!("its dump is unreadable: {error}")))
    }

    pub(crate) fn emptied(&self) -> Self {
        Self { version: self.version, state: RawValue::NULL.to_owned().into() }
    }

    /// Keeps text that is not a dump, so that it can still be shown.
    pub(crate) fn of_unreadable(text: &str) -> Self {
        let state = serde_json::value::to_raw_value(text).expect("a string serializes");
        Self { version: 0, state: state.into() }
    }
}
