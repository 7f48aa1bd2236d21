//! Random DDL and DML at a source, which also crashes and is restored. An operator does only what each stopped job
//! advises. At rest, the table and its sinks must equal the source, and the source must take writes.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fastrand::Rng;
use metasrv_testing::{Grammar, PATIENCE, Postgres, long};
use serde_json::Value;

use super::audit;
use crate::harness::{Cli, Cluster, Engine, text};

const STEPS: usize = 12;
const EVENTS: [&str; 6] = ["crash", COPY, COPY, COPY, "restart a datanode", "come to rest"];
const COPY: &str = "back up, or restore if there is a backup";
const TYPES: &str = "CREATE TYPE mood AS ENUM ('a', 'b'); CREATE TYPE pair AS (x int); CREATE TABLE other (x text)";
const COLUMNS: &str = "id int PRIMARY KEY, n int, price numeric(8, 1), m mood, note varchar(12), p pair, day date";
const PARTITIONS: &str = "PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (30); CREATE TABLE high PARTITION OF t DEFAULT";

const RULES: &[(&str, &[&str])] = &[
    ("n", &["1", "2", "3", "4", "5", "6", "7"]),
    ("some", &["id % 8 = <n>", "id < <n>0", "id > <n><n>"]),
    ("label", &["(enum_range(NULL::mood))[1]", "(enum_range(NULL::mood))[2]"]),
    (
        "write",
        &[
            "INSERT INTO t (id, n, m) SELECT i, <n>, <label> FROM generate_series(<n>, <n><n>) i ON CONFLICT DO NOTHING",
            "UPDATE t SET n = n % 1000 + <n>, m = <label> WHERE <some>",
            "UPDATE t SET price = <n>.<n><n><n>, note = left('note <n> long', <n>), p = '(<n>)' WHERE <some>",
            "UPDATE t SET day = '2020-01-0<n> 0<n>:00' WHERE <some>",
            "UPDATE t SET id = id + 100 WHERE <some> AND id + 100 NOT IN (SELECT id FROM t)",
            "DELETE FROM t WHERE <some>",
            "INSERT INTO other SELECT repeat('x', 100) FROM generate_series(1, <n>000)",
        ],
    ),
    (
        "change",
        &[
            "ALTER TABLE t ALTER n TYPE int USING n % 1000 * <n>",
            "ALTER TABLE t ALTER n TYPE bigint",
            "ALTER TABLE t ALTER id TYPE bigint",
            "ALTER TABLE t ALTER price TYPE numeric",
            "ALTER TABLE t ALTER price TYPE numeric(8, 1)",
            "ALTER TABLE t ALTER note TYPE varchar(<n>) USING left(note, 1)",
            "ALTER TABLE t ALTER note TYPE text",
            "ALTER TABLE t ALTER day TYPE timestamp",
            "ALTER TABLE t ALTER n TYPE text; <write>; ALTER TABLE t ALTER n TYPE int USING length(n)",
            "ALTER TABLE t DROP note, ADD note varchar(9) DEFAULT 'new <n>'",
            "ALTER TABLE t DROP day",
            "ALTER TABLE t ADD extra<n> float DEFAULT random()",
            "ALTER TABLE t ADD twice int GENERATED ALWAYS AS (id * 2) STORED",
            "ALTER TABLE t ADD thrice int GENERATED ALWAYS AS (id * 3) VIRTUAL",
            "ALTER TYPE mood RENAME VALUE 'a' TO 'c<n>'",
            "ALTER TYPE mood RENAME VALUE 'b' TO 'x'; <write>; ALTER TYPE mood RENAME VALUE 'x' TO 'b'",
            "ALTER TYPE pair ADD ATTRIBUTE y<n> int",
            "ALTER TABLE t REPLICA IDENTITY DEFAULT; <write>; ALTER TABLE t REPLICA IDENTITY FULL",
            "ALTER TABLE t REPLICA IDENTITY NOTHING",
            "ALTER TABLE t DROP CONSTRAINT t_pkey; INSERT INTO t (id, n) SELECT id, -1 FROM t; DELETE FROM t WHERE n = -1;
             ALTER TABLE t ADD PRIMARY KEY (id)",
            "ALTER PUBLICATION $slot SET (publish = 'insert'); <write>;
             ALTER PUBLICATION $slot SET (publish = 'insert, update, delete, truncate')",
            "ALTER PUBLICATION $slot RENAME TO away; <write>; ALTER PUBLICATION away RENAME TO $slot",
            "ALTER PUBLICATION $slot DROP TABLE t",
            "CREATE TABLE u (LIKE t); INSERT INTO u (id, n) SELECT id, <n> FROM t; DROP TABLE t; ALTER TABLE u RENAME TO t;
             ALTER TABLE t ADD PRIMARY KEY (id), REPLICA IDENTITY FULL",
            "TRUNCATE t; <write>",
            "TRUNCATE low",
            "ALTER TABLE t DETACH PARTITION low; UPDATE low SET n = <n>; ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (30)",
            "ALTER TABLE t DETACH PARTITION low",
            "CREATE INDEX ON t (n); COMMENT ON TABLE t IS '<n>'; ALTER TABLE t ALTER n SET DEFAULT <n>",
            "CLUSTER t USING t_pkey",
            "SELECT pg_terminate_backend(active_pid, 1000), pg_drop_replication_slot(slot_name) FROM pg_replication_slots",
        ],
    ),
];

/// A server and a cluster, for one seed at a time.
struct Bench {
    postgres: Postgres,
    cluster: Cluster,
    database: String,
    cli: Cli,
    /// All that has been done, for the report of a failure.
    history: Vec<String>,
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_table_and_its_sinks_equal_their_source_or_say_how_to() {
    let chosen = std::env::var("METASRV_TEST_SEEDS").ok().map(|seeds| {
        let (first, end) = seeds.split_once("..").expect("seeds are given as 100..120");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let shards = Postgres::shared();
    // A long run plays 500 seeds: half on the oldest version, and half on the newest.
    let first = if shards.version() < 18 { 0 } else { 250 };
    let seeds: std::ops::Range<u64> = chosen.unwrap_or(if long() { first..first + 250 } else { 0..3 });
    let (benches, seeds) = (seeds.clone().count().min(8), Mutex::new(seeds));
    let work = || {
        let engines = [Engine::Sqlite, Engine::Postgres(shards.url(&shards.create_database()))];
        let cluster = Cluster::builder().engines(engines).start();
        let (postgres, cli) = (Postgres::start(), cluster.cli());
        let mut bench = Bench { postgres, cluster, database: String::new(), cli, history: Vec::new() };
        while let Some(seed) = { seeds.lock().unwrap().next() } {
            bench.play(seed);
            println!("seed {seed} passed");
        }
    };
    std::thread::scope(|scope| (0..benches).for_each(|_| drop(scope.spawn(work))));
}

impl Bench {
    fn play(&mut self, seed: u64) {
        let (mut rng, mut grammar, mut has_backup) = (Rng::with_seed(seed), Grammar::default(), false);
        RULES.iter().for_each(|(rule, texts)| grammar.add(rule, *texts));
        self.create(seed, if rng.u8(..3) == 0 { PARTITIONS } else { "" });
        let slot = self.postgres.sql(&self.database, "SELECT pubname FROM pg_publication");
        for _ in 0..STEPS {
            self.try_at_source(&grammar.expand("<write>", &mut rng));
            let choice = rng.u8(..24);
            self.history.extend(EVENTS.get(usize::from(choice)).map(|event| (*event).to_owned()));
            match choice {
                0 => self.postgres.restart(),
                1..=3 if std::mem::replace(&mut has_backup, true) => self.postgres.restore(),
                1..=3 => self.postgres.back_up(),
                4 => self.cluster.node(rng.u64(1..=2)).restart(),
                5 => self.come_to_rest(),
                6..=11 => std::thread::sleep(Duration::from_millis(rng.u64(..300))),
                _ => self.try_at_source(&grammar.expand("<change>", &mut rng).replace("$slot", &slot)),
            }
        }
        self.come_to_rest();
        self.postgres.sql(&self.database, "UPDATE t SET n = n + 1; INSERT INTO t (id, n, note) VALUES (9000, 2, NULL)");
        self.come_to_rest();
        self.cli.sql(&format!("DROP DATABASE s{seed} CASCADE"));
        assert_eq!(self.postgres.sql(&self.database, "SELECT count(*) FROM pg_replication_slots"), "0");
        self.postgres.admin_sql("postgres", &format!("DROP DATABASE {} WITH (FORCE)", self.database));
    }

    fn create(&mut self, seed: u64, partitions: &str) {
        (self.database, self.cli) = (self.postgres.create_database(), self.cluster.cli().db(&format!("s{seed}")));
        self.history = vec![format!("seed {seed}")];
        let (url, path) = (self.postgres.url(&self.database), self.file());
        let script = format!(
            "{TYPES}; CREATE TABLE t ({COLUMNS}) {partitions}; ALTER TABLE t REPLICA IDENTITY FULL;
             INSERT INTO t SELECT i, i, i / 3.0, 'a', 'note', '(1)', '2020-01-01' FROM generate_series(1, 60) i"
        );
        self.postgres.sql(&self.database, &script);
        self.cli.sql(&format!(
            "CREATE DATABASE s{seed}; CREATE SOURCE s WITH (connector = 'postgres', url = '{url}');
             CREATE TABLE t (*) FROM s TABLE 't' PARTITION BY HASH (id) PARTITIONS 2;
             CREATE SINK file FROM t WITH (connector = 'jsonl', path = '{path}', auto_refresh_schema = true);
             CREATE SINK copy FROM t WITH (connector = 'postgres', url = '{url}', table = 'copied', auto_refresh_schema = true);
             CREATE TABLE evens (id bigint PRIMARY KEY, n bigint);
             CREATE SINK feed INTO evens AS SELECT id, n FROM t WHERE n % 2 = 0"
        ));
    }

    fn file(&self) -> String {
        format!("{}.jsonl", self.history[0].replace(' ', "-"))
    }

    /// Many statements do not apply to the table as it has become, or to this version of PostgreSQL.
    fn try_at_source(&mut self, sql: &str) {
        if self.postgres.try_sql(&self.database, &format!("BEGIN; {sql}; COMMIT")).is_ok() {
            self.history.push(sql.to_owned());
        }
    }

    fn come_to_rest(&mut self) {
        let (deadline, mut advised) = (Instant::now() + 2 * PATIENCE, BTreeMap::<String, Instant>::new());
        loop {
            let jobs = self.cli.ok(&["job", "list"]);
            for job in jobs.iter().filter(|job| job["state"] == "stopped") {
                // A job takes a moment to notice that its fix has been made.
                let fix = text(job, "fix");
                if advised.get(&fix).is_none_or(|at| at.elapsed() > Duration::from_secs(4)) {
                    self.history.push(format!("{} is stopped: {}", job["name"], job["error"]));
                    self.follow(&fix);
                    advised.insert(fix, Instant::now());
                }
            }
            let is_idle = |job: &Value| job["state"] == "running" && job["error"].is_null();
            let verdict = if jobs.iter().all(is_idle) { self.compare() } else { Err("a job is not running".into()) };
            let Err(complaint) = verdict else { return };
            assert!(Instant::now() < deadline, "{complaint}\n{jobs:#?}\n{}", self.history.join("\n"));
            std::thread::sleep(Duration::from_millis(250));
        }
    }

    /// A fix may fail, if the source has changed again since.
    fn follow(&mut self, fix: &str) {
        if let Some(sql) = fix.strip_prefix("Run at the source: ") {
            return self.try_at_source(sql);
        }
        let outcome = match fix.rsplit_once("run: ").map(|(_, command)| command) {
            Some(command) => match command.strip_prefix("metasrv ") {
                Some(words) => self.cli.run(&words.split(' ').collect::<Vec<_>>()),
                None => self.cli.run(&["sql", command]),
            },
            None => return,
        };
        self.history.push(outcome.stderr);
    }

    fn compare(&self) -> Result<(), String> {
        let table = self.cli.one(&["table", "show", "t"]);
        let names: Vec<_> = table["columns"].as_array().unwrap().iter().map(|column| text(column, "name")).collect();
        let select = |list: &str, from: &str| {
            let lines = self.postgres.try_sql(&self.database, &format!("SELECT {list} FROM {from} ORDER BY id"))?;
            Ok::<_, String>(lines.lines().map(str::to_owned).collect::<Vec<_>>())
        };
        let expected = select(&names.join(", "), "t")?;
        let pairs = ["id", "n"].map(String::from);
        let versions = audit::replay(&audit::read(&self.cluster.folder().join("sinks").join(self.file())));
        for (what, found, expected) in [
            ("t", lines(self.cli.scan("t"), &names), &expected),
            ("copied", select(&names.join(", "), "copied")?, &expected),
            ("the file", lines(versions, &pairs), &select("id, n", "t")?),
            ("evens", lines(self.cli.scan("evens"), &pairs), &select("id, n", "t WHERE n % 2 = 0")?),
        ] {
            if found != *expected {
                return Err(format!("{what} has {found:?}, and the source {expected:?}"));
            }
        }
        self.postgres.try_sql(&self.database, "DELETE FROM t WHERE id < 0").map(drop)
    }
}

/// As psql prints them.
fn lines(mut rows: Vec<Value>, names: &[String]) -> Vec<String> {
    rows.sort_by_key(|row| row["id"].as_i64());
    let cell = |value: &Value| match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    rows.iter().map(|row| names.iter().map(|name| cell(&row[name])).collect::<Vec<_>>().join("|")).collect()
}
