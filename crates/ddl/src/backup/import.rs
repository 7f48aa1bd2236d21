//! Filling an empty store from a backup file.
//!
//! The first write marks the store as unfinished, and the last removes that mark. No server leads a store that has
//! it, and another restore starts such a store afresh.

use std::collections::VecDeque;
use std::io::{BufRead, Seek};

use metasrv_kv::{Candidate, MAX_WRITE_KEYS, Pending, Store, Term, WriteBatch};
use metasrv_procedure::Clock;

use super::file::Reader;
use super::{BackupError, BackupSummary, check_backup};
use crate::limits::{RESTORE_BATCH_BYTES, RESTORE_BATCHES_IN_FLIGHT, RESTORE_LEASE_WAIT, RESTORE_TERM_GAP};
use crate::state::restored;

/// What a restore campaigns as. It is no address, so no client is sent there.
const RESTORER: &str = "metasrv restore";

type Result<T = (), E = BackupError> = std::result::Result<T, E>;

fn refused(reason: impl ToString) -> BackupError {
    BackupError::Store { reason: reason.to_string() }
}

fn interrupted(reason: impl ToString) -> BackupError {
    BackupError::Interrupted { reason: reason.to_string() }
}

/// Checks the whole file, and only then opens the store, which must be empty and have no server.
pub async fn restore_backup(
    mut file: impl BufRead + Seek,
    open_store: impl Future<Output = metasrv_kv::Result<Store>>,
    clock: &Clock,
) -> Result<BackupSummary> {
    let summary = check_backup(&mut file)?;
    file.rewind().map_err(|error| BackupError::File { reason: format!("it cannot be read twice: {error}") })?;
    let store = open_store.await.map_err(refused)?;
    let term = take_seat(&store).await?;
    let filled = async {
        require_empty(&store).await?;
        fill(&term, file, clock).await.map_err(interrupted)
    };
    let filled = filled.await;
    term.resign().await;
    filled.map(|()| summary)
}

async fn take_seat(store: &Store) -> Result<Term> {
    if let Some(leader) = store.leader().await.map_err(refused)?.filter(|leader| leader.address != RESTORER) {
        let address = leader.address;
        return Err(refused(format!("the store is in use by the server at {address}. Stop every server first")));
    }
    // An election writes, so this comes before it as well.
    require_empty(store).await?;
    let candidate = Candidate::new(RESTORER);
    let elected = tokio::time::timeout(RESTORE_LEASE_WAIT, store.campaign(&candidate)).await;
    let in_use = || "the store is in use by another restore, or by a server".to_owned();
    elected.map_err(|_| refused(store.trouble().unwrap_or_else(in_use)))?.map_err(refused)
}

async fn require_empty(store: &Store) -> Result {
    match restored::holds_nothing(store).await.map_err(refused)? {
        true => Ok(()),
        false => Err(refused("the store is not empty. Name a new SQLite file, or another etcd prefix")),
    }
}

async fn fill(term: &Term, file: impl BufRead, clock: &Clock) -> Result<(), Box<dyn std::error::Error>> {
    let mut writes = Writes::new(term);
    writes.add(restored::UNFINISHED.to_owned(), Some(Vec::new())).await?;
    writes.settle().await?;
    let mut pages = term.pages("");
    while let Some(page) = pages.next().await? {
        for (key, _) in page.into_iter().filter(|(key, _)| key != restored::UNFINISHED) {
            writes.add(key, None).await?;
        }
    }
    let (mut reader, header) = Reader::open(file)?;
    while let Some((key, value)) = reader.next_entry()? {
        if !key.starts_with(restored::PREFIX) {
            writes.add(key, Some(value)).await?;
        }
    }
    writes.settle().await?;

    hold(term, &mut writes, clock).await?;
    term.pass(header.term.saturating_add(RESTORE_TERM_GAP)).await?;
    writes.add(restored::UNFINISHED.to_owned(), None).await?;
    Ok(writes.settle().await?)
}

/// Pauses the procedures, and stores what a restored leader waits for.
async fn hold(term: &Term, writes: &mut Writes<'_>, clock: &Clock) -> crate::Result<()> {
    let procedures = metasrv_procedure::hold_restored(term, clock).await?;
    for (key, value) in restored::first_state(term, procedures, clock).await? {
        writes.add(key, Some(value)).await?;
    }
    Ok(())
}

/// If the last leader found that the store went back in time, does to it what a restore does to a backup. That may be
/// done twice, so a leader that stops midway leaves it to the next.
pub(crate) async fn restore_in_place_if_due(term: &Term, clock: &Clock) -> crate::Result<()> {
    if term.get(restored::DUE).await?.is_none() {
        return Ok(());
    }
    let mut writes = Writes::new(term);
    let earlier = term.scan(restored::PREFIX).await?.into_iter().map(|(key, _)| key);
    for key in earlier.filter(|key| key != restored::DUE && key != restored::WENT_BACK).collect::<Vec<_>>() {
        writes.add(key, None).await?;
    }
    hold(term, &mut writes, clock).await?;
    writes.add(restored::DUE.to_owned(), None).await?;
    Ok(writes.settle().await?)
}

/// Any number of writes, in order and in bounded memory.
struct Writes<'a> {
    term: &'a Term,
    batch: WriteBatch,
    bytes: usize,
    in_flight: VecDeque<Pending>,
}

impl<'a> Writes<'a> {
    fn new(term: &'a Term) -> Self {
        Self { term, batch: WriteBatch::new(), bytes: 0, in_flight: VecDeque::new() }
    }

    /// `None` deletes.
    async fn add(&mut self, key: String, value: Option<Vec<u8>>) -> metasrv_kv::Result<()> {
        let bytes = key.len() + value.as_ref().map_or(0, Vec::len);
        if self.batch.len() == MAX_WRITE_KEYS || self.bytes + bytes > RESTORE_BATCH_BYTES {
            self.send(RESTORE_BATCHES_IN_FLIGHT).await?;
        }
        self.bytes += bytes;
        match value {
            Some(value) => self.batch.put(key, value),
            None => self.batch.delete(key),
        };
        Ok(())
    }

    async fn settle(&mut self) -> metasrv_kv::Result<()> {
        self.send(0).await
    }

    async fn send(&mut self, left_in_flight: usize) -> metasrv_kv::Result<()> {
        self.bytes = 0;
        self.in_flight.push_back(self.term.submit(std::mem::take(&mut self.batch))?);
        while self.in_flight.len() > left_in_flight
            && let Some(oldest) = self.in_flight.pop_front()
        {
            oldest.await?;
        }
        Ok(())
    }
}
