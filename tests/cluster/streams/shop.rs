//! A PostgreSQL table under load, and a cluster that streams it.

use std::process::Command;
use std::time::{Duration, Instant};

use metasrv_testing::{PATIENCE, Postgres, until};
use serde_json::Value;

use super::audit;
use crate::harness::{Builder, Cli, Cluster, Engine, Running, text};

/// `n` is new in every version of every row. `history` is what the source did, to hold the sinks against.
const SCHEMA: &str = "
    CREATE TABLE orders (id bigint PRIMARY KEY, n bigserial, note text DEFAULT 'none');
    ALTER TABLE orders REPLICA IDENTITY FULL;
    CREATE TABLE history (position bigserial, id bigint, n bigint, added boolean);
    CREATE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF TG_OP <> 'INSERT' THEN INSERT INTO history VALUES (DEFAULT, OLD.id, OLD.n, false); END IF;
        IF TG_OP <> 'DELETE' THEN INSERT INTO history VALUES (DEFAULT, NEW.id, NEW.n, true); END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER record AFTER INSERT OR UPDATE OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION record();";

fn load(pause: &str) -> String {
    format!("DO $$ DECLARE key bigint; BEGIN FOR round IN 1..200000 LOOP
    INSERT INTO orders (id) VALUES (random() * 400) ON CONFLICT DO NOTHING;
    key := random() * 400;
    UPDATE orders SET n = DEFAULT, note = 'round ' || round WHERE id BETWEEN key AND key + 2;
    key := random() * 400;
    DELETE FROM orders WHERE id = key;
    key := random() * 400;
    UPDATE orders SET id = 400 - key, n = DEFAULT WHERE id = key AND NOT EXISTS (SELECT FROM orders WHERE id = 400 - key);
    COMMIT;
    PERFORM pg_sleep({pause});
END LOOP; END $$")
}

pub const CREATE_ORDERS: &str = "CREATE TABLE orders (id bigint PRIMARY KEY, n bigint) FROM shop TABLE 'public.orders' \
                                 PARTITION BY HASH (id) PARTITIONS 4";
pub const CREATE_FEED: &str = "CREATE SINK feed INTO evens AS SELECT id, n / 2 FROM orders WHERE n % 2 = 0";

#[derive(Clone, Copy)]
pub enum Engines {
    Sqlite,
    Postgres,
    Both,
}

pub struct Shop {
    pub cluster: Cluster,
    pub cli: Cli,
    pub postgres: Postgres,
    pub database: String,
}

impl Shop {
    /// Three datanodes, and the source `shop`, whose table `orders` is empty.
    pub fn open(builder: Builder, engines: Engines) -> Self {
        let postgres = Postgres::start();
        let database = postgres.create_database();
        postgres.sql(&database, SCHEMA);
        let engine = |node| match (engines, node) {
            (Engines::Postgres, _) | (Engines::Both, 2) => Engine::Postgres(postgres.url(&postgres.create_database())),
            _ => Engine::Sqlite,
        };
        let cluster = builder.engines([1, 2, 3].map(engine)).start();
        let shop = Self { cli: cluster.cli(), cluster, postgres, database };
        shop.cli.sql(&format!("CREATE SOURCE shop WITH (connector = 'postgres', url = '{}')", shop.url()));
        shop
    }

    pub fn url(&self) -> String {
        self.postgres.url(&self.database)
    }

    /// Runs SQL at the source.
    #[track_caller]
    pub fn source(&self, script: &str) -> String {
        self.postgres.sql(&self.database, script)
    }

    /// One sink of each kind from `orders`: `audit`, `copy`, and `feed` into the table `evens`.
    pub fn create_sinks(&self) {
        let url = self.url();
        self.cli.sql(&format!(
            "CREATE SINK audit FROM orders WITH (connector = 'jsonl', path = 'audit.jsonl', auto_refresh_schema = true);
             CREATE SINK copy FROM orders
                 WITH (connector = 'postgres', url = '{url}', table = 'copied', auto_refresh_schema = true);
             CREATE TABLE evens (id bigint PRIMARY KEY, half bigint) PARTITION BY HASH (id) PARTITIONS 2;
             {CREATE_FEED}"
        ));
    }

    /// Starts a script at the source, which runs until [`end_session`](Self::end_session) is given its name.
    pub fn start_session(&self, name: &str, script: &str) -> Running {
        let mut command = Command::new(Postgres::program("psql"));
        command.args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-d", &self.url()]).env("PGAPPNAME", name);
        let mut session = Running::start(command, format!("SELECT 'connected';\n{script};\n").as_bytes());
        session.await_output("connected");
        session
    }

    pub fn end_session(&self, name: &str) {
        let end =
            format!("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = '{name}'");
        assert_eq!(self.source(&end), "t", "session {name} ended early");
    }

    /// Does `work` while the source is being inserted into, updated and deleted from.
    pub fn under_load(&mut self, work: impl FnOnce(&mut Self)) {
        self.under(&load("0.01"), work);
    }

    /// For work that waits until the jobs have caught up. On a slow machine, they never would under the full load.
    pub fn under_easing_load(&mut self, work: impl FnOnce(&mut Self)) {
        self.under(&load("least(0.01 + round / 1000.0, 0.4)"), work);
    }

    fn under(&mut self, load: &str, work: impl FnOnce(&mut Self)) {
        let _load = self.start_session("load", load);
        self.await_changes(50);
        work(self);
        self.await_changes(50);
        self.end_session("load");
    }

    pub fn await_changes(&self, more: u64) {
        let changes = || self.source("SELECT count(*) FROM history").parse::<u64>().unwrap();
        let target = changes() + more;
        until(PATIENCE, || changes() >= target);
    }

    pub fn job(&self, name: &str) -> Value {
        self.cli.one(&["job", "show", name])
    }

    #[track_caller]
    pub fn await_job(&self, name: &str, state: &str) -> Value {
        let mut job = Value::Null;
        self.eventually(PATIENCE, || {
            job = self.job(name);
            (job["state"] == state).then_some(()).ok_or_else(|| format!("{name} is not {state}"))
        });
        job
    }

    /// The names of the columns of the streamed `orders`, as a select list.
    pub fn columns(&self) -> String {
        let table = self.cli.one(&["table", "show", "orders"]);
        table["columns"].as_array().unwrap().iter().map(|column| text(column, "name")).collect::<Vec<_>>().join(", ")
    }

    /// A query's rows, in the form and order of [`Cli::scan`].
    pub fn query(&self, query: &str) -> Vec<Value> {
        let lines = self.source(&format!("SELECT to_json(result) FROM ({query}) result"));
        let mut rows: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        rows.sort_by_cached_key(Value::to_string);
        rows
    }

    /// Waits until `orders` equals the source, row for row.
    #[track_caller]
    pub fn await_table(&self) {
        let expected = self.query(&format!("SELECT {} FROM orders", self.columns()));
        self.eventually(PATIENCE, || same("orders", &self.cli.scan("orders"), &expected));
    }

    /// The same for `orders` and the outputs of [`create_sinks`](Self::create_sinks).
    #[track_caller]
    pub fn await_everything(&self) {
        self.await_table();
        let rows = self.query(&format!("SELECT {} FROM orders", self.columns()));
        let evens = self.query("SELECT id, n / 2 AS half FROM orders WHERE n % 2 = 0");
        let versions = self.query("SELECT id, n FROM orders");
        self.eventually(PATIENCE, || {
            same("copied", &self.query("SELECT * FROM copied"), &rows)?;
            same("evens", &self.cli.scan("evens"), &evens)?;
            same("audit.jsonl", &audit::replay(&self.audit()), &versions)
        });
    }

    /// For a sink that is older than the source's first change.
    #[track_caller]
    pub fn await_each_change_once(&self) {
        let history = self.source("SELECT id, n, added FROM history ORDER BY id, position");
        let history: Vec<_> = history.lines().map(str::to_owned).collect();
        self.eventually(PATIENCE, || same("the changes in audit.jsonl", &audit::history(&self.audit()), &history));
    }

    pub fn audit(&self) -> Vec<Value> {
        audit::read(&self.cluster.folder().join("sinks/audit.jsonl"))
    }

    #[track_caller]
    pub fn assert_slots_and_publications(&self, count: usize) {
        let counts = "SELECT (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_publication)";
        assert_eq!(self.source(counts), format!("{count}|{count}"), "slots|publications");
    }

    /// Waits for a check to pass, and else fails with its last complaint and the state of every job.
    #[track_caller]
    pub fn eventually(&self, patience: Duration, mut check: impl FnMut() -> Result<(), String>) {
        let deadline = Instant::now() + patience;
        while let Err(complaint) = check() {
            assert!(Instant::now() < deadline, "{complaint}\n{}", self.cli.plain().run(&["job", "list"]));
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

fn same<T: PartialEq + std::fmt::Debug>(what: &str, found: &[T], expected: &[T]) -> Result<(), String> {
    let Some(at) = (0..found.len().max(expected.len())).find(|&at| found.get(at) != expected.get(at)) else {
        return Ok(());
    };
    let (count, expected_count) = (found.len(), expected.len());
    Err(format!("{what}: {count} of {expected_count}, with {:?} in place of {:?}", found.get(at), expected.get(at)))
}
