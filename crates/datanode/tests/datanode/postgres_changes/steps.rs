//! What each kind of step does, and how it is refused.

use super::*;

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
