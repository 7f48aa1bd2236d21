//! Reading the catalog.

use metasrv_proto::v1::{
    Database, DumpRequest, Finding, GetTableRequest, GetTableResponse, ListDatabasesRequest, ListRegionsRequest,
    ListSchemasRequest, ListTablesRequest, Name, RegionPlacement, ReserveSequenceValuesRequest, Schema, TableSummary,
    VerifyRequest,
};

use crate::client::{Client, Effect};
use crate::error::Result;

/// # Reading the catalog
impl Client {
    /// Every database, by name.
    pub async fn databases(&self) -> Result<Vec<Database>> {
        let pages = self.list(ListDatabasesRequest::default(), |to, request| async move {
            to.catalog().list_databases(request).await
        });
        Ok(pages.await?.into_iter().flat_map(|page| page.databases).collect())
    }

    /// The schemas of one database or of all, by name.
    pub async fn schemas(&self, request: ListSchemasRequest) -> Result<Vec<Schema>> {
        let pages = self.list(request, |to, request| async { to.catalog().list_schemas(request).await });
        Ok(pages.await?.into_iter().flat_map(|page| page.schemas).collect())
    }

    /// Tables in brief, by name.
    pub async fn tables(&self, request: ListTablesRequest) -> Result<Vec<TableSummary>> {
        let pages = self.list(request, |to, request| async { to.catalog().list_tables(request).await });
        Ok(pages.await?.into_iter().flat_map(|page| page.tables).collect())
    }

    /// One table in full, with the datanodes that hold it.
    pub async fn table(&self, name: Name) -> Result<GetTableResponse> {
        let request = GetTableRequest { name: Some(name) };
        self.call(Effect::None, request, |to, request| async { to.catalog().get_table(request).await }).await
    }

    /// Regions and where they lie.
    pub async fn regions(&self, request: ListRegionsRequest) -> Result<Vec<RegionPlacement>> {
        let pages = self.list(request, |to, request| async { to.catalog().list_regions(request).await });
        Ok(pages.await?.into_iter().flat_map(|page| page.regions).collect())
    }

    /// A database as SQL.
    pub async fn dump(&self, request: DumpRequest) -> Result<String> {
        let pages = self.list(request, |to, request| async { to.catalog().dump(request).await });
        Ok(pages.await?.into_iter().map(|page| page.sql).collect())
    }

    /// Compares the catalog with what the engines really hold. No findings means that they agree.
    pub async fn verify(&self) -> Result<Vec<Finding>> {
        self.verify_database("").await
    }

    /// The same for one fleet alone, or, given a managed database, for all but the fleets.
    pub async fn verify_database(&self, database: &str) -> Result<Vec<Finding>> {
        let request = VerifyRequest { database: database.to_owned() };
        let pages = self.list(request, |to, request| async { to.catalog().verify(request).await });
        Ok(pages.await?.into_iter().flat_map(|page| page.findings).collect())
    }

    /// Takes up to `count` values from a sequence. No value is handed out twice, and a failover may leave a gap.
    pub async fn reserve_values(&self, sequence: Name, count: u32) -> Result<Vec<i64>> {
        let request = ReserveSequenceValuesRequest { sequence: Some(sequence), count };
        let sending = self
            .call(Effect::None, request, |to, request| async { to.catalog().reserve_sequence_values(request).await });
        Ok(sending.await?.values)
    }
}
