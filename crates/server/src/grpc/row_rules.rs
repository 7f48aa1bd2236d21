//! RowRulesService, which tells datanodes what to enforce on a table's rows.

use async_trait::async_trait;
use metasrv_proto::status::Reason;
use metasrv_proto::v1;
use metasrv_proto::v1::row_rules_service_server::RowRulesService;
use metasrv_types::RegionId;
use tonic::Request;

use super::api::{Api, Reply};
use super::refusal::Refusal;

#[async_trait]
impl RowRulesService for Api {
    async fn get_row_rules(&self, request: Request<v1::GetRowRulesRequest>) -> Reply<v1::GetRowRulesResponse> {
        let v1::GetRowRulesRequest { cluster_id, region_id } = request.into_inner();
        self.call(|services| async move {
            let rules = services.leader.row_rules(RegionId(region_id))?;
            let rules = rules.filter(|_| services.leader.cluster_id() == cluster_id);
            let unknown = || Refusal::new(Reason::NotFound, format!("no table has region {region_id}"));
            rules.map(|rules| (&rules).into()).ok_or_else(unknown)
        })
        .await
    }
}
