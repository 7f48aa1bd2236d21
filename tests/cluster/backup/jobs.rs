//! Stream jobs across a restore.

use super::{back_up, poisoned, restore};
use crate::harness::{Cluster, text};
use crate::streams::shop::{CREATE_ORDERS, Engines, Shop};

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn jobs_come_back_stopped_and_go_on_where_their_regions_stand() {
    let mut shop = Shop::open(Cluster::builder(), Engines::Both);
    let cli = shop.cli.clone();
    cli.sql(CREATE_ORDERS);
    shop.create_sinks();
    shop.await_job("orders", "running");
    shop.source("INSERT INTO orders (id) SELECT generate_series(1, 20)");
    let file = back_up(&shop.cluster);
    cli.sql("ALTER TABLE orders ADD COLUMN note text");
    shop.source("INSERT INTO orders (id) SELECT generate_series(21, 40)");
    shop.await_everything();

    restore(&mut shop.cluster, &file);
    shop.source("UPDATE orders SET n = DEFAULT WHERE id % 3 = 0");
    assert_eq!(poisoned(&cli), ["orders"]);
    cli.run(&["job", "resume", "orders"]).expect(1).says("--adopt");
    cli.ok(&["repair", "orders", "--adopt"]);
    shop.cluster.servers[0].restart();
    let jobs = cli.ok(&["job", "list"]);
    assert_eq!(jobs.len(), 4);
    for job in jobs {
        assert!(job["state"] == "stopped" && text(&job, "fix").contains("job resume"), "{job}");
        cli.ok(&["job", "resume", &text(&job, "name")]);
    }
    shop.await_everything();
    shop.assert_slots_and_publications(1);

    // A resumed job is kept running again.
    shop.cluster.servers[0].restart();
    shop.cluster.nodes.iter_mut().for_each(|node| node.restart());
    shop.source("DELETE FROM orders WHERE id % 5 = 0");
    shop.await_everything();
}
