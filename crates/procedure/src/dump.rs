//! A procedure's state as versioned JSON.

use std::ops::RangeInclusive;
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
    /// Serializes `state`. Raise `version` whenever its shape or meaning changes.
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

    /// Deserializes the state, if `version` wrote it. An older dump must go through [`upgrade`](Self::upgrade) first.
    pub fn read<T: DeserializeOwned>(&self, version: u32) -> Result<T, StepError> {
        self.read_any(version..=version)
    }

    /// [`read`](Self::read), for a type that is known to read each of these versions rightly.
    pub fn read_any<T: DeserializeOwned>(&self, versions: RangeInclusive<u32>) -> Result<T, StepError> {
        let (found, oldest, newest) = (self.version, versions.start(), versions.end());
        let failure = |message: String| StepError::fatal(format!("its dump {message}"));
        if found > *newest {
            Err(failure(format!("has version {found}, and this build reads up to version {newest}: run a newer build")))
        } else if found < *oldest {
            let advice = format!("add Dump::upgrade({found}, ..) to its loader");
            Err(failure(format!("has version {found}, and this build reads from version {oldest}: {advice}")))
        } else {
            serde_json::from_str(self.json()).map_err(|error| failure(format!("is unreadable: {error}")))
        }
    }

    /// Converts a dump of `version` to the next, and leaves any other as it is. Chain one call for each old version.
    pub fn upgrade<Old: DeserializeOwned, New: Serialize>(
        &self,
        version: u32,
        convert: impl FnOnce(Old) -> New,
    ) -> Result<Self, StepError> {
        if self.version == version { Self::new(version + 1, &convert(self.read(version)?)) } else { Ok(self.clone()) }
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
