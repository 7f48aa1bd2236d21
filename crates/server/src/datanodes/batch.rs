//! Sends calls to a node in batches, and hands each caller its own result as soon as it arrives.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use metasrv_catalog::region::{RegionError, RegionErrorKind, RegionOutcome};
use metasrv_proto::v1;
use prost::Message;
use tokio::sync::{mpsc, oneshot};

use super::Result;
use super::link::Link;
use crate::limits::{BATCH_BYTES, BATCH_PATIENCE, MAX_BATCH_CALLS, NODE_PING_TIMEOUT};

type Caller = oneshot::Sender<Result<Vec<RegionOutcome>>>;

/// Sends whatever has gathered while the last batch was in flight, so a lone call waits for nothing.
#[derive(Clone)]
pub(super) struct Batcher(mpsc::Sender<(v1::RegionCall, Caller)>);

impl Batcher {
    /// Its task ends when the last clone is dropped.
    pub fn spawn(link: Arc<Link>) -> Self {
        let (sender, mut queue) = mpsc::channel(MAX_BATCH_CALLS);
        tokio::spawn(async move {
            while let Some(first) = queue.recv().await {
                // One commit frees many procedures at once, and the others' calls are about to come.
                tokio::task::yield_now().await;
                let (calls, callers) = gather(first, &mut queue);
                let link = link.clone();
                let sending = tokio::spawn(async move { send(&link, calls, callers).await });
                // A slow batch goes on by itself, so that it holds up no other table.
                let _ = tokio::time::timeout(BATCH_PATIENCE, sending).await;
            }
        });
        Self(sender)
    }

    pub async fn execute(&self, call: v1::RegionCall) -> Result<Vec<RegionOutcome>> {
        let (caller, answer) = oneshot::channel();
        self.0.send((call, caller)).await.map_err(|_| dropped())?;
        answer.await.map_err(|_| dropped())?
    }
}

pub(super) async fn execute_alone(link: &Link, call: v1::RegionCall) -> Result<Vec<RegionOutcome>> {
    let (caller, answer) = oneshot::channel();
    send(link, vec![call], Callers(vec![Some(caller)])).await;
    answer.await.map_err(|_| dropped())?
}

fn dropped() -> RegionError {
    RegionError::new(RegionErrorKind::Unavailable, "the call was dropped before it was answered")
}

fn gather(
    first: (v1::RegionCall, Caller),
    queue: &mut mpsc::Receiver<(v1::RegionCall, Caller)>,
) -> (Vec<v1::RegionCall>, Callers) {
    let (mut calls, mut callers, mut bytes) = (Vec::new(), Vec::new(), 0);
    for (call, caller) in std::iter::once(first).chain(std::iter::from_fn(|| queue.try_recv().ok())) {
        bytes += call.encoded_len();
        calls.push(call);
        callers.push(Some(caller));
        if bytes >= BATCH_BYTES || calls.len() >= MAX_BATCH_CALLS {
            break;
        }
    }
    (calls, Callers(callers))
}

/// Returns once every caller has an answer or has stopped waiting.
async fn send(link: &Link, calls: Vec<v1::RegionCall>, mut callers: Callers) {
    if let Err(error) = exchange(link, calls, &mut callers).await {
        for caller in callers.0.into_iter().flatten() {
            let _ = caller.send(Err(error.clone()));
        }
    }
}

async fn exchange(link: &Link, calls: Vec<v1::RegionCall>, callers: &mut Callers) -> Result<()> {
    let Some(mut stream) = callers.while_waiting(link.execute(calls)).await.transpose()? else { return Ok(()) };
    while let Some(results) = callers.while_waiting(link.results(&mut stream)).await {
        results?.into_iter().for_each(|result| callers.answer(result));
    }
    if callers.0.iter().all(Option::is_none) {
        // Dropping the stream before its end would reset it, and servers hang up on clients that reset too many.
        tokio::spawn(async move { tokio::time::timeout(NODE_PING_TIMEOUT, stream.message()).await });
    }
    Ok(())
}

/// The callers of one batch, in the order of their calls. A caller that has been answered is `None`.
struct Callers(Vec<Option<Caller>>);

impl Callers {
    fn answer(&mut self, result: v1::RegionCallResult) {
        let Some(caller) = self.0.get_mut(result.call as usize).and_then(Option::take) else { return };
        let mut outcomes = result.into_outcomes();
        match &mut outcomes {
            Ok(outcomes) => {
                outcomes.iter_mut().filter_map(|outcome| outcome.result.as_mut().err()).for_each(reclassify)
            }
            Err(error) => reclassify(error),
        }
        let _ = caller.send(outcomes);
    }

    /// Runs `work`, unless nobody is left to wait for it.
    async fn while_waiting<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let all_gone = poll_fn(|context| {
            let gone = self.0.iter_mut().flatten().all(|caller| caller.poll_closed(context).is_ready());
            if gone { Poll::Ready(()) } else { Poll::Pending }
        });
        tokio::select! {
            biased;
            () = all_gone => None,
            output = work => Some(output),
        }
    }
}

/// Another node at the address means that the right one cannot be reached until it registers again.
fn reclassify(error: &mut RegionError) {
    if error.kind == RegionErrorKind::WrongNode {
        error.kind = RegionErrorKind::Unavailable;
    }
}
