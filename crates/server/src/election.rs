//! The election loop: campaign, take over, serve until the term ends, drop the whole term, and campaign again.

use std::sync::Arc;

use metasrv_ddl::{Leader, Replica};
use metasrv_kv::{Candidate, Store, Term, Watchdog};
use snafu::ResultExt;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::console::Chart;
use crate::datanodes::GrpcDatanodes;
use crate::leadership::{LeaderServices, Leadership, Role};
use crate::limits::STAND_BACK;
use crate::metrics::Activity;
use crate::observer::TermObserver;
use crate::{CampaignSnafu, Error, Options, TakeoverSnafu, VERSION, follow};

/// Runs until `stop` fires, or until the store turns out to be one that this server cannot lead.
pub(crate) async fn run(
    store: &Store,
    options: &Options,
    leadership: &Leadership,
    activity: &Arc<Activity>,
    stop: &CancellationToken,
) -> Result<(), Error> {
    let candidate = Candidate::new(&options.advertise).lease_ttl(options.lease_ttl);
    let _stopped = StoppedOnDrop(leadership);
    let campaign = async || {
        let (watchdog, mut replica) = (Watchdog::new(store.clone(), options.lease_ttl), Replica::default());
        let elected = tokio::select! {
            biased;
            elected = store.campaign(&candidate) => elected,
            never = follow::run(leadership, &options.security.connector, watchdog, &mut replica) => match never {},
        };
        (elected, replica)
    };
    while let Some((elected, replica)) = stop.run_until_cancelled(campaign()).await {
        let term = elected.context(CampaignSnafu)?;
        activity.term_won();
        let resigned = CancellationToken::new();
        // Boxed, or every future around it would be as large as a takeover's.
        let led =
            stop.run_until_cancelled(Box::pin(lead(&term, replica, options, leadership, activity, &resigned))).await;
        leadership.set_role(if stop.is_cancelled() { Role::Stopped } else { Role::Candidate });
        term.resign().await;
        info!(term = term.number(), "no longer the leader");
        led.transpose()?;
        if resigned.is_cancelled() {
            stop.run_until_cancelled(tokio::time::timeout(STAND_BACK, leadership.await_other_leader())).await;
        }
    }
    Ok(())
}

async fn lead(
    term: &Term,
    replica: Replica,
    options: &Options,
    leadership: &Leadership,
    activity: &Arc<Activity>,
    resigned: &CancellationToken,
) -> Result<(), Error> {
    leadership.take_over(term);
    let datanodes = Arc::new(GrpcDatanodes::new(options.security.connector.clone()));
    let (chart, mut ddl) = (Arc::new(Chart::default()), options.ddl.clone());
    ddl.procedures.observer = Arc::new(TermObserver { activity: activity.clone(), chart: chart.clone() });
    let leader = match Leader::start(term.clone(), datanodes, ddl, replica).await {
        Ok(leader) => leader,
        Err(_) if !term.is_current() => return Ok(()),
        Err(error) => return Err(error).context(TakeoverSnafu),
    };
    // A list of servers that is full keeps nobody from leading.
    let _ = leader.hear_server(&options.advertise, VERSION);
    leadership.set_role(Role::Leader(Arc::new(LeaderServices::new(leader, chart, resigned.clone(), options.streams))));
    info!(term = term.number(), "leading");
    term.ended().await;
    Ok(())
}

/// Ends the term even if the server's future is dropped, since open connections keep `Leadership` alive.
struct StoppedOnDrop<'a>(&'a Leadership);

impl Drop for StoppedOnDrop<'_> {
    fn drop(&mut self) {
        if let Role::Leader(services) = self.0.role() {
            services.term.end();
        }
        self.0.set_role(Role::Stopped);
    }
}
