//! ClusterService.

use std::collections::BTreeMap;

use async_trait::async_trait;
use metasrv_ddl::{Heartbeat, Leader, NodeInfo, ReplicaPiece, ServerInfo};
use metasrv_proto::v1;
use metasrv_proto::v1::cluster_service_server::ClusterService;
use metasrv_types::{NodeId, RegionId};
use tonic::{Request, Response, Status};

use super::api::{Api, Reply, Stream};
use super::refusal::{Result, invalid};
use super::submit::who_asks;
use crate::VERSION;
use crate::leadership::Location;
use crate::limits::{FOLLOW_CATALOG_PAUSE, FOLLOW_HOLD};

#[async_trait]
impl ClusterService for Api {
    type FollowCatalogStream = Stream<v1::FollowCatalogResponse>;

    async fn get_leader(&self, _: Request<v1::GetLeaderRequest>) -> Reply<v1::GetLeaderResponse> {
        let leader = match self.leadership.locate().await {
            Location::Here(services) => v1::Leader {
                address: self.leadership.address().to_owned(),
                term: services.term.number(),
                trouble: services.term.trouble().unwrap_or_default(),
            },
            Location::Elsewhere(leader) => {
                v1::Leader { address: leader.address, term: leader.term, trouble: String::new() }
            }
            Location::Unknown => return Err(self.no_leader()),
        };
        Ok(Response::new(v1::GetLeaderResponse { leader: Some(leader) }))
    }

    async fn resign_leader(&self, request: Request<v1::ResignLeaderRequest>) -> Reply<v1::ResignLeaderResponse> {
        let services = self.services().await?;
        let current = services.term.number();
        let term = Some(request.get_ref().term).filter(|&term| term != 0).unwrap_or(current);
        if term > current {
            return Err(Status::failed_precondition(format!(
                "term {term} has not begun; the current one is {current}"
            )));
        }
        if term == current {
            tracing::info!(term, by = who_asks("a client".into()), "asked to resign");
            services.resigned.cancel();
            services.term.resign().await;
        }
        Ok(Response::new(v1::ResignLeaderResponse { term }))
    }

    async fn list_nodes(&self, request: Request<v1::ListNodesRequest>) -> Reply<v1::ListNodesResponse> {
        self.call(|services| async move {
            let leader = &services.leader;
            let mut nodes: BTreeMap<_, _> = leader.nodes()?.iter().map(|info| (info.id, node(info))).collect();
            for (id, address) in leader.foreign_nodes() {
                nodes.entry(id).or_insert_with(|| v1::Node { id: id.0, address, ..Default::default() });
            }
            for finding in leader.known_findings()? {
                if let Some(node) = nodes.get_mut(&finding.node).filter(|node| node.condition.is_empty()) {
                    node.condition = <&str>::from(finding.kind).to_owned();
                }
            }
            if request.get_ref().with_bytes {
                let sizes = leader.node_sizes().await;
                nodes.iter_mut().for_each(|(id, node)| node.bytes = sizes.get(id).map(|sizes| sizes.total));
            }
            Ok(v1::ListNodesResponse { nodes: nodes.into_values().collect() })
        })
        .await
    }

    async fn migrate_region(&self, request: Request<v1::MigrateRegionRequest>) -> Reply<v1::SubmitResponse> {
        let v1::MigrateRegionRequest { region_id, node_id, options } = request.into_inner();
        let (region, to) = (RegionId(region_id), NodeId(node_id));
        self.submit(options, |leader, origin| async move { leader.migrate_region(region, to, origin).await }).await
    }

    async fn drain_node(&self, request: Request<v1::DrainNodeRequest>) -> Reply<v1::SubmitResponse> {
        let v1::DrainNodeRequest { node_id, options } = request.into_inner();
        self.submit(options, |leader, origin| async move { leader.drain_node(NodeId(node_id), origin).await }).await
    }

    async fn undrain_node(&self, request: Request<v1::UndrainNodeRequest>) -> Reply<v1::SubmitResponse> {
        let v1::UndrainNodeRequest { node_id, options } = request.into_inner();
        self.submit(options, |leader, origin| async move { leader.undrain_node(NodeId(node_id), origin).await }).await
    }

    async fn remove_node(&self, request: Request<v1::RemoveNodeRequest>) -> Reply<v1::SubmitResponse> {
        let v1::RemoveNodeRequest { node_id, options, lose_data } = request.into_inner();
        self.submit(
            options,
            |leader, origin| async move { leader.remove_node(NodeId(node_id), lose_data, origin).await },
        )
        .await
    }

    async fn rebalance(&self, request: Request<v1::RebalanceRequest>) -> Reply<v1::SubmitResponse> {
        self.submit(request.into_inner().options, |leader, origin| async move { leader.rebalance(origin).await }).await
    }

    async fn plan_rebalance(&self, _: Request<v1::PlanRebalanceRequest>) -> Reply<v1::PlanRebalanceResponse> {
        self.call(|services| async move {
            let moves = services.leader.plan_rebalance().await?.into_iter().map(|planned| v1::PlannedMove {
                region_id: planned.region.0,
                table: Some((&planned.table).into()),
                from_node_id: planned.from.0,
                to_node_id: planned.to.0,
                bytes: planned.bytes,
            });
            Ok(v1::PlanRebalanceResponse { moves: moves.collect() })
        })
        .await
    }

    async fn freeze(&self, request: Request<v1::FreezeRequest>) -> Reply<v1::SubmitResponse> {
        let v1::FreezeRequest { reason, options } = request.into_inner();
        self.submit(options, |leader, origin| async move { leader.set_freeze(Some(reason), origin).await }).await
    }

    async fn unfreeze(&self, request: Request<v1::UnfreezeRequest>) -> Reply<v1::SubmitResponse> {
        let options = request.into_inner().options;
        self.submit(options, |leader, origin| async move { leader.set_freeze(None, origin).await }).await
    }

    async fn list_servers(&self, _: Request<v1::ListServersRequest>) -> Reply<v1::ListServersResponse> {
        self.call(|services| async move {
            Ok(v1::ListServersResponse { servers: servers(&services.leader, self.leadership.address()).await? })
        })
        .await
    }

    async fn follow(&self, request: Request<v1::FollowRequest>) -> Reply<v1::FollowResponse> {
        let v1::FollowRequest { address, version } = request.into_inner();
        self.call(|services| async move {
            if !metasrv_proto::is_address(&address) {
                return Err(invalid("a server must give its address as HOST:PORT"));
            }
            services.leader.hear_server(self.leadership.address(), VERSION)?;
            services.leader.hear_server(&address, &version)?;
            tokio::time::sleep(FOLLOW_HOLD).await;
            Ok(v1::FollowResponse {})
        })
        .await
    }

    async fn follow_catalog(&self, request: Request<v1::FollowCatalogRequest>) -> Reply<Self::FollowCatalogStream> {
        self.stream(|services, sink| async move {
            let mut feed = services.leader.feed_replica(&request.get_ref().position);
            loop {
                let ReplicaPiece { resets, edits, position } = feed.next().await?;
                let is_whole = !position.is_empty();
                sink.send(v1::FollowCatalogResponse { resets, edits, position }).await?;
                if is_whole {
                    tokio::time::sleep(FOLLOW_CATALOG_PAUSE).await;
                }
            }
        })
        .await
    }

    async fn heartbeat(&self, request: Request<v1::HeartbeatRequest>) -> Reply<v1::HeartbeatResponse> {
        self.call(|services| async move {
            let purgeable = services.leader.purgeable_on(NodeId(request.get_ref().node_id))?;
            let (store_mark, run) = services.leader.heartbeat(read_heartbeat(request.into_inner())?).await?;
            Ok(v1::HeartbeatResponse {
                cluster_id: services.leader.cluster_id().to_owned(),
                term: services.term.number(),
                store_mark: store_mark.as_ref().map(Into::into),
                run: run.as_ref().map(Into::into),
                purgeable_tables: purgeable.iter().map(ToString::to_string).collect(),
            })
        })
        .await
    }
}

/// `own` is the leader's address.
pub(crate) async fn servers(leader: &Leader, own: &str) -> Result<Vec<v1::Server>> {
    leader.hear_server(own, VERSION)?;
    let describe =
        |ServerInfo { address, version, alive }| v1::Server { leader: address == own, address, alive, version };
    Ok(leader.servers().await?.into_iter().map(describe).collect())
}

pub(super) fn node(node: &NodeInfo) -> v1::Node {
    v1::Node {
        id: node.id.0,
        address: node.address.clone(),
        alive: node.alive,
        drained: node.drained,
        regions: node.regions as u64,
        engine: v1::EngineKind::from(node.engine).into(),
        condition: String::new(),
        version: node.version.clone(),
        bytes: None,
    }
}

fn read_heartbeat(request: v1::HeartbeatRequest) -> Result<Heartbeat> {
    let engine = request.engine().try_into()?;
    let v1::HeartbeatRequest { node_id, address, location_template, cluster_id, instance, runs_jobs, .. } = request;
    let v1::HeartbeatRequest { runs_steps, enforces_checks, highest_term, accepted_before, .. } = request;
    if !metasrv_proto::is_address(&address) {
        return Err(invalid(format!("node {node_id} must give its address as HOST:PORT")));
    }
    if instance.is_empty() {
        return Err(invalid(format!("node {node_id} must give the instance id that its storage keeps")));
    }
    Ok(Heartbeat {
        node: NodeId(node_id),
        address,
        engine,
        location_template,
        cluster_id,
        instance,
        runs_jobs,
        runs_steps,
        enforces_checks,
        highest_term,
        accepted_before,
        version: request.version,
        marks: request.marks.unwrap_or_default().try_into()?,
    })
}
