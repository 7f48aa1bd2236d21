//! Fleets on real PostgreSQL servers, as a database's owner and no superuser.

mod changes;
mod crashes;
mod drift;
mod locks;
mod migrate;
mod shards;

use std::process::Command;
use std::sync::Arc;

use metasrv_testing::Postgres;

use crate::harness::{Builder, Cli, Cluster, Outcome, texts};

/// The fleet `app`, whose shards `s0`, `s1` and so on are databases of one server.
struct Fleet {
    cluster: Cluster,
    cli: Cli,
    postgres: Arc<Postgres>,
    databases: Vec<String>,
}

/// A server of the caller's own, with prepared transactions or without.
fn server(prepares: bool) -> Postgres {
    let mut postgres = Postgres::start();
    if prepares {
        postgres.admin_sql("postgres", "ALTER SYSTEM SET max_prepared_transactions = 16");
        postgres.restart();
    }
    postgres
}

impl Fleet {
    /// Each shard has `schema` before it joins.
    fn new(shards: usize, schema: &str) -> Self {
        Self::on(Cluster::builder().nodes(2), Postgres::shared(), shards, schema)
    }

    fn on(builder: Builder, postgres: Arc<Postgres>, shards: usize, schema: &str) -> Self {
        let cluster = builder.start();
        cluster.cli().sql("CREATE DATABASE app WITH (fleet = true)");
        let mut fleet = Self { cli: cluster.cli().db("app"), cluster, postgres, databases: Vec::new() };
        (0..shards).for_each(|_| _ = fleet.add(schema).expect(0));
        fleet
    }

    fn add(&mut self, schema: &str) -> Outcome {
        let (name, database) = (format!("s{}", self.databases.len()), self.postgres.create_database());
        self.postgres.sql(&database, schema);
        self.databases.push(database.clone());
        self.cli.run(&["shard", "add", &name, "--url", &self.postgres.url(&database)])
    }

    fn on_shard(&self, shard: usize, sql: &str) -> String {
        self.postgres.sql(&self.databases[shard], sql)
    }

    fn on_each(&self, sql: &str) -> Vec<String> {
        (0..self.databases.len()).map(|shard| self.on_shard(shard, sql)).collect()
    }

    #[track_caller]
    fn assert_all(&self, sql: &str, expected: &str) {
        assert_eq!(self.on_each(sql), vec![expected; self.databases.len()], "{sql}");
    }

    fn states(&self) -> Vec<String> {
        texts(&self.cli.ok(&["shard", "list"]), "state")
    }

    /// Writes files into the folder of migrations, and returns its path.
    fn folder(&self, files: &[(&str, &str)]) -> String {
        let folder = self.cluster.folder().join("migrations");
        std::fs::create_dir_all(&folder).unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(folder.join(name), text).unwrap());
        folder.display().to_string()
    }

    fn dump(&self, database: &str) -> Vec<String> {
        let mut command = Command::new(Postgres::program("pg_dump"));
        command.args(["--schema-only", "--exclude-schema=metasrv", &self.postgres.url(database)]);
        let dump = Outcome::of(command).expect(0).stdout;
        dump.lines().filter(|line| !line.contains("restrict ")).map(str::to_owned).collect()
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn the_guide_leads_from_three_databases_to_a_rolled_out_migration() {
    let (_, history) = crate::harness::follow_guide(include_str!("../../../docs/fleets.md"), 2);
    assert!(history.contains("roll out migration 3_status.sql"));
}
