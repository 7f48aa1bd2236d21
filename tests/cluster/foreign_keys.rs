//! Foreign keys across regions, nodes and engines, and the rule that a row belongs in one region. `differential` compares
//! their verdicts with PostgreSQL's.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use metasrv_client::Client;
use metasrv_client::v1::region_service_client::RegionServiceClient;
use metasrv_client::v1::{Name, PutRowsRequest, RegionRow};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::harness::{Cli, Cluster, Kind, Outcome, Shards};

const TABLES: &str = "
    CREATE TABLE users (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 2;
    CREATE TABLE posts (id int PRIMARY KEY, author bigint CONSTRAINT by REFERENCES users) PARTITION BY HASH (id) PARTITIONS 2;
    INSERT INTO users VALUES (1), (2), (3), (4)";

fn put(cli: &Cli, table: &str, row: Value) -> Outcome {
    cli.stdin(row.to_string()).run(&["rows", "put", table])
}

fn name(table: &str) -> Name {
    Name { database: "default".into(), schema: "public".into(), name: table.into() }
}

fn values(cli: &Cli, table: &str, column: &str) -> BTreeSet<i64> {
    cli.scan(table).iter().filter_map(|row| row[column].as_i64()).collect()
}

/// Runs `work` while another thread writes the rows that `row` makes, whatever becomes of them.
fn under_a_writer(cluster: &Cluster, table: &str, row: impl Fn(i64) -> Value + Sync, work: impl FnOnce()) {
    let (stop, addresses) = (AtomicBool::new(false), cluster.addresses());
    thread::scope(|scope| {
        scope.spawn(|| {
            Runtime::new().unwrap().block_on(async {
                let mut rows = Client::new([addresses]).unwrap().rows(name(table)).await.unwrap();
                for number in (100..100_000).take_while(|_| !stop.load(Relaxed)) {
                    rows.put(&[row(number).to_string()]).await.ok();
                }
            })
        });
        let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        stop.store(true, Relaxed);
        ended.unwrap();
    });
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_row_without_a_parent_is_refused_wherever_the_parent_lies_or_moves() {
    let mut shards = Shards::start(&[Kind::Sqlite, Kind::Postgres]);
    let cli = shards.cluster.cli();
    cli.sql(TABLES);
    let holds = |first: i64| {
        cli.put("posts", (0..16).map(|n| json!({ "id": first + n, "author": n % 4 + 1 })));
        for author in [5, 6, 7, 8, 3_000_000_000_i64] {
            let refused = put(&cli, "posts", json!({ "id": author % 100, "author": author })).expect(1);
            refused.says("column author").says("foreign key constraint \"by\"").says("default.public.users");
        }
    };
    holds(0);
    let region = shards.regions("users").remove(0);
    cli.ok(&["region", "migrate", &region.id.to_string(), "--to", &(3 - region.node).to_string()]);
    holds(20);
    shards.cluster.node(1).restart();
    holds(40);
    assert_eq!(values(&cli, "posts", "author"), BTreeSet::from([1, 2, 3, 4]));

    cli.run(&["sql", "INSERT INTO users VALUES (5);\nUPDATE posts SET author = author + 2"]).expect(1).says("line 2");
    cli.sql("INSERT INTO users VALUES (5);\nUPDATE posts SET author = author + 1");
    cli.sql("DROP TABLE users CASCADE");
    cli.put("posts", [json!({ "id": 1, "author": 99 })]);
    cli.assert_settles();
}

#[test]
fn existing_rows_are_checked_unless_the_key_says_otherwise() {
    let cluster = Cluster::start();
    let cli = cluster.cli();
    cli.sql(TABLES);
    cli.sql("ALTER TABLE posts ALTER CONSTRAINT by NOT ENFORCED");
    cli.put("posts", [json!({ "id": 1, "author": 9 })]);
    cli.plain().run(&["dump"]).expect(0).prints("REFERENCES public.users (id) NOT ENFORCED");
    let add = "ALTER TABLE posts ADD CONSTRAINT again FOREIGN KEY (author) REFERENCES users";
    for refused in ["ALTER TABLE posts ALTER CONSTRAINT by ENFORCED", add] {
        cli.run(&["sql", refused]).expect(1).says("violates foreign key");
    }
    cli.sql(&format!("{add} NOT VALID"));
    put(&cli, "posts", json!({ "id": 2, "author": 9 })).expect(1);
    cli.put("posts", [json!({ "id": 1, "author": 9 })]);
    cli.run(&["sql", "ALTER TABLE posts VALIDATE CONSTRAINT again"]).expect(1).says("violates foreign key");
    cli.put("users", [json!({ "id": 9 })]);
    cli.sql("ALTER TABLE posts VALIDATE CONSTRAINT again");
    cli.assert_settles();
}

#[test]
fn a_write_cannot_take_a_key_from_under_the_rows_that_refer_to_it() {
    let cluster = Cluster::start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE users (id int PRIMARY KEY, mail text UNIQUE, age int)");
    cli.put("users", [json!({ "id": 1, "mail": "old" }), json!({ "id": 2 }), json!({ "id": 1, "mail": "a" })]);
    cli.sql("CREATE TABLE letters (mail text REFERENCES users (mail))");
    put(&cli, "users", json!({ "id": 1, "mail": "b" })).expect(1).says("column mail").says("refers to it");
    cli.put("users", [json!({ "id": 1, "mail": "a", "age": 3 }), json!({ "id": 2, "mail": "b" })]);
    cli.sql("DROP TABLE letters");
    cli.put("users", [json!({ "id": 1, "mail": "c" })]);
}

#[test]
fn no_orphan_slips_past_a_truncate_or_a_new_key() {
    let cluster = Cluster::start();
    let cli = cluster.cli();
    cli.sql(TABLES);
    under_a_writer(
        &cluster,
        "posts",
        |id| json!({ "id": id, "author": id % 4 + 1 }),
        || {
            for _ in 0..4 {
                cli.sql("TRUNCATE users CASCADE");
                assert_eq!(cli.scan("posts"), Vec::<Value>::new());
                cli.sql("INSERT INTO users VALUES (1), (2), (3), (4)");
            }
        },
    );
    under_a_writer(
        &cluster,
        "posts",
        |id| json!({ "id": id, "author": 9 }),
        || {
            for _ in 0..4 {
                cli.sql("ALTER TABLE posts DROP CONSTRAINT by");
                // The writer's rows are truncated, or else they come after the key.
                cli.sql("TRUNCATE posts; ALTER TABLE posts ADD CONSTRAINT by FOREIGN KEY (author) REFERENCES users");
                assert_eq!(cli.scan("posts"), Vec::<Value>::new());
            }
        },
    );
    cli.assert_settles();
}

#[test]
fn a_write_during_stage_is_held_to_the_key_that_is_being_added() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE users (id int PRIMARY KEY, code int); CREATE TABLE posts (id int PRIMARY KEY, code int)");
    cli.sql("INSERT INTO users VALUES (1, 10); INSERT INTO posts VALUES (1, 10)");
    // A table on a node that is down keeps the transaction at Stage.
    let other = cluster.add_node(&crate::harness::Engine::Sqlite);
    cluster.await_nodes();
    cli.sql("CREATE TABLE far (id int)");
    cluster.node(other).kill();
    let id = cli.submit(
        "ALTER TABLE users ADD UNIQUE (code); ALTER TABLE posts ADD FOREIGN KEY (code) REFERENCES users (code);
         ALTER TABLE far ADD v int",
    );
    cli.await_error(&id, "did not answer");
    put(&cli, "posts", json!({ "id": 2, "code": 20 })).expect(1).says("foreign key").says("in progress");
    cli.put("users", [json!({ "id": 2, "code": 20 })]);
    cli.put("posts", [json!({ "id": 2, "code": 20 })]);
    let rekey = cli.stdin(json!({ "id": 1, "code": 11 }).to_string());
    rekey.run(&["rows", "put", "users", "--timeout", "1s"]).expect(1).says("would change");
    cluster.node(other).restart();
    cli.await_state(&id, "done");
    assert_eq!(values(&cli, "users", "code"), values(&cli, "posts", "code"));
}

#[test]
fn rows_whose_parent_was_lost_are_reported_and_kept() {
    let shards = Shards::start(&[Kind::Sqlite]);
    let cli = shards.cluster.cli();
    cli.sql(TABLES);
    cli.put("posts", [json!({ "id": 1, "author": 1 })]);
    shards.regions("users").iter().for_each(|region| shards.tamper(region, "DELETE FROM $table"));
    cli.run(&["verify"]).expect(1).prints("foreign key by").prints("default.public.posts");
    assert!(cli.one(&["repair", "posts"])["warnings"].to_string().contains("NOT VALID"));
    cli.assert_settles();
    cli.run(&["sql", "ALTER TABLE posts VALIDATE CONSTRAINT by"]).expect(1).says("violates foreign key");
    assert_eq!(cli.scan("posts").len(), 1);
}

#[test]
fn a_tree_is_written_in_one_put_whatever_the_order_of_its_rows() {
    let cluster = Cluster::start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE tree (id int PRIMARY KEY, up int REFERENCES tree) PARTITION BY HASH (id) PARTITIONS 4");
    cli.put("tree", (1..=40).rev().map(|id| json!({ "id": id, "up": (id / 2).max(1) })));
    assert_eq!(cli.scan("tree").len(), 40);
    put(&cli, "tree", json!({ "id": 41, "up": 42 })).expect(1).says("foreign key");
}

#[test]
fn a_key_that_a_job_could_break_is_refused() {
    let cluster = Cluster::start();
    let cli = cluster.cli();
    cli.sql(TABLES);
    cli.sql("CREATE TABLE copy (id int PRIMARY KEY); CREATE TABLE more (id int PRIMARY KEY)");
    cli.run(&["sql", "CREATE SINK s INTO users AS SELECT id FROM more"]).expect(1).says("NOT ENFORCED");
    cli.sql("CREATE SINK s INTO copy AS SELECT id FROM users");
    for refused in ["CREATE TABLE t (id int REFERENCES copy)", "ALTER TABLE copy ADD FOREIGN KEY (id) REFERENCES more"]
    {
        cli.run(&["sql", refused]).expect(1).says("writes table default.public.copy").says("NOT ENFORCED");
    }
    cli.sql("CREATE TABLE t (id int REFERENCES copy NOT ENFORCED)");
}

#[test]
fn a_datanode_refuses_a_row_of_another_region() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY) PARTITION ON COLUMNS (id) (id < 10, id >= 10)");
    let refusals = Runtime::new().unwrap().block_on(async {
        let found = Client::new([cluster.addresses()]).unwrap().table(name("t")).await.unwrap();
        let mut node = RegionServiceClient::connect(format!("http://{}", found.nodes[0].address)).await.unwrap();
        let (table, mut refusals) = (found.table.unwrap(), Vec::new());
        for route in table.routes {
            let request = PutRowsRequest {
                cluster_id: found.cluster_id.clone(),
                node_id: 1,
                region_id: route.region_id,
                schema_version: table.region_version,
                rows: vec![RegionRow::from_iter([Some("3".to_owned())])],
            };
            refusals.push(node.put_rows(request).await.unwrap().into_inner().refusal);
        }
        refusals
    });
    assert!(
        refusals[0].is_none() && refusals[1].as_ref().unwrap().reason.contains("belongs in region"),
        "{refusals:?}"
    );
    assert_eq!(cli.scan("t").len(), 1);
}
