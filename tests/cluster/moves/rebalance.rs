//! `rebalance`, and the sizes that it goes by.

use serde_json::json;

use crate::harness::{Cluster, Engine};

#[test]
fn one_rebalance_fills_a_new_node_and_a_second_moves_nothing() {
    let mut cluster = Cluster::builder().nodes(3).start();
    let cli = cluster.cli();
    let tables = [("large", 12, 3_600), ("middle", 9, 1_400), ("small", 6, 600), ("empty", 9, 0)];
    for (table, regions, rows) in tables {
        cli.sql(&format!(
            "CREATE TABLE {table} (id int PRIMARY KEY, pad text) PARTITION BY HASH (id) PARTITIONS {regions}"
        ));
        cli.put(table, (0..rows).map(|id| json!({ "id": id, "pad": "x".repeat(1_000) })));
    }
    cluster.add_node(&Engine::Sqlite);
    cluster.await_nodes();
    let figures =
        |words: &[&str], field: &str| Vec::from_iter(cli.ok(words).iter().map(|line| line[field].as_u64().unwrap()));
    assert!(figures(&["region", "list", "large"], "bytes").iter().all(|bytes| *bytes > 200_000));

    let plan = cli.ok(&["rebalance", "--dry-run"]);
    assert!((9..=12).contains(&plan.len()), "{plan:#?}");
    assert_eq!(figures(&["node", "list"], "regions"), [12, 12, 12, 0]);
    cli.run(&["rebalance"]).expect(0).says("FROM NODE");
    for field in ["bytes", "regions"] {
        let held = figures(&["node", "list"], field);
        let mean = held.iter().sum::<u64>() / 4;
        assert!(held.iter().all(|own| own.abs_diff(mean) * 10 <= mean), "{field}: {held:?}");
    }
    let placed = figures(&["region", "list"], "node");
    cli.run(&["rebalance"]).expect(0).says("no move");
    assert_eq!(figures(&["region", "list"], "node"), placed);
    tables.into_iter().for_each(|(table, _, rows)| assert_eq!(cli.scan(table).len(), rows));
    cli.assert_settles();
}
