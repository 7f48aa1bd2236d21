//! Regions that move while jobs write to them and read their outboxes.

use super::shop::{CREATE_ORDERS, Engines, Shop};
use crate::harness::Cluster;

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn every_sink_gets_each_change_once_while_regions_go_round_the_nodes() {
    let mut shop = Shop::open(Cluster::builder(), Engines::Both);
    shop.cli.sql(CREATE_ORDERS);
    shop.create_sinks();
    shop.await_job("orders", "running");
    shop.under_load(|shop| {
        // Three moves take a region to PostgreSQL, away from it, and between SQLite nodes.
        for table in ["orders", "orders", "evens", "orders", "evens"] {
            let region = shop.cli.one(&["region", "list", table]);
            let next = region["node"].as_u64().unwrap() % 3 + 1;
            shop.cli.ok(&["region", "migrate", &region["id"].to_string(), "--to", &next.to_string()]);
            shop.await_changes(20);
        }
    });
    shop.await_everything();
    shop.await_each_change_once();
    shop.assert_slots_and_publications(1);
    shop.cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn every_sink_gets_each_change_once_through_repartitions_and_a_drop_ends_the_jobs_at_once() {
    let mut shop = Shop::open(crate::dropped::keeping("1h"), Engines::Both);
    shop.cli.sql(CREATE_ORDERS);
    shop.create_sinks();
    shop.await_job("orders", "running");
    shop.under_easing_load(|shop| {
        for (table, count) in [("orders", 7), ("evens", 3), ("orders", 2)] {
            shop.cli.sql(&format!("ALTER TABLE {table} PARTITION BY HASH (id) PARTITIONS {count}"));
            shop.await_changes(20);
        }
    });
    shop.await_everything();
    shop.await_each_change_once();
    shop.assert_slots_and_publications(1);
    shop.cli.assert_settles();

    shop.cli.sql("DROP TABLE orders CASCADE");
    shop.assert_slots_and_publications(0);
    shop.cli.sql("UNDROP TABLE orders");
    shop.await_table();
    assert_eq!(shop.cli.ok(&["job", "list"]).len(), 0);
    shop.cli.assert_settles();
}
