//! Tells the leader, once a second, that this node is alive, and how far its storage has come.

use metasrv_catalog::region::{Mark, StoreMark};
use metasrv_client::Client;
use metasrv_proto::v1;
use tokio::time::{Instant, timeout_at};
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
    let (mut last_trouble, mut was_accepted) = (None, false);
    loop {
        let began = Instant::now();
        let probe = node.probe().await;
        report_health(health, probe.is_ok()).await;
        let trouble = match (probe, &client) {
            (Err(fault), _) => Some(format!("the engine is down: {fault}")),
            (Ok(()), None) => None,
            (Ok(()), Some(client)) => match send(node, client, advertise, was_accepted).await {
                Ok(trouble) => {
                    was_accepted |= trouble.is_none();
                    trouble
                }
                Err(refusal) => return refusal,
            },
        };
        match &trouble {
            _ if trouble == last_trouble => {}
            Some(trouble) => tracing::warn!(node = %node.id(), "no heartbeat: {trouble}"),
            None => tracing::info!(node = %node.id(), "heartbeats have resumed"),
        }
        last_trouble = trouble;
        timeout_at(began + HEARTBEAT_PERIOD, node.marks().counted()).await.ok();
    }
}

/// Sends one heartbeat, and returns any trouble that may pass.
///
/// A token or certificate that is refused from the start is a mistake in the setup. Later it is a rotation gone wrong,
/// which must not take the node's regions down.
async fn send(node: &Datanode, client: &Client, advertise: &str, was_accepted: bool) -> Result<Option<String>, Error> {
    let marks = match node.marks().of_this_run(node.engine()).await {
        Ok(marks) => marks,
        Err(fault) => return Ok(Some(format!("cannot store the start of this run: {fault}"))),
    };
    let request = v1::HeartbeatRequest {
        node_id: node.id().0,
        address: advertise.to_owned(),
        engine: v1::EngineKind::from(node.engine().kind()).into(),
        location_template: node.engine().location_template(),
        cluster_id: node.admission().cluster_id,
        instance: node.instance().to_owned(),
        runs_jobs: true,
        runs_steps: true,
        enforces_checks: true,
        highest_term: node.admission().floor.term,
        accepted_before: was_accepted,
        marks: Some((&marks).into()),
        version: env!("CARGO_PKG_VERSION").to_owned(),
    };
    let is_final = |code| match code {
        Code::Unauthenticated | Code::PermissionDenied => !was_accepted,
        _ => matches!(code, Code::FailedPrecondition | Code::InvalidArgument),
    };
    match client.heartbeat(request).await {
        Ok(answer) => match node.join(&answer.cluster_id).await {
            Ok(()) => {
                node.space().purgeable.lock().clone_from(&answer.purgeable_tables);
                take_marks(node, marks.runs.last(), answer);
                Ok(None)
            }
            Err(refusal @ Error::Refused { .. }) => Err(refusal),
            Err(error) => Ok(Some(error.to_string())),
        },
        Err(error) if error.code().is_some_and(is_final) => {
            Err(Error::Refused { node: node.id(), reason: error.to_string() })
        }
        Err(error) => Ok(Some(error.to_string())),
    }
}

/// `run` is the one that the heartbeat told of. The storage may have been replaced since.
fn take_marks(node: &Datanode, run: Option<Mark>, answer: v1::HeartbeatResponse) {
    if let Some(run) = run {
        node.marks().accept(run, answer.run.and_then(|seen| Mark::try_from(seen).ok()));
    }
    if let Some(mark) = answer.store_mark.and_then(|mark| StoreMark::try_from(mark).ok()) {
        node.marks().note_store_mark(mark);
    }
}

async fn report_health(health: &HealthReporter, healthy: bool) {
    let status = if healthy { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in ["", v1::region_service_server::SERVICE_NAME] {
        health.set_service_status(service, status).await;
    }
}
