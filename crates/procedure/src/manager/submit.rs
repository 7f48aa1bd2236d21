//! Taking new procedures in: request ids and admission.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use sha2::{Digest, Sha256};
use tokio::sync::oneshot;

use super::{Manager, ManagerState, Shared};
use crate::history::Entry;
use crate::limits::{MAX_PASSED_WAITERS, MAX_REQUEST_ID_BYTES};
use crate::live::Live;
use crate::record::{Record, RequestKey, storable_sql};
use crate::runner::Runner;
use crate::{Error, Procedure, ProcedureId, Result, stored};

/// Who submits a procedure, and under which request id.
#[derive(Clone, Debug, Default)]
pub struct Submission {
    request_id: Option<String>,
    digest: Option<u64>,
    requester: String,
    warnings: Vec<String>,
}

impl Submission {
    /// An anonymous submission with no request id.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes a resend return the first procedure, for as long as history keeps it.
    pub fn request_id(self, request_id: impl Into<String>) -> Self {
        Self { request_id: Some(request_id.into()), ..self }
    }

    /// The bytes that tell a resend from another request under the same id. By default, the type and first dump.
    /// Dumps of different versions cannot be compared, so across an upgrade the type alone counts.
    pub fn fingerprint(self, bytes: &[u8]) -> Self {
        Self { digest: Some(digest(&[bytes])), ..self }
    }

    /// Who asks, for history.
    pub fn requester(self, requester: impl Into<String>) -> Self {
        Self { requester: requester.into(), ..self }
    }

    /// Warnings that the procedure's result starts with.
    pub fn warnings(self, warnings: Vec<String>) -> Self {
        Self { warnings, ..self }
    }
}

fn digest(parts: &[&[u8]]) -> u64 {
    let hash = parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part)).finalize();
    hash.iter().take(8).fold(0, |digest, byte| digest << 8 | u64::from(*byte))
}

/// A procedure that owns a request, and the news of its being durable if it is not yet.
struct Accepted {
    id: ProcedureId,
    stored: Option<oneshot::Receiver<()>>,
    /// The request id, if the first sending had another version of the dump.
    unconfirmed: Option<String>,
}

impl Manager {
    /// Starts `procedure`, and returns its id once it is durable. Dropping the call does not stop it.
    pub async fn submit(&self, procedure: impl Procedure, submission: Submission) -> Result<ProcedureId> {
        self.submit_boxed(Box::new(procedure), submission).await
    }

    /// [`submit`](Self::submit), for a procedure whose type is chosen at run time.
    pub async fn submit_boxed(&self, procedure: Box<dyn Procedure>, submission: Submission) -> Result<ProcedureId> {
        let shared = &self.shared;
        let invalid = |message| Error::Invalid { message };
        if !shared.registry.knows(procedure.type_name()) {
            return Err(invalid(format!("register a loader for {:?} before submitting it", procedure.type_name())));
        }
        let sql = storable_sql(procedure.sql());
        let mut record = Record::new(shared.new_id(), &*procedure, sql, &submission.requester, shared.now_ms())
            .map_err(|error| invalid(format!("cannot store the procedure: {error}")))?;
        record.warn(submission.warnings);
        let by_dump = || digest(&[record.header.type_name.as_bytes(), record.body.dump.json().as_bytes()]);
        let version = submission.digest.is_none().then(|| record.body.dump.version());
        let key = |id| RequestKey { id, digest: submission.digest.unwrap_or_else(by_dump), version };
        let request = submission.request_id.map(key);
        let type_name = record.header.type_name.clone();
        // A resend gets its first procedure, whatever the restore policy says.
        let admitted = match &shared.registry.restore_policy {
            Some(restore_policy) => shared.within_term(restore_policy.admit(&record.header.type_name)).await?,
            None => Ok(()),
        };
        let in_store = match &request {
            Some(request) => shared.find_in_store(request).await?,
            None => None,
        };
        let accepted = {
            let mut state = shared.state.lock();
            match request.as_ref().map(|request| state.find(request, in_store)).transpose()?.flatten() {
                Some(earlier) => earlier,
                None => {
                    admitted.map_err(|message| Error::WrongState { message })?;
                    record.header.request = request;
                    let live = shared.admit(&mut state, record, procedure)?;
                    let stored = live.lock().stored();
                    Accepted { id: live.id, stored: Some(stored), unconfirmed: None }
                }
            }
        };
        let unconfirmed = accepted.unconfirmed.clone();
        let id = shared.acknowledge(accepted).await?;
        match unconfirmed {
            Some(request_id) if shared.get(id).await?.type_name != type_name => {
                Err(Error::RequestIdReused { request_id, id })
            }
            _ => Ok(id),
        }
    }

    /// The procedure that an earlier submission with this request id and [fingerprint](Submission::fingerprint)
    /// started. Use it where a check made before submitting would fail on a resend.
    pub async fn find(&self, submission: &Submission) -> Result<Option<ProcedureId>> {
        let (Some(id), Some(digest)) = (submission.request_id.clone(), submission.digest) else { return Ok(None) };
        let request = RequestKey { id, digest, version: None };
        let in_store = self.shared.find_in_store(&request).await?;
        let found = self.shared.state.lock().find(&request, in_store)?;
        match found {
            Some(accepted) => self.shared.acknowledge(accepted).await.map(Some),
            None => self.shared.if_current(None),
        }
    }
}

impl ManagerState {
    fn find(&self, request: &RequestKey, in_store: Option<Entry>) -> Result<Option<Accepted>> {
        let (id, stored, digest, version) = if let Some((live, digest, version)) = self.requests.get(&request.id) {
            (live.id, Some(live.lock().stored()), Some(*digest), *version)
        } else if let Some(entry) = self.history.by_request(&request.id).or(in_store.as_ref()) {
            let first = entry.request.as_ref();
            (entry.id, None, first.map(|first| first.digest), first.and_then(|first| first.version))
        } else {
            return Ok(None);
        };
        let unconfirmed = (digest != Some(request.digest)).then(|| request.id.clone());
        // Format 1 did not record the version.
        if unconfirmed.is_some() && request.version.is_none_or(|own| own == version.unwrap_or(1)) {
            return Err(Error::RequestIdReused { request_id: request.id.clone(), id });
        }
        Ok(Some(Accepted { id, stored, unconfirmed }))
    }
}

impl Shared {
    /// Reads only while the index is still loading.
    async fn find_in_store(&self, request: &RequestKey) -> Result<Option<Entry>> {
        let id = &request.id;
        if id.is_empty() || id.len() > MAX_REQUEST_ID_BYTES || id.chars().any(char::is_control) {
            let message = format!("a request id has 1 to {MAX_REQUEST_ID_BYTES} bytes and no control characters");
            return Err(Error::Invalid { message });
        }
        if self.state.lock().history.loaded {
            return Ok(None);
        }
        let key = stored::request_index_key(id);
        self.term.get(&key).await?.map(|bytes| stored::decode(&key, &bytes)).transpose()
    }

    async fn acknowledge(&self, accepted: Accepted) -> Result<ProcedureId> {
        if let Some(stored) = accepted.stored {
            self.within_term(stored).await?.map_err(|_| Error::TermEnded)?;
        }
        Ok(accepted.id)
    }

    /// Gives the procedure its ticket, queues it for its locks and starts its runner.
    pub(crate) fn admit(
        self: &Arc<Self>,
        state: &mut ManagerState,
        mut record: Record,
        procedure: Box<dyn Procedure>,
    ) -> Result<Arc<Live>> {
        let ticket = self.last_ticket.fetch_add(1, Ordering::Relaxed) + 1;
        record.header.ticket = ticket;
        let mut granted = state.locks.request(ticket, record.header.id, record.lock_scope(), &record.header.locks);
        // A parent was admitted with all its work, and bounds how much of it is live.
        let refusal = if record.parent().is_none() { self.overload(state, ticket) } else { None };
        if let Some(message) = refusal {
            granted.extend(state.locks.release(ticket));
            state.notify_granted(granted);
            return Err(Error::Overloaded { message });
        }
        state.notify_granted(granted);
        let (live, mailbox) = Live::new(record, false);
        state.insert(&live);
        Runner::new(self.clone(), live.clone(), mailbox).with(procedure).spawn();
        Ok(live)
    }

    /// Waiters and holders are bounded apart, so that a flood on one stuck key leaves room for other work.
    fn overload(&self, state: &ManagerState, ticket: u64) -> Option<String> {
        let (locks, options) = (&state.locks, &self.options);
        if locks.is_held(ticket) {
            let limit = options.max_running;
            return (locks.running() > limit)
                .then(|| format!("{limit} procedures are running, which is the limit: try later"));
        }
        let full = match locks.longest_queue(ticket) {
            Some((key, length)) if length > options.max_queued_per_key => {
                format!("{} procedures already wait for {key}", options.max_queued_per_key)
            }
            _ if locks.waiting() > options.max_queued => {
                format!("{} procedures already wait for locks", options.max_queued)
            }
            _ if locks.passed_waiters(ticket) > MAX_PASSED_WAITERS => {
                format!("{MAX_PASSED_WAITERS} procedures already wait for whole groups behind paused ones")
            }
            _ => return None,
        };
        let blockers: Vec<String> = locks.blockers(ticket).iter().take(3).map(ToString::to_string).collect();
        Some(format!("{full}, which is the limit: deal with procedure {}, or try later", blockers.join(", ")))
    }
}
