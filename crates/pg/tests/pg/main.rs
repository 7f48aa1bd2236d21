//! Sessions with real servers, however those are configured.

use std::time::Duration;

use metasrv_pg::{Error, Identity, Profile, Session, Target, Version};
use metasrv_testing::{PATIENCE, PgBouncer, Postgres, until_async};

const PROFILE: Profile = Profile { lock_timeout: PATIENCE, idle_transaction_timeout: PATIENCE, settings: &[] };

async fn connect(url: &str) -> Result<Session<Error>, Error> {
    Target::from_secrets(url, None, None)?.connect(&PROFILE).await
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn no_setting_of_the_database_changes_a_value() {
    const VALUES: &str = r"
        SELECT ('{a,NULL}'::text[])[2] IS NULL, 'a <b/> c'::xml, '01/02/2024'::date, '2024-01-02 03:00+01'::timestamptz,
               '-1 2:00'::interval, 0.1::float8 + 0.2, '\x41'::bytea, 1 = NULL, quote_ident('a')";
    let server = Postgres::shared();
    let database = server.create_database();
    let settings = "array_nulls = off; xmloption = document; DateStyle = 'German, DMY'; TimeZone = 'Asia/Tokyo';
        IntervalStyle = sql_standard; extra_float_digits = -3; bytea_output = escape; transform_null_equals = on;
        standard_conforming_strings = off; quote_all_identifiers = on; synchronous_commit = off";
    let alter = |setting| format!("ALTER DATABASE {database} SET {setting};");
    server.sql(&database, &settings.split(';').map(alter).collect::<String>());
    let session = connect(&server.url(&database)).await.unwrap();
    assert_eq!(
        session.table::<9>(VALUES).await.unwrap()[0].join("|"),
        r"t|a <b/> c|2024-01-02|2024-01-02 02:00:00+00|-1 days +02:00:00|0.30000000000000004|\x41||a"
    );
    assert_eq!(session.text("SHOW synchronous_commit").await.unwrap().unwrap(), "on");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn no_setting_of_the_role_ends_a_transaction_or_a_session() {
    let server = Postgres::shared();
    let database = server.create_database();
    let url = server.url(&database);
    let mut names = vec!["statement_timeout", "idle_in_transaction_session_timeout", "idle_session_timeout"];
    names.extend((connect(&url).await.unwrap().version() >= Version(17)).then_some("transaction_timeout"));
    let alter = |setting: &str| format!("ALTER ROLE app IN DATABASE {database} SET {setting};");
    let script: String = names.iter().map(|name| alter(&format!("{name} = 300"))).collect();
    server.admin_sql("postgres", &(script + &alter("exit_on_error = on")));

    // On a busy machine, one of those may strike before it is lifted.
    let mut session = None;
    until_async(PATIENCE, async || {
        session = connect(&url).await.ok();
        session.is_some()
    })
    .await;
    let session = session.unwrap();
    for sql in ["BEGIN; SELECT pg_sleep(0.4)", "COMMIT"] {
        session.rows(sql).await.unwrap();
        tokio::time::sleep(Duration::from_millis(400)).await;
    }
    session.rows("SELECT 1 / 0").await.unwrap_err();
    assert_eq!(session.number::<u8>("SELECT 1").await.unwrap(), 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn the_server_is_told_to_notice_a_client_that_has_vanished() {
    let server = Postgres::shared();
    let session = connect(&server.url("postgres")).await.unwrap();
    let shown = session.table("SHOW tcp_keepalives_idle; SHOW tcp_user_timeout").await.unwrap();
    assert_eq!(shown, [["10"], ["30000"]]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer: run scripts/test"]
async fn a_pooler_that_shares_sessions_is_refused_and_left_as_it_was() {
    let server = Postgres::shared();
    for settings in [
        "pool_mode = transaction",
        "pool_mode = statement",
        "pool_mode = transaction\ndefault_pool_size = 1",
        "pool_mode = transaction\nserver_round_robin = 1\ndefault_pool_size = 2\nmin_pool_size = 2",
    ] {
        let pooler = PgBouncer::start(&server, settings);
        for _ in 0..3 {
            let error = connect(&pooler.url("postgres")).await.expect_err(settings);
            assert!(error.to_string().contains("as PgBouncer does in transaction mode"), "{settings}: {error}");
        }
        let (other, connection) =
            tokio_postgres::connect(&pooler.url("postgres"), tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(connection);
        let leaked = "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'";
        assert_eq!(other.query_typed(leaked, &[]).await.unwrap().len(), 0, "{settings}");
    }
    let pooler = PgBouncer::start(&server, "pool_mode = session");
    let session = connect(&pooler.url("postgres")).await.unwrap();
    assert_eq!(session.text("SHOW extra_float_digits").await.unwrap().unwrap(), "3");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_standby_is_refused_until_it_is_promoted_and_then_has_another_identity() {
    let mut server = Postgres::start();
    let url = server.url("postgres");
    let before = connect(&url).await.unwrap().identity().await.unwrap();
    assert_eq!(before.system.to_string(), server.sql("postgres", "SELECT system_identifier FROM pg_control_system()"));
    server.restart_as_standby();
    assert!(connect(&url).await.unwrap_err().to_string().contains("read-only standby"));
    server.admin_sql("postgres", "SELECT pg_promote()");
    assert_eq!(connect(&url).await.unwrap().identity().await.unwrap(), Identity { timeline: 2, ..before });
}
