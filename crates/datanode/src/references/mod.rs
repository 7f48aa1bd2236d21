//! Enforces what reaches beyond one region: that a row belongs in its region, and foreign keys. It works above the
//! engines, on their `find` and `scan`, so a parent and its child may be on any two.
//!
//! No lock spans regions. Managed tables have no DELETE, so a parent row that was seen once stays, but for two things:
//!
//! | Could take a parent away | Why it does not |
//! |---|---|
//! | A change: TRUNCATE, DROP or a retype | It changes the child too. A lookup names the parent's version, and a write the child's |
//! | A write that replaces the row, with another value in a unique key | It is refused, if a foreign key refers to that key |
//!
//! [`put`] checks a client's rows. [`staged`] and [`validate`] check a transaction, statement by statement, at Stage.
//! [`audit`] finds the rows whose parent was lost with its storage.

mod audit;
mod keys;
mod lookup;
mod put;
mod replay;
mod rules;
mod service;
mod staged;
mod validate;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use metasrv_client::Client;
use metasrv_net::Connector;
use metasrv_types::{RegionId, TableId};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::rules::Rules;
pub(crate) use self::service::KeyService;
use self::validate::Validation;
use crate::directory::{Addresses, Directory};
use crate::limits::VALIDATIONS_AT_ONCE;
use crate::locks::RegionLocks;

pub(crate) struct References {
    /// Absent on a node that has no servers, and so no rules.
    directory: OnceLock<Directory>,
    /// Held from a write's checks until it is stored.
    writes: RegionLocks,
    rules: Mutex<HashMap<TableId, Arc<Rules>>>,
    /// For each region whose prepared change has a part in foreign keys. All of it can be worked out again.
    validations: Mutex<HashMap<RegionId, Validation>>,
    scans: Semaphore,
}

impl Default for References {
    fn default() -> Self {
        let (directory, writes, rules, validations) = Default::default();
        Self { directory, writes, rules, validations, scans: Semaphore::new(VALIDATIONS_AT_ONCE) }
    }
}

impl References {
    /// Takes rules and addresses from this client's leader.
    pub fn ask(&self, client: Client, connector: &Connector) {
        self.directory.get_or_init(|| Directory::new(Addresses::Leader(client), connector));
    }

    pub fn close(&self) {
        self.validations.lock().clear();
    }
}
