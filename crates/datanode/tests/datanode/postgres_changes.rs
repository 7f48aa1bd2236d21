//! How the PostgreSQL engine stages a change and swaps it in.

use std::sync::Arc;

use fastrand::Rng;
use metasrv_catalog::region::RegionErrorKind::{BadData, Busy, Failed};
use metasrv_catalog::region::{
    RegionAction, RegionCall, RegionChange, RegionDone, RegionError, RegionSchema, RegionStep,
};
use metasrv_testing::{PATIENCE, Postgres, until_async};
use tokio_postgres::{Client, NoTls};

use crate::rig::{Leader, Rig, Storage, assert_has};

/// Statements about `t`, planned as one change.
struct Transaction {
    id: String,
    change: Arc<RegionChange>,
    /// The leader, once the change is committed.
    after: Leader,
}

fn planned_steps(rig: &mut Rig, sql: &str) -> Option<Vec<RegionStep>> {
    let planned = rig.try_plan(sql).ok()?;
    let calls = rig.calls(&planned, RegionAction::Prepare);
    rig.commit(&planned);
    let steps =
        |call: RegionCall| if let RegionAction::Prepare(change) = call.action { change.steps.clone() } else { vec![] };
    Some(calls.into_iter().flat_map(steps).collect())
}

/// `None` if the planner refuses a statement.
fn try_plan(rig: &mut Rig, script: &str) -> Option<Transaction> {
    let (before, from_version) = (rig.leader.clone(), rig.table().region_schema().version);
    let steps: Option<Vec<_>> = script.split(';').map(|sql| planned_steps(rig, sql)).collect();
    let target = rig.table().region_schema();
    let after = std::mem::replace(&mut rig.leader, before);
    rig.leader.fence = after.fence;
    let mut steps = steps?.concat();
    for step in &mut steps {
        if let RegionStep::Alter { schema, .. } = step {
            schema.version = target.version;
        }
    }
    Some(Transaction {
        id: format!("file {}", after.fence),
        change: RegionChange { from_version, target, steps }.into(),
        after,
    })
}

fn plan(rig: &mut Rig, script: &str) -> Transaction {
    try_plan(rig, script).unwrap_or_else(|| panic!("the planner refuses: {script}"))
}

impl Transaction {
    /// Serial fills start at 1.
    fn call(&self, rig: &mut Rig, action: RegionAction) -> RegionCall {
        let mut call = rig.call(&self.id, action, &[rig.region()]);
        call.regions[0].first_values = vec![1; self.change.serial_fills().count()];
        call
    }

    async fn slice(&self, rig: &mut Rig) -> Result<RegionDone, RegionError> {
        let call = RegionCall { in_slices: true, ..self.call(rig, RegionAction::Prepare(self.change.clone())) };
        rig.node.execute(call).await?.remove(0).result
    }

    async fn prepare(&self, rig: &mut Rig) -> Result<(), RegionError> {
        let call = self.call(rig, RegionAction::Prepare(self.change.clone()));
        rig.send(&[call]).await.map(drop)
    }

    async fn apply(&self, rig: &mut Rig) -> Result<(), RegionError> {
        let call = self.call(rig, RegionAction::Apply(self.change.clone()));
        rig.send(&[call]).await?;
        rig.leader.fence = std::mem::replace(&mut rig.leader, self.after.clone()).fence;
        Ok(())
    }

    async fn undo(&self, rig: &mut Rig) {
        let call = rig.call(&self.id, RegionAction::Undo, &[rig.region()]);
        rig.send(&[call]).await.unwrap();
    }
}

async fn run(rig: &mut Rig, script: &str) {
    let transaction = plan(rig, script);
    transaction.prepare(rig).await.unwrap_or_else(|error| panic!("{script}: {error}"));
    transaction.apply(rig).await.unwrap_or_else(|error| panic!("applying {script}: {error}"));
    assert_clean(rig, script).await;
}

/// The refusal of a `Prepare`, which must leave nothing behind.
async fn refusal(rig: &mut Rig, script: &str) -> RegionError {
    let error = plan(rig, script).prepare(rig).await.expect_err(script);
    assert_clean(rig, script).await;
    error
}

async fn assert_clean(rig: &Rig, after: &str) {
    rig.verify(after).await;
    let staged = "SELECT name FROM (
            SELECT relname FROM pg_class UNION ALL SELECT proname FROM pg_proc UNION ALL SELECT typname FROM pg_type
            UNION ALL SELECT tgname FROM pg_trigger UNION ALL SELECT conname FROM pg_constraint WHERE contype <> 'n'
            UNION ALL SELECT attname FROM pg_attribute JOIN pg_class ON oid = attrelid WHERE relkind = 'r'
        ) objects (name) WHERE name ~ '^_?staged'";
    assert_eq!(texts(&connect(rig).await, staged).await.unwrap(), [""; 0], "after {after}");
}

async fn connect(rig: &Rig) -> Client {
    let (client, connection) = tokio_postgres::connect(&rig.storage.engine(), NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// Rows as [`Rig::rows`] gives them, or else the error.
async fn texts(client: &Client, sql: &str) -> Result<Vec<String>, String> {
    let messages = client.simple_query(sql).await.map_err(|error| format!("{:?}", error.as_db_error()))?;
    let line = |message| match message {
        tokio_postgres::SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).map(|position| row.get(position).unwrap_or("~")).collect::<Vec<_>>().join("|"))
        }
        _ => None,
    };
    let mut rows: Vec<_> = messages.into_iter().filter_map(line).collect();
    rows.sort();
    Ok(rows)
}

fn admin(rig: &Rig, sql: &str) -> String {
    let Storage::Postgres { server, database, .. } = &rig.storage else { unreachable!() };
    let sql = sql.replace("{t}", &format!("metasrv_1.r{}", rig.region()));
    server.admin_sql(database, &format!("{} {sql}", Postgres::AS_DATANODE))
}

async fn on_a_server_of_its_own() -> Rig {
    let server = Postgres::start();
    let database = server.create_database();
    Rig::on(Storage::Postgres { url: server.url(&database), server: Arc::new(server), database }).await
}

/// A table that is too large to be staged in one transaction.
async fn with_rows(rig: &mut Rig) {
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b text)").await;
    rig.behind_its_back("INSERT INTO {t} SELECT n, n, md5(n::text) FROM generate_series(1, 5000) n");
}

/// Makes `held(n)`, which is true, wait at 2500 for as long as the returned session is open.
async fn hold_midway(rig: &Rig) -> Client {
    rig.behind_its_back(
        "CREATE OR REPLACE FUNCTION held(n bigint) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS
         $$ BEGIN IF n = 2500 THEN PERFORM pg_advisory_xact_lock_shared(1); END IF; RETURN true; END $$",
    );
    let holder = connect(rig).await;
    holder.batch_execute("SELECT pg_advisory_lock(1)").await.unwrap();
    holder
}

fn pick<'a>(random: &mut Rng, items: &[&'a str]) -> &'a str {
    items[random.usize(..items.len())]
}

fn random_statement(random: &mut Rng, schema: &RegionSchema, fresh: usize) -> String {
    const TYPES: &[&str] = &["smallint", "bigint", "numeric(3,1)", "text", "varchar(2)", "varchar(9)", "e"];
    let columns: Vec<_> = schema.columns.iter().map(|column| column.name.as_str()).collect();
    let checks = schema.checks.iter().map(|check| check.name.as_str());
    let constraints: Vec<_> = schema.keys().map(|key| key.name.as_str()).chain(checks).chain(["none"]).collect();
    let (a, b, data_type) = (pick(random, &columns), pick(random, &columns), pick(random, TYPES));
    let (constraint, value) = (pick(random, &constraints), random.u8(..5));
    let column = schema.columns.iter().find(|column| column.name == a).unwrap();
    let alter = match random.u8(..22) {
        0 => format!("ADD c{fresh} {data_type} {}", pick(random, &["", "", "NOT NULL", "UNIQUE"])),
        1 => format!("ADD c{fresh} {data_type} DEFAULT '1' {}", pick(random, &["", "NOT NULL", "UNIQUE"])),
        2 if columns.len() > 2 => format!("DROP {a}"),
        3 => format!("ALTER {a} {} NOT NULL", pick(random, &["SET", "DROP"])),
        4 => format!("ALTER {a} TYPE {data_type} USING {b}::text::{data_type}"),
        5 => format!("ALTER {a} TYPE {data_type}"),
        6 => format!("ADD CONSTRAINT k{fresh} {} ({a})", pick(random, &["UNIQUE", "PRIMARY KEY"])),
        7 => format!("ADD CONSTRAINT k{fresh} CHECK (concat({a}) <> '{value}') {}", pick(random, &["", "NOT VALID"])),
        8 => format!(
            "ADD CONSTRAINT k{fresh} CHECK ({a} IS NULL OR {b} IS NOT NULL) {}",
            pick(random, &["", "NOT VALID"])
        ),
        9 | 10 => format!("DROP CONSTRAINT {constraint}"),
        11 => format!("VALIDATE CONSTRAINT {constraint}"),
        12 => format!("RENAME {a} TO c{fresh}"),
        13 => format!("RENAME CONSTRAINT {constraint} TO k{fresh}"),
        14 => return format!("CREATE UNIQUE INDEX i{fresh} ON t ({a}) WHERE {b} IS NOT NULL"),
        15 if random.bool() => return "TRUNCATE t".to_owned(),
        16..19 => {
            let filter = pick(random, &["=", "<>", "<>"]);
            // PostgreSQL checks a key row by row, so whether rows may trade its values depends on their order.
            let is_key = !schema.indexes.is_empty() || schema.keys().any(|key| key.columns.contains(&column.id));
            let new = if is_key { format!("'{}'", random.u8(..5)) } else { format!("{b}::text::{}", column.data_type) };
            return format!("UPDATE t SET {a} = {new} WHERE {b}::text {filter} '{value}'");
        }
        _ => {
            let mut row = || columns.iter().map(|_| format!("'{}'", random.u8(..5))).collect::<Vec<_>>().join(", ");
            let (rows, on_key) = (format!("({}), ({})", row(), row()), format!("ON CONFLICT ({a}) DO NOTHING"));
            return format!("INSERT INTO t VALUES {rows} {}", pick(random, &["", "ON CONFLICT DO NOTHING", &on_key]));
        }
    };
    format!("ALTER TABLE t {alter}")
}

/// Up to five statements that the planner accepts.
fn random_script(random: &mut Rng, rig: &mut Rig, round: usize) -> String {
    let (before, mut statements) = (rig.leader.clone(), Vec::new());
    for number in 0..random.usize(1..6) {
        let sql = random_statement(random, &rig.table().region_schema(), 10 * round + number);
        statements.extend(planned_steps(rig, &sql).map(|_| sql));
    }
    rig.leader = before;
    statements.join(";")
}

/// Writes a random row to the region, and to PostgreSQL's own `t` if `staged` would then still run there.
async fn random_write(random: &mut Rng, rig: &Rig, oracle: &Client, staged: &str, history: &mut String) {
    let schema = rig.table().region_schema();
    let row: Vec<_> = schema.columns.iter().map(|_| pick(random, &["~", "0", "1", "2", "3", "4", "400"])).collect();
    let values: Vec<_> =
        row.iter().map(|text| if *text == "~" { "NULL".to_owned() } else { format!("'{text}'") }).collect();
    let set: Vec<_> = schema.columns.iter().map(|column| format!("{0} = excluded.{0}", column.name)).collect();
    let replace = |key: &str| format!("ON CONFLICT ON CONSTRAINT {key} DO UPDATE SET {}", set.join(", "));
    let replace = schema.primary_key.as_ref().map(|key| replace(&key.name)).unwrap_or_default();
    let write = format!("INSERT INTO t VALUES ({}) {replace}", values.join(", "));
    let expected = texts(oracle, &format!("BEGIN; {write}; SAVEPOINT s; {staged}; ROLLBACK TO s")).await;
    oracle.batch_execute("COMMIT").await.unwrap();
    let refusal = rig.try_put(&[row.join("|")]).await.unwrap();
    *history += &format!("  put {row:?}: {refusal:?}\n");
    assert_eq!(refusal.is_none(), expected.is_ok(), "{history}{expected:?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn random_transactions_under_writes_give_what_postgresql_gives() {
    let mut rig = Rig::postgres().await;
    let (oracle, mut verdicts) = (connect(&rig).await, [0, 0]);
    for seed in 0..if metasrv_testing::long() { 100 } else { 8 } {
        let (mut random, mut history) = (Rng::with_seed(seed), format!("seed {seed}\n"));
        let create = format!(
            "DROP TABLE IF EXISTS t; DROP TYPE IF EXISTS e; CREATE TYPE e AS ENUM ('0', '1', '2', '3', '4');
             CREATE TABLE t (a int {}, b varchar(3), c int)",
            ["", "PRIMARY KEY"][seed as usize % 2]
        );
        rig.sql(&create).await;
        oracle.batch_execute(&create).await.unwrap();
        for round in 0..8 {
            random_write(&mut random, &rig, &oracle, "", &mut history).await;
            let script = random_script(&mut random, &mut rig, round);
            if script.is_empty() {
                continue;
            }
            let transaction = plan(&mut rig, &script);
            let expected = texts(&oracle, &format!("BEGIN; {script}")).await;
            oracle.batch_execute("ROLLBACK").await.unwrap();
            let prepared = transaction.prepare(&mut rig).await;
            history += &format!("{script}: {prepared:?}\n");
            assert_eq!(
                prepared.as_ref().err().map(|error| error.kind),
                expected.as_ref().err().map(|_| BadData),
                "{history}{expected:?}"
            );
            verdicts[usize::from(prepared.is_ok())] += 1;
            if prepared.is_ok() {
                for _ in 0..2 {
                    random_write(&mut random, &rig, &oracle, &script, &mut history).await;
                }
                if random.u8(..5) == 0 {
                    transaction.undo(&mut rig).await;
                } else {
                    transaction.apply(&mut rig).await.unwrap_or_else(|error| panic!("{history}{error}"));
                    oracle.batch_execute(&script).await.unwrap();
                }
            }
            assert_clean(&rig, &history).await;
            assert_eq!(rig.rows().await, texts(&oracle, "TABLE t").await.unwrap(), "{history}");
        }
    }
    assert!(verdicts[0] > 3 && verdicts[1] > 20, "refused and staged: {verdicts:?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_refusal_names_its_step() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b text); INSERT INTO t VALUES (1, 5, 'long'), (2, 5, NULL)")
        .await;
    for (failing, step, message) in [
        ("ALTER TABLE t ALTER b SET NOT NULL", 1, "column \"b\": null value violates NOT NULL"),
        ("ALTER TABLE t ADD CONSTRAINT k UNIQUE (a); ALTER TABLE t DROP CONSTRAINT k", 1, "unique constraint \"k\""),
        ("ALTER TABLE t ADD CONSTRAINT k UNIQUE (a); UPDATE t SET a = id", 1, "unique constraint \"k\""),
        ("ALTER TABLE t ADD CONSTRAINT k CHECK (a > 1); UPDATE t SET a = id", 2, "check constraint \"k\""),
        ("UPDATE t SET b = 'x\ny' || b; UPDATE t SET a = 1 / (id - 2)", 2, "column \"a\": division by zero"),
        ("ALTER TABLE t ALTER b TYPE varchar(3); TRUNCATE t", 1, "column \"b\": value too long"),
        ("INSERT INTO t VALUES (3); INSERT INTO t VALUES (1)", 2, "unique constraint \"t_pkey\""),
        ("INSERT INTO t VALUES (3); ALTER TABLE t ALTER a SET NOT NULL", 2, "column \"a\": null value"),
    ] {
        let error = refusal(&mut rig, &format!("ALTER TABLE t ADD c int; {failing}")).await;
        assert_eq!((error.kind, error.step), (BadData, Some(step)), "{failing}: {error}");
        assert_has(error, message);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn names_and_labels_can_trade_places() {
    let mut rig = Rig::postgres().await;
    rig.sql(
        "CREATE TYPE e AS ENUM ('x', 'y'); CREATE TABLE t (a e CONSTRAINT p UNIQUE, b e[] CONSTRAINT q UNIQUE, n int)",
    )
    .await;
    rig.put(&["x|[0:1]={y,NULL}|1"]).await;
    let trade = "ALTER TYPE e RENAME VALUE 'x' TO 'z'; ALTER TYPE e RENAME VALUE 'y' TO 'x';
        ALTER TYPE e RENAME VALUE 'z' TO 'y';
        ALTER TABLE t RENAME a TO z; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME z TO b;
        ALTER TABLE t RENAME CONSTRAINT p TO z; ALTER TABLE t RENAME CONSTRAINT q TO p;
        ALTER TABLE t RENAME CONSTRAINT z TO q";
    let file = rig.behind_its_back("SELECT pg_relation_filenode('{t}')");
    run(&mut rig, trade).await;
    assert_eq!(
        rig.behind_its_back("SELECT b, a, pg_relation_filenode('{t}') FROM {t}"),
        format!("y|[0:1]={{x,NULL}}|{file}")
    );
    let rewrite = "ALTER TYPE e ADD VALUE 'w' BEFORE 'x'; INSERT INTO t VALUES ('w');
        ALTER TABLE t ALTER n TYPE text USING a::text";
    run(&mut rig, &format!("{trade}; {rewrite}")).await;
    assert_eq!(rig.rows().await, ["w|~|w", "x|[0:1]={y,NULL}|x"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn an_index_is_built_once_and_a_check_validated_once_with_no_copy() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    rig.behind_its_back(
        "CREATE SEQUENCE calls;
         CREATE FUNCTION counted(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS
         $$ BEGIN PERFORM nextval('public.calls'); RETURN n; END $$",
    );
    rig.sql("ALTER TABLE t ADD CONSTRAINT k CHECK (counted(a) > 0) NOT VALID").await;
    let facts = "SELECT pg_relation_filenode('{t}'), last_value FROM calls";
    let file = rig.behind_its_back("SELECT pg_relation_filenode('{t}')");
    let transaction = plan(
        &mut rig,
        "ALTER TABLE t ADD c int NOT NULL DEFAULT 0, ALTER a SET NOT NULL, DROP b; ALTER TABLE t VALIDATE CONSTRAINT k;
         CREATE INDEX i ON t (counted(a), c); ALTER TABLE t RENAME a TO z; ALTER TABLE t ADD UNIQUE (z)",
    );
    transaction.prepare(&mut rig).await.unwrap();
    assert_eq!((rig.behind_its_back(facts), rig.drift().await), (format!("{file}|10000"), vec![]));
    transaction.apply(&mut rig).await.unwrap();
    assert_eq!(rig.behind_its_back(facts), format!("{file}|10000"));
    assert_clean(&rig, "the swap").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn writes_flow_during_a_build_which_outlives_its_node_and_ends_with_an_undo() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    let holder = hold_midway(&rig).await;
    let undone = plan(&mut rig, "ALTER TABLE t ADD c int DEFAULT 1, ADD CHECK (held(a) AND c > 0)");
    assert!(undone.slice(&mut rig).await.unwrap().rows_left.is_some());
    rig.put(&["1|0|during"]).await;
    undone.undo(&mut rig).await;
    assert_clean(&rig, "the undo").await;

    let transaction = plan(&mut rig, "CREATE UNIQUE INDEX i ON t (a) WHERE held(a)");
    assert!(transaction.slice(&mut rig).await.unwrap().rows_left.is_some());
    rig.put(&["2|-2|during"]).await;
    rig.restart().await;
    let pid = texts(&holder, "SELECT pg_backend_pid()").await.unwrap().remove(0);
    let names_the_holder = |error: RegionError| error.kind == Busy && error.message.ends_with(&format!("pid {pid}"));
    until_async(PATIENCE, async || transaction.slice(&mut rig).await.is_err_and(names_the_holder)).await;
    drop(holder);
    until_async(PATIENCE, async || transaction.slice(&mut rig).await.is_ok_and(|done| done.rows_left.is_none())).await;
    assert_has(rig.refused(&["3|-2|x"]).await, "unique constraint \"i\", under a change");
    transaction.apply(&mut rig).await.unwrap();
    assert_clean(&rig, "the swap").await;

    rig.put(&["3|3|during"]).await;
    assert_has(refusal(&mut rig, "ALTER TABLE t ADD UNIQUE (b)").await, "duplicate key");
}

/// Stops a rewrite about halfway through the rows, and returns the change.
async fn half_copied(rig: &mut Rig, script: &str) -> Transaction {
    let _holder = hold_midway(rig).await;
    let transaction = plan(rig, &format!("{script}; ALTER TABLE t ADD CHECK (held(id))"));
    assert_eq!(transaction.prepare(rig).await.unwrap_err().kind, Busy);
    assert_eq!(rig.behind_its_back("SELECT rows BETWEEN 1 AND 2500 FROM metasrv_1.staged{id}_progress"), "t");
    transaction
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_rewrite_loses_no_write_whatever_happens_halfway() {
    let mut rig = on_a_server_of_its_own().await;
    for (options, event) in
        [("", "restart"), ("", "crash"), ("WITH (skip_wal = true)", "crash"), ("", "VACUUM FULL {t}")]
    {
        rig.sql(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (id int, a int) {options}")).await;
        rig.behind_its_back("INSERT INTO {t} SELECT n, n FROM generate_series(1, 5000) n");
        let transaction = half_copied(&mut rig, "ALTER TABLE t ALTER a TYPE smallint USING a * 2").await;
        rig.put(&["9000|1", "9000|1"]).await;
        assert_has(rig.refused(&["9001|20000"]).await, "0 a: smallint out of range, under a change");
        rig.behind_its_back("UPDATE {t} SET a = -a WHERE id % 7 = 0; DELETE FROM {t} WHERE id % 11 = 0");
        rig.stop().await;
        match (event, &mut rig.storage) {
            ("crash", Storage::Postgres { server, .. }) => Arc::get_mut(server).unwrap().restart(),
            ("restart", _) => {}
            _ => drop(rig.behind_its_back(event)),
        }
        rig.restart().await;
        rig.put(&["9002|2"]).await;
        let expected = format!("SELECT id, a * 2 FROM metasrv_1.r{}", rig.region());
        let expected = texts(&connect(&rig).await, &expected).await.unwrap();
        transaction.apply(&mut rig).await.unwrap();
        assert_eq!(rig.rows().await, expected, "{options} {event}");
        assert_clean(&rig, event).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn what_depends_on_the_table_refuses_a_rewrite_by_name() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    let trigger =
        "TRIGGER theirs BEFORE UPDATE ON {t} FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()";
    for (create, drop) in [
        ("VIEW theirs AS SELECT id FROM {t}", "VIEW theirs"),
        ("MATERIALIZED VIEW theirs AS SELECT id FROM {t}", "MATERIALIZED VIEW theirs"),
        ("TABLE theirs (id int REFERENCES {t})", "TABLE theirs"),
        ("TABLE theirs () INHERITS ({t})", "TABLE theirs"),
        (
            "TABLE theirs (id int); ALTER TABLE {t} INHERIT theirs",
            "TABLE IF EXISTS none; ALTER TABLE {t} NO INHERIT theirs; DROP TABLE theirs",
        ),
        ("TABLE theirs (whole {t}[])", "TABLE theirs"),
        ("FUNCTION theirs({t}) RETURNS int RETURN 1", "FUNCTION theirs"),
        (trigger, "TRIGGER theirs ON {t}"),
        ("POLICY theirs ON {t} USING (true)", "POLICY theirs ON {t}"),
        ("INDEX theirs ON {t} (b)", "INDEX metasrv_1.theirs"),
        ("STATISTICS theirs ON a, b FROM {t}", "STATISTICS theirs"),
        ("PUBLICATION theirs FOR TABLE {t}", "PUBLICATION theirs"),
        ("PUBLICATION theirs FOR ALL TABLES", "PUBLICATION theirs"),
    ] {
        admin(&rig, &format!("CREATE {create}"));
        let error = plan(&mut rig, "ALTER TABLE t ALTER a TYPE bigint").prepare(&mut rig).await.expect_err(create);
        assert_eq!(error.kind, Failed, "{error}");
        assert_has(error, "theirs");
        admin(&rig, &format!("DROP {drop}"));
        assert_clean(&rig, create).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_change_in_place_works_under_a_view_or_names_it() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    admin(&rig, "CREATE VIEW report AS SELECT id, b FROM {t}; CREATE TABLE child (id int REFERENCES {t})");
    for (script, name) in [
        ("CREATE INDEX ON t (a); ALTER TABLE t DROP b", "view report"),
        ("ALTER TABLE t ALTER b TYPE varchar", "view report"),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey", "child_id_fkey"),
        ("TRUNCATE t", "child"),
    ] {
        assert_has(refusal(&mut rig, script).await, name);
    }
    run(
        &mut rig,
        "ALTER TABLE t DROP a, ADD c int NOT NULL DEFAULT 0; ALTER TABLE t RENAME b TO z; CREATE INDEX ON t (z)",
    )
    .await;
    assert_eq!(admin(&rig, "SELECT count(b) FROM report"), "5000");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_swap_keeps_grants_comments_and_settings() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    let (role, index) = (format!("writer_{}", uuid::Uuid::new_v4().simple()), format!("r{}_t_pkey", rig.region()));
    admin(
        &rig,
        &format!(
            "CREATE ROLE {role}; GRANT USAGE ON SCHEMA metasrv_1 TO {role};
             ALTER DEFAULT PRIVILEGES FOR ROLE app GRANT ALL ON TABLES TO PUBLIC;
             GRANT INSERT ON {{t}} TO {role} WITH GRANT OPTION; GRANT SELECT (a) ON {{t}} TO PUBLIC;
             COMMENT ON TABLE {{t}} IS 'it''s'; COMMENT ON COLUMN {{t}}.a IS '100%';
             COMMENT ON INDEX metasrv_1.{index} IS 'i';
             ALTER TABLE {{t}} SET (fillfactor = 70), ALTER a SET STATISTICS 7, ALTER b SET STORAGE EXTERNAL,
                 CLUSTER ON {index}, REPLICA IDENTITY USING INDEX {index}"
        ),
    );
    let settings = "SELECT relacl, reloptions, relreplident, relrowsecurity, obj_description(oid)
          FROM pg_class WHERE oid = '{t}'::regclass;
        SELECT attacl, attstattarget, attstorage, col_description(attrelid, attnum) FROM pg_attribute
         WHERE attrelid = '{t}'::regclass AND attnum IN (2, 3) ORDER BY attnum;
        SELECT indisclustered, indisreplident, obj_description(indexrelid)
          FROM pg_index WHERE indrelid = '{t}'::regclass";
    let transaction = plan(&mut rig, "ALTER TABLE t ALTER a TYPE bigint; ALTER TABLE t RENAME a TO z");
    transaction.prepare(&mut rig).await.unwrap();
    admin(&rig, "ALTER TABLE {t} ENABLE ROW LEVEL SECURITY");
    rig.put(&["0|0|~"]).await;
    let before = admin(&rig, settings);
    transaction.apply(&mut rig).await.unwrap();
    assert_eq!((admin(&rig, settings), rig.rows().await.len()), (before, 5001));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_row_that_expires_after_staging_fails_no_swap() {
    let mut rig = Rig::postgres().await;
    // The clock is a table here, so that the test need not wait. `now()` marks the check as one that can expire.
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, expires int); INSERT INTO t VALUES (1, 1)").await;
    rig.behind_its_back(
        "CREATE TABLE clock AS SELECT 0 AS time;
         CREATE FUNCTION clock(timestamptz) RETURNS int STABLE RETURN (SELECT time FROM clock)",
    );
    for script in [
        "ALTER TABLE t ADD CONSTRAINT fresh CHECK (expires > clock(now()))",
        "ALTER TABLE t ALTER id TYPE bigint",
        "INSERT INTO t VALUES (2, 3)",
        "INSERT INTO t VALUES (3, 4); ALTER TABLE t ADD c int",
        "UPDATE t SET expires = 5; ALTER TABLE t ADD CHECK (expires > clock(now()))",
    ] {
        let transaction = plan(&mut rig, script);
        transaction.prepare(&mut rig).await.unwrap_or_else(|error| panic!("{script}: {error}"));
        rig.behind_its_back("UPDATE clock SET time = time + 1");
        transaction.apply(&mut rig).await.unwrap_or_else(|error| panic!("{script}: {error}"));
        assert_clean(&rig, script).await;
        assert_has(
            rig.refused(&[if script.contains("ADD c") || script.starts_with("UPDATE") { "9|1|~" } else { "9|1" }])
                .await,
            "check constraint",
        );
    }
    assert_eq!(rig.rows().await, ["1|5|~", "2|5|~", "3|5|~"]);
    assert_has(refusal(&mut rig, "ALTER TABLE t ALTER expires TYPE smallint").await, "check constraint");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_name_that_postgresql_would_choose_is_free_to_use() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TABLE t (a int NOT NULL CONSTRAINT a_not_null UNIQUE, b int NOT NULL, c int, d int NOT NULL)")
        .await;
    rig.put(&["1|1|1|1"]).await;
    let region = rig.region();
    run(&mut rig, "ALTER TABLE t ADD CONSTRAINT b_not_null UNIQUE (b)").await;
    run(&mut rig, "ALTER TABLE t ALTER c SET NOT NULL, ADD CONSTRAINT c_not_null PRIMARY KEY (c)").await;
    run(&mut rig, &format!("ALTER TABLE t ADD CONSTRAINT r{region}_d_not_null CHECK (d > 0)")).await;
    run(&mut rig, "ALTER TABLE t ALTER a TYPE bigint").await;

    rig.behind_its_back("CREATE TABLE metasrv_1.r{id}_taken ()");
    assert_has(refusal(&mut rig, "CREATE INDEX taken ON t (d)").await, "_taken\" already exists");
    assert_has(refusal(&mut rig, "UPDATE t SET d = 2; CREATE INDEX taken ON t (d)").await, "_taken\" already exists");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_serial_fill_is_staged_with_its_real_numbers() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    let too_large = "ALTER TABLE t ADD n smallint GENERATED ALWAYS AS IDENTITY (INCREMENT 10)";
    assert_has(refusal(&mut rig, too_large).await, "column \"n\": smallint out of range");
    assert_has(refusal(&mut rig, "ALTER TABLE t ADD n serial CHECK (n < 5000)").await, "check constraint");

    let mut transaction = plan(
        &mut rig,
        "INSERT INTO t VALUES (1), (5001) ON CONFLICT DO NOTHING; ALTER TABLE t ADD n serial, ADD m serial",
    );
    let RegionStep::Alter { serial_fills, .. } = &mut Arc::make_mut(&mut transaction.change).steps[1] else {
        unreachable!()
    };
    (serial_fills[1].increment, serial_fills[1].cycle) = (2, Some((-2, 5)));
    let cycling = serial_fills[1].clone();
    transaction.prepare(&mut rig).await.unwrap();
    let direct = format!("{} INSERT INTO metasrv_1.r{} VALUES (0)", Postgres::AS_DATANODE, rig.region());
    assert_has(texts(&connect(&rig).await, &direct).await.unwrap_err(), "being numbered");
    transaction.apply(&mut rig).await.unwrap();
    let expected: Vec<_> = (0..5001).map(|row| format!("{0}|{0}|{1}", row + 1, cycling.number(1, row))).collect();
    assert_eq!(rig.behind_its_back("SELECT id, n, m FROM {t} ORDER BY id"), expected.join("\n"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_full_disk_refuses_a_change_and_frees_what_it_took() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    rig.behind_its_back(
        "CREATE FUNCTION fits(n bigint) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS
         $$ BEGIN IF n > 4000 THEN RAISE disk_full; END IF; RETURN true; END $$",
    );
    for script in ["ALTER TABLE t ALTER a TYPE bigint, ADD CHECK (fits(a))", "CREATE INDEX ON t (a) WHERE fits(a)"] {
        let error = refusal(&mut rig, script).await;
        assert_eq!(error.kind, Failed);
        assert_has(error, "no space");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_change_that_format_1_left_prepared_binds_writes_and_applies() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    let transaction = plan(&mut rig, "ALTER TABLE t ADD CONSTRAINT k UNIQUE (a)");
    transaction.prepare(&mut rig).await.unwrap();
    rig.stop().await;
    rig.behind_its_back(
        "DROP INDEX metasrv_1.staged{id}_object1; CREATE TABLE metasrv_1.g{id} AS SELECT id AS k1, a AS c2 FROM {t};
         UPDATE metasrv_1.node SET format = 1",
    );
    rig.restart().await;
    assert_eq!(rig.behind_its_back("SELECT format, to_regclass('metasrv_1.g{id}') FROM metasrv_1.node"), "2|");
    assert_has(rig.refused(&["0|1|x"]).await, "\"k\", under a change");
    transaction.apply(&mut rig).await.unwrap();
    assert_clean(&rig, "the upgrade").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn an_autovacuum_gives_way_to_a_change() {
    let mut rig = on_a_server_of_its_own().await;
    with_rows(&mut rig).await;
    admin(
        &rig,
        "ALTER TABLE {t} SET (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
         UPDATE {t} SET a = 0;
         ALTER SYSTEM SET autovacuum_naptime = 1; ALTER SYSTEM SET deadlock_timeout = 300; SELECT pg_reload_conf()",
    );
    let is_vacuumed = "SELECT count(*) FROM pg_stat_progress_vacuum WHERE relid = '{t}'::regclass";
    until_async(PATIENCE, async || admin(&rig, is_vacuumed) == "1").await;
    run(&mut rig, "ALTER TABLE t ADD c int").await;
}
