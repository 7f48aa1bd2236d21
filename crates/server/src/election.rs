//! The election loop: campaign, take over, serve until the term ends, drop the whole term, and campaign again.

use std::sync::Arc;

use metasrv_ddl::Leader;
use metasrv_kv::{Candidate, Store, Term};
use snafu::ResultExt;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::datanodes::GrpcDatanodes;
use crate::limits::STAND_BACK;
use crate::metrics::Activity;
use crate::seat::{Office, Role, Seat};
use crate::{CampaignSnafu, Error, Options, TakeoverSnafu};

/// Runs until `stop` fires, or until the store turns out to be one that this server cannot lead.
pub(crate) async fn run(
    store: &Store,
    options: &Options,
    seat: &Seat,
    activity: &Activity,
    stop: &CancellationToken,
) -> Result<(), Error> {
    let candidate = Candidate::new(&options.advertise).lease_ttl(options.lease_ttl);
    let _stopped = StoppedOnDrop(seat);
    while let Some(elected) = stop.run_until_cancelled(store.campaign(&candidate)).await {
        let term = elected.context(CampaignSnafu)?;
        activity.term_won();
        let resigned = CancellationToken::new();
        let led = stop.run_until_cancelled(lead(&term, options, seat, &resigned)).await;
        seat.set_role(if stop.is_cancelled() { Role::Stopped } else { Role::Candidate });
        term.resign().await;
        info!(term = term.number(), "no longer the leader");
        led.transpose()?;
        if resigned.is_cancelled() {
            stop.run_until_cancelled(tokio::time::timeout(STAND_BACK, seat.await_other_leader())).await;
        }
    }
    Ok(())
}

async fn lead(term: &Term, options: &Options, seat: &Seat, resigned: &CancellationToken) -> Result<(), Error> {
    seat.take_over(term);
    let datanodes = Arc::new(GrpcDatanodes::new(options.security.connector.clone()));
    let leader = match Leader::start(term.clone(), datanodes, options.ddl.clone()).await {
        Ok(leader) => leader,
        Err(_) if !term.is_current() => return Ok(()),
        Err(error) => return Err(error).context(TakeoverSnafu),
    };
    seat.set_role(Role::Leader(Arc::new(Office::new(leader, resigned.clone(), options.streams))));
    info!(term = term.number(), "leading");
    term.ended().await;
    Ok(())
}

/// Ends the term even if the server's future is dropped, since open connections keep the seat alive.
struct StoppedOnDrop<'a>(&'a Seat);

impl Drop for StoppedOnDrop<'_> {
    fn drop(&mut self) {
        if let Role::Leader(office) = self.0.role() {
            office.term.end();
        }
        self.0.set_role(Role::Stopped);
    }
}
