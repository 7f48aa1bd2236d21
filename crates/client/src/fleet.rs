//! Fleets' shards, and the migrations of any database.

use metasrv_proto::v1::{
    AddShardRequest, AppliedMigration, ListMigrationsRequest, ListShardsRequest, Procedure, RemoveShardRequest,
    RepairFleetRequest, Shard,
};

use crate::client::Client;
use crate::ddl::effect;
use crate::error::{Result, required};

/// # Fleets and migrations
///
/// Both take their SQL through [`execute_sql`](Self::execute_sql).
impl Client {
    /// Adds a PostgreSQL database, or a schema of one, to a fleet.
    pub async fn add_shard(&self, mut request: AddShardRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.fleets().add_shard(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Lets a shard go, with its data untouched.
    pub async fn remove_shard(&self, mut request: RemoveShardRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.fleets().remove_shard(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Finishes changes on the shards that lack them, or adopts the schema that they share.
    pub async fn repair_fleet(&self, mut request: RepairFleetRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.fleets().repair_fleet(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// The shards of one fleet or of all, and how each stands.
    pub async fn shards(&self, request: ListShardsRequest) -> Result<Vec<Shard>> {
        let pages = self.list(request, |to, request| async { to.fleets().list_shards(request).await });
        Ok(pages.await?.into_iter().flat_map(|page| page.shards).collect())
    }

    /// The migrations of one database or of all, in the order in which they were applied.
    pub async fn migrations(&self, request: ListMigrationsRequest) -> Result<Vec<AppliedMigration>> {
        let pages = self.list(request, |to, request| async { to.fleets().list_migrations(request).await });
        Ok(pages.await?.into_iter().flat_map(|page| page.migrations).collect())
    }
}
