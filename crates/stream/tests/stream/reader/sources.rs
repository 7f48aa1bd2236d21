//! Describing a source, refusing one, and logging in to it.

use std::sync::Arc;

use metasrv_catalog::job::{ActorState, Epoch, SourceQuery};
use metasrv_stream::reader::Reader;
use metasrv_stream::{Error, ErrorKind, source};
use metasrv_testing::{PATIENCE, until_async};
use tokio_util::sync::CancellationToken;

use super::rig::{COUNTERS, Rig};

/// Runs the statement that a refusal ends with.
fn apply_fix(rig: &Rig, error: Error, cause: &str) {
    assert!(error.kind == ErrorKind::Refused && error.cause.contains(cause), "{error}");
    rig.server.admin_sql(&rig.database, &error.fix.rsplit_once(": ").unwrap().1.replace("...", "id"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn each_refusal_prints_a_statement_that_mends_it() {
    let mut rig = Rig::empty().await;
    let script = "CREATE UNLOGGED TABLE t (id int, twice int GENERATED ALWAYS AS (id * 2) STORED);
        ALTER TABLE t ENABLE ROW LEVEL SECURITY; ALTER ROLE app NOREPLICATION";
    rig.server.admin_sql(&rig.database, script);
    for cause in ["may not replicate", "unlogged", "no primary key", "whole old rows", "may not read", "may not read"] {
        apply_fix(&rig, rig.describe().await.unwrap_err(), cause);
    }
    rig.server.admin_sql(&rig.database, "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id) DEFERRABLE");
    apply_fix(&rig, rig.describe().await.unwrap_err(), "deferrable");

    rig.server.admin_sql(&rig.database, "ALTER TABLE t OWNER TO app");
    rig.define("").await;
    rig.server.admin_sql(&rig.database, "ALTER TABLE t OWNER TO postgres; GRANT SELECT ON t TO app");
    if rig.server.version() < 18 {
        assert!(rig.provision().await.unwrap_err().fix.ends_with("ALTER TABLE default.public.t DROP COLUMN twice;"));
        rig.table.columns.pop();
    }
    apply_fix(&rig, rig.provision().await.unwrap_err(), "may not publish");
    rig.provision().await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn what_cannot_feed_a_job_is_refused_by_name() {
    let rig = Rig::empty().await;
    assert_eq!(rig.describe().await.unwrap_err().cause, "table public.t does not exist at the source");
    rig.sql("CREATE VIEW t AS SELECT 1 id").await;
    assert!(rig.describe().await.unwrap_err().cause.contains("public.t is not a table"));
    let moved = SourceQuery { table: None, slot: Some("absent".into()), ..rig.query() };
    assert_eq!(source::describe(&moved, None).await.unwrap_err().cause, "the database has no publication absent");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn columns_are_described_as_built_in_types() {
    let mut rig = Rig::empty().await;
    rig.source.table.name = "it's \"odd\"; --".into();
    rig.sql(
        r#"CREATE DOMAIN code AS varchar(3); CREATE DOMAIN country AS code; CREATE TYPE mood AS ENUM ('ok');
        CREATE TABLE "it's ""odd""; --" (a country, b mood NOT NULL, c timestamptz(3)[], d numeric(8, 2), gone int,
            e interval day to second(2), f "char", g bpchar, PRIMARY KEY (d, a) INCLUDE (b));
        ALTER TABLE "it's ""odd""; --" DROP gone, REPLICA IDENTITY FULL"#,
    )
    .await;
    let table = rig.describe().await.unwrap();
    let types: Vec<_> = table.columns.iter().map(|column| column.data_type.to_string()).collect();
    let expected = "character varying(3); text; timestamp(3) with time zone[]; numeric(8,2); \
                    interval day to second(2); \"char\"; bpchar";
    assert_eq!(types.join("; "), expected);
    assert_eq!(table.primary_key, ["d", "a"]);
    assert!(table.columns[1].not_null && !table.columns[2].not_null);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_password_comes_from_the_secrets_folder_and_is_never_shown() {
    // SCRAM normalizes the space and the accent.
    const PASSWORD: &str = "s3cret\u{a0}p@ss'wo\u{308}rd";
    let mut rig = Rig::new(&format!("{COUNTERS}; INSERT INTO t VALUES (1, 1)")).await;
    rig.server.admin_sql("postgres", &format!("ALTER ROLE app PASSWORD '{}'", PASSWORD.replace('\'', "''")));
    let rules = rig.server.admin_sql("postgres", "SHOW hba_file");
    std::fs::write(rules, "host all app 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n").unwrap();
    rig.server.admin_sql("postgres", "SELECT pg_reload_conf()");
    until_async(PATIENCE, async || rig.describe().await.is_err()).await;
    assert!(rig.describe().await.unwrap_err().fix.contains("password_secret"));

    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("secrets"), root.path().join("outside"));
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(&outside, PASSWORD).unwrap();
    std::fs::write(folder.join("shop"), format!("\u{feff}{PASSWORD}\r\n")).unwrap();
    std::fs::write(folder.join("wrong"), "s3cret too").unwrap();
    std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
    for (name, cause) in [
        ("../outside", "outside the secrets folder"),
        (outside.to_str().unwrap(), "outside the secrets folder"),
        ("link", "outside the secrets folder"),
        ("absent", "cannot be read"),
        ("wrong", "password authentication failed"),
    ] {
        rig.source.connection.password_secret = Some(name.into());
        let error = source::connect(&rig.source.connection, Some(&folder)).await.unwrap_err();
        assert!(error.kind == ErrorKind::Refused && error.cause.contains(cause), "{error}");
        assert!(!error.to_string().contains("s3cret"));
    }

    rig.source.connection.password_secret = Some("shop".into());
    let reader = Reader::new(Arc::new(rig.job()), Arc::new(rig.regions.clone()), Some(folder));
    let stop = CancellationToken::new();
    tokio::select! {
        ended = reader.run(Epoch { fence: rig.fence(), attempt: 0 }, &stop) => panic!("{ended:?}"),
        () = until_async(PATIENCE, async || reader.status().state == ActorState::Running) => {}
    }
    assert_eq!(rig.rows(), rig.source_rows().await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn money_in_a_currency_without_cents_is_refused() {
    let mut rig =
        Rig::new("CREATE TABLE t (id int PRIMARY KEY, price money[]); INSERT INTO t VALUES (1, '{10}')").await;
    rig.run().await.stop().await;
    rig.server.restart_with_yen();
    rig.server.admin_sql("postgres", "ALTER ROLE app SET lc_monetary = 'yen'");
    let error = rig.start().until_stopped_by("not counted in cents").await;
    assert!(error.fix.contains("DROP COLUMN price"), "{error:?}");
}
