//! An operator who moves regions, drains nodes and rebalances, whatever else is going on.

use metasrv_catalog::Catalog;

use super::Workload;
use crate::Ask;

/// Moves and drains in one storm.
const MOST_MOVES: usize = 8;

impl Workload<'_> {
    /// Half of the seeds have none, so that the rest of the workload is not always waiting for one.
    pub(crate) async fn mover(&self) {
        let max_pause_ms = [200, 1_500][self.draw(2)];
        for _ in 0..self.draw(2) * MOST_MOVES {
            self.idle(max_pause_ms).await;
            let routes = self.any_leader().await.read(|catalog: &Catalog, _| {
                let with_jobs = catalog.tables().filter(|table| catalog.table_job(table.id).is_some());
                catalog.tables().chain(with_jobs).flat_map(|table| table.routes.clone()).collect()
            });
            let ask = match (self.draw(8), self.choose(routes.unwrap_or_default())) {
                (0, _) | (_, None) => Ask::Undrain(self.any_node()),
                (1, _) => Ask::Drain(self.any_node()),
                (2, _) => Ask::Rebalance,
                (_, Some(route)) => Ask::Migrate(route.region, self.any_node_but(route.node)),
            };
            self.submit(&ask, &self.cluster.new_request_id()).await;
        }
    }
}
