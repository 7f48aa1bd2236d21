//! How an attempt begins: it opens the regions, takes the slot, and finds out whether the source still continues what
//! the regions hold.

use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::try_join_all;
use metasrv_catalog::job::{Epoch, InputState, Lsn, Position};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Reader;
use super::history::History;
use super::log::Source;
use super::progress::Progress;
use super::run::{Run, in_time};
use super::writer::{Input, Writer};
use crate::limits::MEASUREMENT_LIFE;
use crate::regions::Batch;
use crate::source::{self, Feed, Shape, Slot, TableFacts, check_server, keep_harmless, malformed};
use crate::{Error, Obstacle, Result};

pub(super) async fn attempt(reader: &Reader, epoch: Epoch, stop: &CancellationToken) -> Result<()> {
    let (feed, mut is_ordered) = (Feed::of(&reader.job)?, false);
    let Err(error) = open_and_run(reader, feed, epoch, stop, &mut is_ordered).await else { return Ok(()) };
    let Some(obstacle) = error.obstacle else { return Err(error) };
    // Nobody can have the changes in a log that is unreadable. Any others are given up only at an operator's word.
    if reader.status.is_pending() && (is_ordered || obstacle == Obstacle::Log) {
        reader.needs_new_slot.store(true, Ordering::Relaxed);
        return Err(Error::passing(error.cause).with_fix("Wait: the table is copied again, with a new slot"));
    }
    Err(match obstacle {
        Obstacle::Gap => error,
        Obstacle::Log => feed.blocked(obstacle, format!("the source cannot send its log: {}", error.cause)),
        Obstacle::Row => {
            let fix = format!("{}. Or mend the row at the source, and run: {}", error.fix, feed.snapshot_command());
            error.with_fix(fix)
        }
    })
}

async fn open_and_run(
    reader: &Reader,
    feed: Feed<'_>,
    epoch: Epoch,
    stop: &CancellationToken,
    is_ordered: &mut bool,
) -> Result<()> {
    let Reader { job, regions, secrets, status, needs_new_slot } = reader;
    let state = job.materialize().and_then(|table| table.input).ok_or_else(|| malformed("its table has no input"))?;
    let input =
        Input { regions: regions.clone(), state, epoch, version: feed.table.region_version, status: status.clone() };
    let connect = async {
        let client = source::connect(&feed.source.connection, secrets.as_deref()).await?;
        in_time(keep_harmless(&client, feed.slot()?)).await.map(|()| client)
    };
    let open = try_join_all(feed.table.routes.iter().map(|route| regions.open_input(*route, state, epoch)));
    // The regions answer first: a reader that they refuse must end, and must leave the slot to its successor.
    let (opened, client) = tokio::join!(open, connect);
    // The source keeps its log while the job is held up, and the operator must see it grow.
    if let Ok(client) = &client
        && let Ok(Ok(slot)) = timeout(MEASUREMENT_LIFE, Slot::require(client, feed)).await
    {
        status.sampled(slot);
    }
    let opened = opened?;
    let mut progress = Progress::resume(job.actor().unwrap_or_default(), feed, &opened)?;
    *is_ordered = progress.is_ordered(feed);
    status.resumed(progress.snapshot(), progress.requests(feed));
    let client = client?;
    let server = in_time(check_server(&client)).await?;

    let is_new_slot = needs_new_slot.load(Ordering::Relaxed);
    if is_new_slot {
        in_time(source::renew(feed, secrets.as_deref())).await?;
    }
    let slot = in_time(Slot::take(&client, feed)).await?;
    status.sampled(slot);
    if is_new_slot {
        let positions = opened.iter().map(|input| input.position).chain([boundary(feed)]);
        progress.history = History::after(positions.max().unwrap_or_default().lsn, slot);
        progress.request_snapshot(feed);
    }
    if progress.history.has_forked {
        return Err(forked(feed));
    }
    let span = if is_new_slot { (slot.confirmed, slot.confirmed) } else { span_of(feed, &progress, &opened, slot)? };
    slot.check_covers(feed, span.0)?;
    if span.1 > slot.log_end {
        return Err(record_fork(feed, &input, &opened, progress).await);
    }

    let (shape, facts) = in_time(Shape::load(&client, feed)).await?;
    if let Some(cause) = reason_to_copy(feed, &progress, &server, &shape, &facts) {
        tracing::info!(job = %job.name, "copying the source again: {cause}");
        progress.request_snapshot(feed);
    }
    status.requested(progress.requests(feed));
    status.start_from(span.0, is_new_slot);
    needs_new_slot.store(false, Ordering::Relaxed);

    let source = Source { feed, client: &client, shape: &shape, facts: &facts };
    let run = Run { reader, source, span, is_streaming: AtomicBool::new(false), stop };
    let flow = async {
        if let Some(from) = progress.history.doubt(&server, slot, span.1) {
            if !progress.history.is_in(run.stream(from).await?, from, span.1).await? {
                return Err(record_fork(feed, &input, &opened, progress).await);
            }
            in_time(Slot::take(&client, feed)).await?;
        }
        (progress.source, progress.history.server) = (Some(shape.clone()), server);
        run.flow(Writer::new(feed, &input, &opened, progress)?).await
    };
    tokio::select! {
        ended = flow => ended,
        error = run.watch() => Err(error),
    }
}

/// Every region once held the changes up to here.
fn boundary(feed: Feed<'_>) -> Position {
    feed.source.split.as_ref().map(|split| split.boundary).unwrap_or_default()
}

/// The lowest and the highest position of the regions. A region that was never written has no position, and is left
/// out. If none has one, they all stand at the start of the slot.
fn span_of(feed: Feed<'_>, progress: &Progress, opened: &[InputState], slot: Slot) -> Result<(Lsn, Lsn)> {
    let (history, snapshot) = (&progress.history, progress.snapshot());
    let went_back = |input: &&InputState| {
        input.position.max(Position { lsn: history.start, change: 0 }) < boundary(feed)
            || (input.progress.is_empty() && (snapshot.ready || snapshot.rows_copied > 0))
    };
    if let Some(InputState { region, .. }) = opened.iter().find(went_back) {
        return Err(feed.blocked(Obstacle::Gap, format!("region {region} has lost changes that it had stored")));
    }
    let written =
        || opened.iter().filter(|it| it.position.lsn != Lsn::default()).map(|it| history.in_source(it.position));
    Ok((written().min().unwrap_or(slot.confirmed), written().max().unwrap_or(slot.confirmed)))
}

/// Why the log from where the regions stand may not be enough to make them equal to the source.
fn reason_to_copy(
    feed: Feed<'_>,
    progress: &Progress,
    server: &str,
    now: &Shape,
    facts: &TableFacts,
) -> Option<String> {
    // The rows of a first copy are ahead of the log, so no position in it tells whether the source still has them.
    if !progress.snapshot().ready && !["", server].contains(&progress.history.server.as_str()) {
        return Some("the source has restarted during the first copy".to_owned());
    }
    progress.source.clone().or_else(|| Shape::first(facts))?.difference(now, feed)
}

fn forked(feed: Feed<'_>) -> Error {
    let cause = "the source lacks changes that the table has: it was restored, or a standby that lagged was promoted";
    feed.blocked(Obstacle::Gap, cause)
}

/// Stores the fork in the region that is furthest ahead, and returns the error to stop with.
async fn record_fork(feed: Feed<'_>, input: &Input, opened: &[InputState], mut progress: Progress) -> Error {
    progress.history.has_forked = true;
    let furthest = feed.table.routes.iter().zip(opened).max_by_key(|(_, state)| state.position);
    let Some((route, &InputState { position, .. })) = furthest else { return forked(feed) };
    let batch =
        Batch { follows: position, position, version: input.version, progress: progress.to_json(), writes: Vec::new() };
    input.regions.write(*route, input.state, input.epoch, &batch).await.map_or_else(Error::from, |()| forked(feed))
}
