//! Tells the leader, once a second, that this node is alive.

use metasrv_client::Client;
use metasrv_proto::v1;
use tokio::time::{MissedTickBehavior, interval};
use tonic::Code;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::Datanode;
use crate::error::Error;
use crate::limits::HEARTBEAT_PERIOD;

/// Beats until the cluster refuses the node for good.
///
/// A node whose engine is down stays silent, so that the leader places no regions on it.
pub(crate) async fn beat(node: &Datanode, client: Option<Client>, advertise: &str, health: &HealthReporter) -> Error {
    let mut ticks = interval(HEARTBEAT_PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last_trouble = None;
    loop {
        ticks.tick().await;
        let probe = node.probe().await;
        report_health(health, probe.is_ok()).await;
        let trouble = match (probe, &client) {
            (Err(fault), _) => Some(format!("the engine is down: {fault}")),
            (Ok(()), None) => None,
            (Ok(()), Some(client)) => match send(node, client, advertise).await {
                Ok(trouble) => trouble,
                Err(refusal) => return refusal,
            },
        };
        match &trouble {
            _ if trouble == last_trouble => {}
            Some(trouble) => tracing::warn!(node = %node.id(), "no heartbeat: {trouble}"),
            None => tracing::info!(node = %node.id(), "heartbeats have resumed"),
        }
        last_trouble = trouble;
    }
}

/// Sends one heartbeat, and returns any trouble that may pass.
async fn send(node: &Datanode, client: &Client, advertise: &str) -> Result<Option<String>, Error> {
    let request = v1::HeartbeatRequest {
        node_id: node.id().0,
        address: advertise.to_owned(),
        engine: v1::EngineKind::from(node.engine().kind()).into(),
        location_template: node.engine().location_template(),
        cluster_id: node.admission().cluster_id,
        instance: node.instance().to_owned(),
        runs_jobs: true,
    };
    match client.heartbeat(request).await {
        Ok(answer) => match node.join(&answer.cluster_id).await {
            Ok(()) => Ok(None),
            Err(refusal @ Error::Refused { .. }) => Err(refusal),
            Err(error) => Ok(Some(error.to_string())),
        },
        Err(error) if matches!(error.code(), Some(Code::FailedPrecondition | Code::InvalidArgument)) => {
            Err(Error::Refused { node: node.id(), reason: error.to_string() })
        }
        Err(error) => Ok(Some(error.to_string())),
    }
}

async fn report_health(health: &HealthReporter, healthy: bool) {
    let status = if healthy { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in ["", v1::region_service_server::SERVICE_NAME] {
        health.set_service_status(service, status).await;
    }
}
