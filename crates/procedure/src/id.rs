//! The identity of a procedure.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Error;

/// A version 7 UUID, so that ids sort roughly by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ProcedureId(Uuid);

tokio::task_local! {
    static CURRENT: ProcedureId;
}

impl ProcedureId {
    /// The procedure whose task this is. A transport can send it along, so that the other side logs it too.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(|id| *id).ok()
    }

    pub(crate) fn make_current<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    pub(crate) fn generate(now_ms: u64, random: &mut fastrand::Rng) -> Self {
        let mut bytes = [0; 10];
        random.fill(&mut bytes);
        Self(uuid::Builder::from_unix_timestamp_millis(now_ms, &bytes).into_uuid())
    }

    /// Its first 48 bits.
    pub(crate) fn made_ms(self) -> u64 {
        self.0.as_u64_pair().0 >> 16
    }
}

impl fmt::Display for ProcedureId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl fmt::Debug for ProcedureId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl FromStr for ProcedureId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |_| Error::Invalid { message: format!("{text:?} is not a procedure id: an id is a UUID") };
        Uuid::parse_str(text.trim()).map(Self).map_err(invalid)
    }
}
