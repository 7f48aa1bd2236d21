//! A PostgreSQL server that demands TLS and a password, as an engine, a source and a sink.

use metasrv_testing::{Authority, PATIENCE, Postgres, free_address, until};
use serde_json::json;

use crate::harness::{Cluster, Engine, Keys, Outcome, Running, metasrv};

const PASSWORD: &str = "hunter2";

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn engines_sources_and_sinks_use_tls_as_libpq_would() {
    let (keys, authority, mut postgres) = (Keys::generate(), Authority::new("db"), Postgres::start());
    let [shard, shop, lax] = [(); 3].map(|()| postgres.create_database());
    postgres.sql(
        &shop,
        "CREATE TABLE orders (id int PRIMARY KEY); ALTER TABLE orders REPLICA IDENTITY FULL;
         INSERT INTO orders VALUES (1); CREATE TABLE copy (id int PRIMARY KEY)",
    );
    postgres.admin_sql(&shop, &format!("ALTER ROLE app PASSWORD '{PASSWORD}'"));
    let address = postgres.address().to_owned();
    let url = |database: &str, query: &str| format!("postgres://app:{PASSWORD}@{address}/{database}?{query}");
    open_engine(&url(&lax, "sslmode=require")).expect(1).says("does not offer TLS");

    let rules = format!(
        "hostssl {lax} app 127.0.0.1/32 scram-sha-256\nhostssl all app 127.0.0.1/32 scram-sha-256 clientcert=verify-full"
    );
    // The certificate is for a name, and the URLs have an address: verify-ca passes and verify-full does not.
    postgres.restart_with_tls(&authority.issue_for("db", "db.example"), &authority.ca, &rules);
    let (ca, wrong_ca, app) = (&authority.ca, &keys.authority.ca, authority.issue("app"));
    for query in ["", "sslmode=allow", "sslmode=require", &format!("sslmode=verify-ca&sslrootcert={ca}")] {
        Running::start(engine(&url(&lax, query)), b"").await_output("is listening");
        until(PATIENCE, || {
            postgres.admin_sql(&lax, "SELECT pid FROM pg_stat_activity WHERE usename = 'app'").is_empty()
        });
    }
    for (url, reason) in [
        (url(&lax, "sslmode=disable"), "no encryption"),
        (url(&lax, "").replace(PASSWORD, "wrong"), "password authentication failed"),
        (url(&lax, &format!("sslmode=verify-full&sslrootcert={ca}")), "not valid for name"),
        (url(&lax, &format!("sslmode=require&sslrootcert={wrong_ca}")), wrong_ca),
        (url(&shard, "sslmode=require"), "requires a valid client certificate"),
    ] {
        assert!(!open_engine(&url).expect(1).says(reason).stderr.contains(PASSWORD));
    }

    let mutual = |ca, cert, key| format!("sslmode=verify-ca&sslrootcert={ca}&sslcert={cert}&sslkey={key}");
    let engines =
        [Engine::Postgres(url(&shard, &mutual(ca.as_str(), app.cert.as_str(), app.key.as_str()))), Engine::Sqlite];
    let cluster = Cluster::builder().engines(engines).secured(&keys).start();
    for (name, path) in [("ca.pem", ca), ("app.pem", &app.cert), ("app.key", &app.key)] {
        cluster.file(name, std::fs::read(path).unwrap());
    }
    cluster.file("password", PASSWORD);
    let with = |query: &str| {
        format!("connector = 'postgres', url = 'postgres://app@{address}/{shop}?{query}', password_secret = 'password'")
    };
    let (cli, good) = (cluster.cli(), with(&mutual("ca.pem", "app.pem", "app.key")));
    let create = |options: &str| {
        format!(
            "CREATE SOURCE IF NOT EXISTS shop WITH ({options}); ALTER SOURCE shop SET ({});
             CREATE TABLE orders (id int PRIMARY KEY) FROM shop TABLE 'public.orders' PARTITION BY HASH (id) PARTITIONS 2",
            options.trim_start_matches("connector = 'postgres', ")
        )
    };
    let borrowed = with(&mutual("ca.pem", &keys.identity.cert, &keys.identity.key));
    cli.run(&["sql", &create(&borrowed)]).expect(1).says("outside the secrets folder");
    cli.sql(&create(&good));
    cli.sql(&format!("CREATE SINK copy FROM orders WITH ({good}, table = 'copy')"));

    postgres.admin_sql(&shop, "INSERT INTO orders SELECT generate_series(2, 5000)");
    until(PATIENCE, || postgres.admin_sql(&shop, "SELECT count(*) FROM copy") == "5000");
    assert!(cli.scan("orders").contains(&json!({"id": 5000})));
    let replication = "SELECT ssl FROM pg_stat_replication JOIN pg_stat_ssl USING (pid)";
    assert_eq!(postgres.admin_sql(&shop, replication), "t");
    cli.sql("DROP SINK copy; DROP TABLE orders");
    assert_eq!(postgres.admin_sql(&shop, "SELECT count(*) FROM pg_replication_slots"), "0");
}

fn engine(url: &str) -> std::process::Command {
    let mut command = metasrv();
    command.args(["datanode", "--id", "1", "--listen", "0", "--server", &free_address(), "--engine", url]);
    command
}

fn open_engine(url: &str) -> Outcome {
    Outcome::of(engine(url))
}
