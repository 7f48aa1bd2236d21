//! Changes of more objects than one transaction of the store holds.

use metasrv_catalog::{Catalog, QualifiedName};
use metasrv_sim::Cluster;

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
