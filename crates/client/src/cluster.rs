//! Leadership and membership.

use metasrv_proto::v1::{
    GetLeaderRequest, GetRowRulesRequest, GetRowRulesResponse, HeartbeatRequest, HeartbeatResponse, Leader,
    ListNodesRequest, ListServersRequest, Node, PlanRebalanceRequest, PlannedMove, ResignLeaderRequest, Server,
};

use crate::client::{Client, Effect};
use crate::error::{Result, required};

/// # Servers and datanodes
impl Client {
    /// The leader, once there is one that answers.
    pub async fn leader(&self) -> Result<Leader> {
        let sending = self.call(Effect::None, GetLeaderRequest::default(), |to, request| async move {
            let mut service = to.cluster();
            // Any member names the holder of the lease, even a dead one. Only a live leader lists the nodes.
            service.list_nodes(ListNodesRequest::default()).await?;
            service.get_leader(request).await
        });
        required(sending.await?.leader, "leader")
    }

    /// Ends the current term, and returns the server that led it. [`leader`](Self::leader) then gives its successor.
    pub async fn resign(&self) -> Result<Leader> {
        // Naming the term keeps a repeat from deposing the successor too.
        let leader = self.leader().await?;
        let request = ResignLeaderRequest { term: leader.term };
        let effect = Effect::Change { request_id: None };
        self.call(effect, request, |to, request| async move { to.cluster().resign_leader(request).await }).await?;
        Ok(leader)
    }

    /// Every known datanode, by id.
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        self.list_nodes(ListNodesRequest::default()).await
    }

    /// The same, with what the request asks for besides.
    pub async fn list_nodes(&self, request: ListNodesRequest) -> Result<Vec<Node>> {
        let sending =
            self.call(Effect::None, request, |to, request| async move { to.cluster().list_nodes(request).await });
        Ok(sending.await?.nodes)
    }

    /// The servers that the leader has heard from, by address.
    pub async fn servers(&self) -> Result<Vec<Server>> {
        let sending = self.call(Effect::None, ListServersRequest::default(), |to, request| async move {
            to.cluster().list_servers(request).await
        });
        Ok(sending.await?.servers)
    }

    /// The moves that [`rebalance`](Self::rebalance) would make now.
    pub async fn plan_rebalance(&self) -> Result<Vec<PlannedMove>> {
        let sending = self.call(Effect::None, PlanRebalanceRequest::default(), |to, request| async move {
            to.cluster().plan_rebalance(request).await
        });
        Ok(sending.await?.moves)
    }

    /// For metasrv's own datanodes: what they must enforce on the rows of a region's table.
    #[doc(hidden)]
    pub async fn row_rules(&self, request: GetRowRulesRequest) -> Result<GetRowRulesResponse> {
        self.call(Effect::None, request, |to, request| async { to.row_rules().get_row_rules(request).await }).await
    }

    /// Tells the leader that a datanode is alive. A refusal with `FailedPrecondition` means that it must not serve.
    pub async fn heartbeat(&self, request: HeartbeatRequest) -> Result<HeartbeatResponse> {
        self.call(Effect::None, request, |to, request| async { to.cluster().heartbeat(request).await }).await
    }
}
