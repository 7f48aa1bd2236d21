//! A cluster whose engines a test can reach behind metasrv's back.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use metasrv_testing::{PATIENCE, Postgres, Process};
use serde::Deserialize;

use super::{Builder, Cluster, Engine, metasrv};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Sqlite,
    Postgres,
}

/// A line of `region list`.
#[derive(Clone, Debug, Deserialize)]
pub struct Region {
    pub id: u64,
    pub node: u64,
    pub location: String,
}

pub struct Shards {
    pub cluster: Cluster,
    /// The database of each PostgreSQL datanode.
    pub databases: BTreeMap<u64, String>,
    postgres: OnceLock<Arc<Postgres>>,
}

impl Shards {
    pub fn start(kinds: &[Kind]) -> Self {
        Self::with(Cluster::builder(), kinds)
    }

    /// A datanode of each kind, numbered from 1.
    pub fn with(builder: Builder, kinds: &[Kind]) -> Self {
        let (postgres, mut databases) = (OnceLock::new(), BTreeMap::new());
        let engines = (1..).zip(kinds).map(|(node, kind)| match kind {
            Kind::Sqlite => Engine::Sqlite,
            Kind::Postgres => {
                let server = postgres.get_or_init(Postgres::shared);
                Engine::Postgres(server.url(databases.entry(node).or_insert_with(|| server.create_database())))
            }
        });
        let cluster = builder.engines(engines).start();
        Self { cluster, databases, postgres }
    }

    /// Started at first use, so that a test on SQLite alone needs none.
    pub fn postgres(&self) -> &Postgres {
        self.postgres.get_or_init(Postgres::shared)
    }

    pub fn regions(&self, table: &str) -> Vec<Region> {
        let lines = self.cluster.cli().ok(&["region", "list", table]);
        lines.into_iter().map(|line| serde_json::from_value(line).unwrap()).collect()
    }

    /// Starts a stopped datanode on its own data and on other addresses.
    pub fn start_at(&self, node: u64, listen: &str, advertise: &str) -> Process {
        let engine = match self.databases.get(&node) {
            Some(database) => self.postgres().url(database),
            None => format!("sqlite:{}", self.cluster.folder().join(format!("node{node}")).display()),
        };
        let mut command = metasrv();
        command.args(["datanode", "--id", &node.to_string(), "--server", &self.cluster.addresses()]);
        command.args(["--engine", &engine, "--listen", listen, "--advertise", advertise]);
        let mut process = Process::spawn(command, self.cluster.folder().join(format!("node{node}.log")));
        process.wait_for_port(listen);
        process
    }

    /// Runs SQL in the region's engine. `$table` stands for the region's table.
    #[track_caller]
    pub fn tamper(&self, region: &Region, sql: &str) {
        if let Some(database) = self.databases.get(&region.node) {
            let sql = sql.replace("$table", &region.location);
            self.postgres().sql(database, &format!("{} {sql}", Postgres::AS_DATANODE));
            return;
        }
        let file = rusqlite::Connection::open(&region.location).unwrap();
        file.busy_timeout(PATIENCE).unwrap();
        file.execute_batch(&sql.replace("$table", "data")).unwrap();
    }
}

/// Makes a module with a test for each engine out of each `fn name(kind: Kind)`.
macro_rules! on_both_engines {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn on_sqlite() {
                super::$name($crate::harness::Kind::Sqlite);
            }

            #[test]
            #[ignore = "needs PostgreSQL: run scripts/test"]
            fn on_postgres() {
                super::$name($crate::harness::Kind::Postgres);
            }
        }
    )+};
}
pub(crate) use on_both_engines;
