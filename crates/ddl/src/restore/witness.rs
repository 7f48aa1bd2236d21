//! Noticing a store that went back in time with nobody running `restore`: the datanodes remember how far it had come.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use metasrv_catalog::region::StoreMark;
use metasrv_types::NodeId;
use tokio::time::{Instant, sleep, timeout_at};

use super::reconcile::check_term;
use crate::limits::{MARK_STRAGGLER_WAIT, MARK_TIMEOUT, RESTORE_TERM_GAP, WITNESS_GAP, WITNESSES};
use crate::state::TermState;
use crate::{Error, Finding, FindingKind, Heartbeat, Result, datanodes};

/// Asks the nodes for the store's mark, before a new leader does anything. Those that are slow are judged by their
/// heartbeats instead.
pub(crate) async fn ask_witnesses(state: &TermState) -> Result<()> {
    let witnesses = state.nodes.witnesses();
    if witnesses.is_empty() {
        state.progress.confirm();
    }
    if state.restored.as_ref().is_some_and(|restored| restored.outstanding().is_some()) {
        return Ok(());
    }
    let ask = |node| async move { (node, datanodes::exchange_marks(state, node, None).await) };
    let mut answers: FuturesUnordered<_> = witnesses.into_iter().map(ask).collect();
    let mut deadline = Instant::now() + MARK_TIMEOUT;
    while let Ok(Some((node, answer))) = timeout_at(deadline, answers.next()).await {
        let Ok(marks) = answer else { continue };
        judge(state, node, marks.store, 0).await?;
        state.progress.confirm_by(node);
        deadline = deadline.min(Instant::now() + MARK_STRAGGLER_WAIT);
    }
    Ok(())
}

/// Ends the term if the heartbeat shows that the store is behind.
pub(crate) async fn judge_heartbeat(state: &TermState, heartbeat: &Heartbeat) -> Result<()> {
    let Heartbeat { node, highest_term, ref marks, .. } = *heartbeat;
    if heartbeat.cluster_id != state.cluster_id {
        return Ok(());
    }
    let is_stranger = state.joined_after_backup(heartbeat);
    if is_stranger || state.restored.as_ref().is_some_and(|restored| restored.awaits(node)) {
        return state.note_values_seen(marks.store.map_or(0, |store| store.values)).await;
    }
    if state.nodes.is_removed(node) { Ok(()) } else { judge(state, node, marks.store, highest_term).await }
}

/// A deposed leader may be shown its successor's mark. Its write is then refused, so it does no harm.
async fn judge(state: &TermState, node: NodeId, seen: Option<StoreMark>, highest_term: u64) -> Result<()> {
    let is_explained = |term| state.restored.as_ref().is_some_and(|restored| restored.explains(node, term));
    let lacks_mark = seen.is_some_and(|seen| !is_explained(seen.mark.epoch) && state.progress.lacks(seen.mark));
    let lacks_term = highest_term > state.term.number() && !is_explained(highest_term);
    if !lacks_mark && !lacks_term {
        return Ok(());
    }
    let term = highest_term.max(seen.map_or(0, |seen| seen.mark.epoch));
    check_term(node, term)?;
    let detail = "the store is an older copy, and lacks changes that this node saw. It is treated as restored from a \
                  backup. Settle what else `metasrv verify` finds, and then run `metasrv store accept`";
    state.note_store_behind(&Finding::of_node(node, FindingKind::StoreBehind, detail.to_owned())).await?;
    tracing::error!(%node, "{detail}");
    state.term.pass(term.max(state.term.number()) + RESTORE_TERM_GAP).await?;
    state.term.resign().await;
    Err(Error::TermEnded)
}

/// A node that must be heard from before an id or a sequence value is served, and the reason in words.
pub(crate) fn awaited_witness(state: &TermState) -> Option<(NodeId, String)> {
    let node = (!state.progress.is_confirmed()).then(|| state.nodes.witnesses().into_iter().next())??;
    let message = format!(
        "no datanode has answered since the leader took over, so it cannot tell whether its store is current. Start \
         node {node}, or another"
    );
    Some((node, message))
}

/// Returns once a node has stored the store's mark, or none can just now. Heartbeats carry it to the others.
pub(crate) async fn tell_witnesses(state: &TermState) {
    let (Some(mark), alive) = (state.progress.mark(), state.nodes.alive()) else { return };
    // The mark that a node has is evidence, and must not be replaced before it is judged.
    let is_fit = |node: &NodeId| alive.binary_search(node).is_ok() && state.progress.is_confirmed_by(*node);
    let witnesses = state.nodes.witnesses().into_iter().filter(is_fit).take(WITNESSES);
    let mut answers: FuturesUnordered<_> =
        witnesses.map(|node| datanodes::exchange_marks(state, node, Some(mark))).collect();
    while answers.next().await.is_some_and(|answer| answer.is_err()) {}
}

pub(super) async fn run(state: &Arc<TermState>) {
    loop {
        state.progress.advanced.notified().await;
        tell_witnesses(state).await;
        sleep(WITNESS_GAP).await;
    }
}
