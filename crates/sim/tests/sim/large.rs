//! Changes of more objects than one transaction of the store holds.

use std::collections::BTreeSet;

use metasrv_catalog::{Catalog, Table};
use metasrv_sim::Cluster;
use metasrv_types::QualifiedName;

const TABLES: usize = 130;

fn name(name: &str) -> QualifiedName {
    name.parse().unwrap()
}

async fn assert_survives_failover(cluster: &Cluster) -> Catalog {
    let before = cluster.catalog().await;
    cluster.fail_over().await;
    assert!(cluster.catalog().await == before, "the next leader loads another catalog");
    before
}

#[tokio::test(start_paused = true)]
async fn a_large_change_is_whole_after_a_failover_before_and_after_the_next_change() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE TYPE mood AS ENUM ('sad')").await;
    for number in 0..TABLES {
        cluster.done(&*format!("CREATE TABLE t{number} (id serial, m mood)")).await;
    }
    let all = Vec::from_iter((0..TABLES).map(|number| format!("t{number}"))).join(", ");
    let reserve = async |sequence| cluster.leader().await.reserve_values(&name(sequence), 1).await.unwrap();

    cluster.done("ALTER TYPE mood ADD VALUE 'glad'").await;
    let catalog = assert_survives_failover(&cluster).await;
    assert!(catalog.tables().all(|table| table.columns[1].data_type.enum_ref().unwrap().labels.len() == 2));
    // One object of the large change gets a later version, which the large change must not cover again.
    cluster.done("ALTER TABLE t7 ADD note text").await;
    assert_survives_failover(&cluster).await;

    assert_eq!((reserve("t1_id_seq").await, reserve("t2_id_seq").await), (vec![1], vec![1]));
    cluster.done(&*format!("TRUNCATE {all} RESTART IDENTITY")).await;
    assert_eq!(reserve("t1_id_seq").await, [1]);
    cluster.fail_over().await;
    cluster.done("ALTER TYPE mood RENAME TO humour").await;
    assert_survives_failover(&cluster).await;
    assert_eq!((reserve("t1_id_seq").await, reserve("t2_id_seq").await), (vec![2], vec![1]));

    cluster.done(&*format!("DROP TABLE {all}")).await;
    assert_eq!(assert_survives_failover(&cluster).await.table_count(), 0);
    cluster.done("DROP TYPE humour").await;
    cluster.assert_clean().await;
}

/// Each statement depends on the one before, or on the table before. The unnamed indexes and checks compete for their names.
fn long_file(tables: std::ops::Range<usize>) -> Vec<String> {
    let of_table = |n: usize| {
        [
            format!("CREATE TABLE t{n} (id int PRIMARY KEY, a int, b_c int CHECK (b_c > 0))"),
            format!("CREATE TABLE t{n}_b (c int CHECK (c > 0))"),
            format!("CREATE INDEX ON t{n} (a)"),
            format!("CREATE INDEX t{}_a_idx ON t{n} (id, a)", n + 1),
            format!("ALTER TABLE t{n} ADD FOREIGN KEY (a) REFERENCES t{} NOT ENFORCED", n / 8),
        ]
    };
    tables.flat_map(of_table).collect()
}

#[tokio::test(start_paused = true)]
async fn a_long_file_costs_few_commits_and_ends_as_its_statements_would_one_by_one() {
    let (statements, in_order) = (long_file(0..30), Cluster::start().await);
    for statement in &statements {
        in_order.done(&**statement).await;
    }
    let commits = async |cluster: &Cluster| cluster.leader().await.term().stats().transactions;
    let cluster = Cluster::start().await;
    let before = commits(&cluster).await;
    cluster.done("CREATE TABLE one (id int)").await;
    assert_eq!(commits(&cluster).await - before, 2);
    cluster.done("DROP TABLE one").await;
    let before = commits(&cluster).await;
    cluster.done(&*statements.join(";")).await;
    // The plan and the commit are each too large for one value, so each first writes its parts.
    assert!(commits(&cluster).await - before <= 6);
    let names = |catalog: Catalog| -> BTreeSet<_> {
        let of_table = |table: &Table| {
            let names = table.constraints.iter().map(|constraint| constraint.name.as_str()).chain(table.index_names());
            (table.name.clone(), names.collect::<Vec<_>>().join(" "))
        };
        catalog.tables().map(|table| of_table(table)).collect()
    };
    assert_eq!(names(cluster.catalog().await), names(in_order.catalog().await));
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn one_transaction_creates_and_one_drops_twenty_thousand_tables() {
    let (cluster, tables) = (Cluster::start().await, if crate::long() { 20_000 } else { 500 });
    let creates: String = (0..tables).map(|n| format!("CREATE TABLE t{n} (id serial PRIMARY KEY, v text);")).collect();
    let revision = async || cluster.leader().await.read(|_, revision| revision).unwrap();
    let before = revision().await;
    cluster.done(&*creates).await;
    assert_eq!(assert_survives_failover(&cluster).await.table_count(), tables);
    cluster.done("DROP SCHEMA public CASCADE").await;
    assert_eq!((revision().await, assert_survives_failover(&cluster).await.table_count()), (before + 2, 0));
    cluster.done("CREATE SCHEMA public").await;
    cluster.assert_clean().await;
}
