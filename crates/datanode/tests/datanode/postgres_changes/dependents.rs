//! What others have put on a region's table, before a change and during one.

use super::*;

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
async fn what_is_made_between_staging_and_the_swap_gives_way_and_is_reported() {
    const VIEW: &str = "CREATE VIEW late AS SELECT id, b FROM {t}; CREATE VIEW later AS TABLE late";
    const KEY: &str = "CREATE TABLE child (id int CONSTRAINT late REFERENCES {t})";
    let mut rig = Rig::postgres().await;
    // The superuser's objects are those that the datanode's role cannot drop by name.
    for (script, owner, create, dropped) in [
        ("ALTER TABLE t ALTER id TYPE bigint", "postgres", VIEW, "view late, view later"),
        ("ALTER TABLE t ALTER id TYPE bigint", "postgres", KEY, "constraint late on table child"),
        ("UPDATE t SET b = 'y'", "postgres", "CREATE INDEX late ON {t} (b)", "index metasrv_1.late"),
        ("ALTER TABLE t DROP b", "postgres", VIEW, "view late, view later"),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey", "postgres", KEY, "constraint late on table child"),
        ("ALTER TABLE t ALTER b TYPE varchar(9)", "app", VIEW, "view late, view later"),
        ("TRUNCATE t", "app", KEY, "constraint late on table child"),
        ("INSERT INTO t VALUES (2, 'x')", "app", "CREATE UNIQUE INDEX late ON {t} (b)", "index metasrv_1.late"),
    ] {
        rig.sql("CREATE TABLE t (id int PRIMARY KEY, b varchar(3)); INSERT INTO t VALUES (1, 'x')").await;
        let is_rewrite = script.contains("bigint") || script.starts_with("UPDATE");
        if !is_rewrite {
            rig.behind_its_back("CREATE VIEW older AS SELECT id FROM {t}");
        }
        let transaction = plan(&mut rig, script);
        transaction.prepare(&mut rig).await.unwrap();
        admin(&rig, &format!("SET ROLE {owner}; {create}"));
        transaction.apply(&mut rig).await.unwrap_or_else(|error| panic!("{script}: {error}"));

        let kept = "SELECT string_agg(object, ', ' ORDER BY object) FROM metasrv_1.displaced WHERE definition <> ''";
        assert_eq!(rig.behind_its_back(kept), dropped, "{script}");
        assert_has(&rig.drift().await[0], "was made during a change, which dropped it");
        rig.mend().await.unwrap();
        assert_clean(&rig, script).await;
        admin(
            &rig,
            if is_rewrite { "DROP TABLE IF EXISTS child" } else { "DROP TABLE IF EXISTS child; DROP VIEW older" },
        );
        rig.sql("DROP TABLE t").await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_drop_is_warned_of_what_it_would_break_and_then_deletes_no_rows_but_its_own() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TYPE e AS ENUM ('x'); CREATE TABLE t (id int PRIMARY KEY, a e CHECK (a = 'x'))").await;
    admin(&rig, "CREATE INDEX ON {t} (a) WHERE a = 'x'; CREATE POLICY theirs ON {t} USING (id > 0)");
    assert_eq!(rig.inspect().await[0].dependents, [""; 0]);
    admin(&rig, "CREATE VIEW report AS TABLE {t}; CREATE TABLE child (id int CONSTRAINT up REFERENCES {t})");
    assert_eq!(rig.inspect().await[0].dependents, ["constraint up on table child", "view report"]);

    let planned = rig.plan("DROP TABLE t");
    for create in ["theirs () INHERITS ({t})", "theirs (whole {t})", "theirs (whole report[])"] {
        admin(&rig, &format!("CREATE TABLE {create}"));
        assert_has(rig.apply(&planned).await.unwrap_err(), "table theirs depends on table");
        admin(&rig, "TABLE report; DROP TABLE theirs");
    }
    rig.apply(&planned).await.unwrap();
    assert_eq!(rig.behind_its_back("SELECT to_regclass('report'), to_regclass('child')"), "|child");
    assert_eq!(rig.inspect().await, []);
}
