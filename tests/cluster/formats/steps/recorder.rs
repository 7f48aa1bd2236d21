//! Runs the [`cases`] on one cluster of real processes, kills it, and packs what it leaves.

use std::fs;
use std::path::Path;

use metasrv_testing::{Etcd, PATIENCE, until};
use serde_json::Value;

use super::relay::{Relay, Trap};
use super::{Databases, Ending, Expected, NODES, SOURCE_ADDRESS, cases, rows_of, store, tar};
use crate::formats::record::{dump_database, tidy};
use crate::harness::{Cli, Cluster, Kind, text};

/// A call that is held must not time out, or its step would run again.
const FLAGS: [&str; 6] = ["--node-timeout", "1h", "--step-timeout", "10h", "--lease-ttl", "30s"];
pub const PARTITIONS: &str = "PARTITION ON COLUMNS (id) (id < 5, id >= 5)";
const SOURCE_COLUMNS: &str = "(id int PRIMARY KEY, v int, w int DEFAULT 5)";
const FIRST_ROWS: &str = "VALUES (1, 10), (2, 20), (7, 70)";
/// Later versions of PostgreSQL take more ids for a table than the recording did, so each has a gap around it.
const SKIP_OBJECT_IDS: &str = "SELECT lo_creat(-1) FROM generate_series(1, 50)";

pub struct Recorder {
    pub cli: Cli,
    cluster: Cluster,
    relay: Relay,
    databases: Databases,
    expected: Expected,
    stops: Vec<Stop>,
}

/// Where a procedure stands when the cluster is killed.
struct Stop {
    id: String,
    step: &'static str,
    /// See [`Case::advanced_to`].
    advanced: Option<(&'static str, &'static str)>,
}

pub fn record(archive: &Path, etcd: Option<&Etcd>, kind: Kind) {
    let databases = Databases::start(kind);
    // A slot cannot be copied. The test makes new slots, which must start before the positions that regions store.
    databases.postgres.admin_sql(&databases.source, &advance_log("0/4000000"));
    let cluster = Cluster::builder().nodes(0).stores(etcd.map(Etcd::url)).server_flags(&FLAGS).start();
    let (relay, expected) = (Relay::new(), Expected::default());
    let mut recorder = Recorder { cli: cluster.cli(), cluster, relay, databases, expected, stops: Vec::new() };
    cases::record(&mut recorder);
    for Stop { id, step, .. } in &recorder.stops {
        let procedure = recorder.cli.procedure(id);
        assert_eq!(procedure["step"], *step, "{procedure:#}");
    }
    recorder.pack(archive, etcd);
}

fn advance_log(past: &str) -> String {
    format!(
        "DO $$ BEGIN WHILE pg_current_wal_lsn() <= '{past}' LOOP PERFORM lo_creat(-1), pg_switch_wal(); END LOOP; END $$;"
    )
}

impl Recorder {
    pub fn add_node(&mut self) {
        let id = self.cluster.nodes.len() as u64 + 1;
        self.cluster.add_node_behind(&self.databases.engine(), |listen| self.relay.serve(id, listen));
        self.cluster.await_nodes();
    }

    pub fn create_source(&self, name: &str) -> String {
        format!("CREATE SOURCE {name} WITH (connector = 'postgres', url = '{}')", self.source_url())
    }

    pub fn source_url(&self) -> String {
        self.databases.postgres.url(&self.databases.source)
    }

    /// A case that has no table yet. In its SQL and its commands, `$` stands for its name.
    pub fn case(&mut self, name: &str) -> Case<'_> {
        eprintln!("recording {name}");
        Case { recorder: self, name: name.to_owned() }
    }

    /// A case whose table has two regions and three rows.
    pub fn table(&mut self, name: &str) -> Case<'_> {
        self.case(name).given(&format!("CREATE TABLE $ (id int PRIMARY KEY, v int) {PARTITIONS}")).filled("$")
    }

    /// A case whose table is at the source only, where it also has a column `w`.
    pub fn source_table(&mut self, name: &str) -> Case<'_> {
        let create = format!("CREATE TABLE {name} {SOURCE_COLUMNS}; ALTER TABLE {name} REPLICA IDENTITY FULL");
        self.databases
            .at_source(&format!("{SKIP_OBJECT_IDS}; {create}; INSERT INTO {name} {FIRST_ROWS}; {SKIP_OBJECT_IDS}"));
        self.case(name)
    }

    /// Makes the tables, publications and slots again. Readers store the ids of the first two, so those are kept.
    fn source_script(&self) -> String {
        let objects = self.databases.at_source(&format!(
            "SELECT format('DO $$ BEGIN WHILE lo_creat(-1) < %s LOOP END LOOP; END $$; %s;', oid::int8 - 1, statement)
             FROM (SELECT oid, format('CREATE TABLE %1$I {SOURCE_COLUMNS}; ALTER TABLE %1$I REPLICA IDENTITY FULL; '
                                      'INSERT INTO %1$I {FIRST_ROWS}', relname) AS statement
                   FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'
                   UNION ALL
                   SELECT p.oid, format('CREATE PUBLICATION %I FOR TABLE ONLY %s', pubname, prrelid::regclass)
                   FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid) objects ORDER BY oid;
             SELECT format('SELECT pg_create_logical_replication_slot(%L, %L);', slot_name, plugin)
             FROM pg_replication_slots"
        ));
        let end = self.databases.at_source("SELECT pg_current_wal_lsn()");
        format!("SET ROLE app;\n{objects}\nRESET ROLE;\n{}\n", advance_log(&end))
    }

    fn pack(mut self, archive: &Path, etcd: Option<&Etcd>) {
        self.cluster.servers.iter_mut().chain(&mut self.cluster.nodes).for_each(|member| member.kill());
        let (folder, postgres) = (self.cluster.folder(), &self.databases.postgres);
        fs::write(folder.join("expected.json"), serde_json::to_vec_pretty(&self.expected).unwrap()).unwrap();
        fs::write(folder.join("source.sql"), self.source_script()).unwrap();
        if let Some((shards, server)) = &self.databases.shards {
            fs::write(folder.join("shards.sql"), dump_database(&server.url(shards))).unwrap();
        }
        etcd.inspect(|etcd| store::export(etcd, folder));
        store::rewrite(folder, |key, value| {
            let mut value = value.replace(postgres.address(), SOURCE_ADDRESS);
            if let Some(Stop { step, advanced: Some((name, variant)), .. }) =
                self.stops.iter().find(|stop| key.ends_with(&format!("procedure/live/{}", stop.id)))
            {
                let (old, new) = (format!(r#"{{"{step}":"#), format!(r#"{{"{variant}":"#));
                assert_eq!(value.matches(&old).count(), 1, "{value}");
                value = value.replace(&old, &new).replacen(
                    &format!(r#""step":"{step}""#),
                    &format!(r#""step":"{name}""#),
                    1,
                );
            }
            value.replace(folder.to_str().unwrap(), "/var/lib/metasrv")
        });
        tidy(folder);
        let nodes: Vec<_> = (1..=NODES).map(|id| format!("node{id}")).collect();
        let mut members = vec!["expected.json", "source.sql", "shards.sql", "etcd.json", "meta.db", "sinks"];
        members.extend(nodes.iter().map(String::as_str));
        members.retain(|member| folder.join(member).exists());
        tar(
            folder,
            &["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "-czf"],
            archive,
            &members,
        );
    }
}

/// One case in the making. A method that speaks of "the procedure" means the last that the case started.
pub struct Case<'a> {
    recorder: &'a mut Recorder,
    name: String,
}

impl Case<'_> {
    fn expand(&self, text: &str) -> String {
        text.replace('$', &self.name)
    }

    fn ending(&mut self) -> &mut Ending {
        self.recorder.expected.procedures.last_mut().unwrap()
    }

    /// Runs SQL to its end.
    pub fn given(self, sql: &str) -> Self {
        self.recorder.cli.sql(&self.expand(sql));
        self
    }

    pub fn filled(self, table: &str) -> Self {
        self.given(&format!("INSERT INTO {table} (id, v) {FIRST_ROWS}"))
    }

    pub fn put(self, row: Value) -> Self {
        self.recorder.cli.put(&self.name, [row]);
        self
    }

    /// Waits until a job has brought the first rows to a table.
    pub fn fed(self, table: &str) -> Self {
        until(PATIENCE, || rows_of(&self.recorder.cli, &self.expand(table)).split(' ').count() == 4);
        self
    }

    /// Starts a command, which must end `done` unless the case goes on to say otherwise. Without a trap, it waits for
    /// a lock.
    pub fn start(self, words: &[&str], trap: impl Into<Option<Trap>>) -> Self {
        let words: Vec<_> = words.iter().map(|word| self.expand(word)).collect();
        let words: Vec<_> = words.iter().map(String::as_str).chain(["--no-wait"]).collect();
        let start = || text(&self.recorder.cli.one(&words), "procedure_id");
        let id = match trap.into() {
            Some(trap) => self.recorder.relay.catch(trap, start),
            None => text(&self.recorder.cli.await_state(&start(), "queued"), "id"),
        };
        let ending = Ending { case: self.name.clone(), id, state: "done".into(), is_paused: false };
        self.recorder.expected.procedures.push(ending);
        self
    }

    pub fn sql(self, sql: &str, trap: impl Into<Option<Trap>>) -> Self {
        self.start(&["sql", sql], trap)
    }

    /// Starts to move the table's first region between nodes 1 and 2.
    pub fn migrate(self, trap: impl Into<Option<Trap>>) -> Self {
        let region = &self.recorder.cli.ok(&["region", "list", &self.name])[0];
        let to = if region["node"] == 1 { "2" } else { "1" };
        self.start(&["region", "migrate", &region["id"].to_string(), "--to", to], trap)
    }

    /// Names the step at which the procedure must stand when the cluster is killed.
    pub fn at(mut self, step: &'static str) -> Self {
        let id = self.ending().id.clone();
        self.recorder.stops.push(Stop { id, step, advanced: None });
        self
    }

    /// A step that calls no datanode cannot be caught, although a crash or a pause can leave it stored. Its dump is
    /// that of the step before, under another `variant`. So the recorder lets the calls of the step before take effect,
    /// and renames the step in the stored record.
    pub fn advanced_to(self, step: &'static str, variant: &'static str) -> Self {
        self.recorder.stops.last_mut().unwrap().advanced = Some((step, variant));
        self
    }

    /// Demands that the procedure has children that are done, running and not begun.
    pub fn midway(mut self) -> Self {
        let id = self.ending().id.clone();
        let children = self.recorder.cli.procedure(&id)["children"].take();
        for state in ["done", "running", "not_started"] {
            assert!(children.as_array().unwrap().iter().any(|child| child["state"] == state), "{state}: {children:#}");
        }
        self
    }

    pub fn ends(mut self, state: &str) -> Self {
        self.ending().state = state.into();
        self
    }

    pub fn pause(mut self) -> Self {
        self.ending().is_paused = true;
        let id = self.ending().id.clone();
        self.recorder.cli.ok(&["procedure", "pause", &id]);
        self
    }

    /// Cancels the procedure, and catches its undo.
    pub fn cancel(mut self, trap: Trap) -> Self {
        let id = self.ending().id.clone();
        self.recorder.relay.catch(trap, || self.recorder.cli.run(&["procedure", "cancel", &id]));
        self.ends("rolled_back")
    }

    pub fn abandon(mut self) -> Self {
        let id = self.ending().id.clone();
        self.recorder.cli.ok(&["procedure", "abandon", &id, "--reason", "it is stuck"]);
        self.poisons("abandoned")
    }

    /// Waits until a refused call has poisoned the procedure.
    pub fn poisoned(self) -> Self {
        self.poisons("poisoned")
    }

    fn poisons(mut self, state: &str) -> Self {
        let id = self.ending().id.clone();
        self.recorder.cli.await_state(&id, state);
        let poisons =
            self.recorder.cli.ok(&["poison", "list"]).into_iter().filter(|poison| poison["procedure_id"] == id);
        let tables: Vec<_> = poisons.map(|poison| text(&poison, "key").replace("table/default.public.", "")).collect();
        assert!(!tables.is_empty());
        self.recorder.expected.poisoned.push(tables);
        self.ends(state)
    }

    /// The procedure lifts the case's poison when it ends, so the test has nothing to repair.
    pub fn lifts_the_poison(self) -> Self {
        self.recorder.expected.poisoned.pop();
        self
    }

    /// The case's table ends with these rows. A table of which a case says nothing must end up absent.
    pub fn has(self, rows: &str) -> Self {
        self.leaves("$", Some(rows))
    }

    pub fn leaves(self, table: &str, rows: Option<&str>) -> Self {
        self.recorder.expected.tables.insert(self.expand(table), rows.map(str::to_owned));
        self
    }

    pub fn dumps(self, needle: &str) -> Self {
        self.recorder.expected.dumped.push(self.expand(needle));
        self
    }
}
