//! Ties each call to one term: a call runs only on the leader, and ends when the term does.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use metasrv_proto::status::Reason;
use metasrv_proto::status::{is_retryable, no_election, not_leader, term_ended};
use prost::Message;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::SendTimeoutError;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Response, Status};

use super::heavy::HeavyJobs;
use super::refusal::{Refusal, Result};
use crate::leadership::{LeaderServices, Leadership, Location};
use crate::limits::{PAGE_BYTES, STREAM_BUFFER_MESSAGES};

pub(super) type Reply<T> = std::result::Result<Response<T>, Status>;
pub(super) type Stream<T> = BoxStream<'static, std::result::Result<T, Status>>;

/// Implements every service.
#[derive(Clone)]
pub(super) struct Api {
    pub leadership: Arc<Leadership>,
    pub heavy_jobs: Arc<HeavyJobs>,
}

impl Api {
    pub fn new(leadership: Arc<Leadership>) -> Self {
        Self { leadership, heavy_jobs: Arc::new(HeavyJobs::new()) }
    }

    /// The current term, or the status that sends the client on.
    pub async fn services(&self) -> std::result::Result<Arc<LeaderServices>, Status> {
        match self.leadership.locate().await {
            Location::Here(services) => Ok(services),
            Location::Elsewhere(leader) => Err(not_leader(Some(&leader.address))),
            Location::Unknown => Err(self.no_leader()),
        }
    }

    pub fn no_leader(&self) -> Status {
        self.leadership.trouble().map_or_else(|| not_leader(None), |cause| no_election(&cause))
    }

    /// Answers a unary call, once the store has confirmed that no other server may have known better.
    pub async fn call<T, F>(&self, answer: impl FnOnce(Arc<LeaderServices>) -> F) -> Reply<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.call_unless(|_| false, answer).await
    }

    /// The same for a call whose answer may be a stored procedure, which is true whoever leads.
    pub async fn call_unless<T, F>(
        &self,
        is_stored: fn(&T) -> bool,
        answer: impl FnOnce(Arc<LeaderServices>) -> F,
    ) -> Reply<T>
    where
        F: Future<Output = Result<T>>,
    {
        let services = self.services().await?;
        let term = services.term.clone();
        let answer = tokio::select! {
            biased;
            answer = answer(services) => answer,
            () = term.ended() => return Err(term_ended()),
        };
        if !answer.as_ref().is_ok_and(is_stored) {
            term.confirm().await.map_err(|_| term_ended())?;
        }
        Ok(Response::new(answer?))
    }

    /// Answers a streaming call. The producer is a task of its own, so that it lets go of an ended term even while its
    /// client reads nothing.
    pub async fn stream<T, F>(&self, produce: impl FnOnce(Arc<LeaderServices>, Sink<T>) -> F) -> Reply<Stream<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let services = self.services().await?;
        let term = services.term.clone();
        term.confirm().await.map_err(|_| not_leader(None))?;
        let (sender, messages) = mpsc::channel(STREAM_BUFFER_MESSAGES);
        let sink = Sink { sender: sender.clone(), stall_timeout: services.streams.stall_timeout };
        let produce = produce(services, sink);
        let producer = tokio::spawn(async move {
            tokio::select! {
                biased;
                () = term.ended() => Err(term_ended().into()),
                () = sender.closed() => Ok(()),
                produced = produce => produced,
            }
        });
        let failure = stream::once(producer).filter_map(|ended| async {
            let status = Status::from(ended.map_err(Refusal::from).and_then(|produced| produced).err()?);
            let lost_term = is_retryable(&status) && status.code() != Code::DeadlineExceeded;
            Some(Err(if lost_term { not_leader(None) } else { status }))
        });
        Ok(Response::new(ReceiverStream::new(messages).map(Ok).chain(failure).boxed()))
    }

    /// Like [`Self::stream`], for a stream that does not end by itself.
    pub async fn watch<T, F>(&self, produce: impl FnOnce(Arc<LeaderServices>, Sink<T>) -> F) -> Reply<Stream<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.stream(|services, sink| {
            let (place, limit) = (services.watchers.clone().try_acquire_owned(), services.streams.max_watchers);
            let watch = produce(services, sink);
            async move {
                let _place = place.map_err(|_| {
                    let message = format!("{limit} watches are open, which is the limit. Close one, or try later");
                    Refusal::new(Reason::Overloaded, message)
                })?;
                watch.await
            }
        })
        .await
    }

    /// Runs work that computes for long and holds no large request. See [`HeavyJobs::run`].
    pub async fn heavy<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        self.heavy_jobs.run(0, work).await
    }
}

/// Where a streaming call puts its messages.
pub(super) struct Sink<T> {
    sender: mpsc::Sender<T>,
    stall_timeout: Duration,
}

impl<T> Sink<T> {
    pub async fn send(&self, message: T) -> Result<()> {
        self.sender.send_timeout(message, self.stall_timeout).await.map_err(|error| match error {
            SendTimeoutError::Closed(_) => Status::cancelled("the client has gone").into(),
            SendTimeoutError::Timeout(_) => {
                let message = format!(
                    "the stream was cut off, because its client read nothing for {:?}. Open it again; a watch goes on \
                     from the last revision or cursor received",
                    self.stall_timeout
                );
                Refusal::new(Reason::TooSlow, message)
            }
        })
    }

    /// Sends `items` in as many messages as they need, and none if there are none.
    pub async fn send_pages<I: Message>(
        &self,
        items: impl Iterator<Item = I> + Send,
        wrap: impl Fn(Vec<I>) -> T,
    ) -> Result<()> {
        let mut items = items.peekable();
        while items.peek().is_some() {
            self.send(wrap(take_page(&mut items, PAGE_BYTES))).await?;
        }
        Ok(())
    }
}

/// Takes items until they fill a message.
pub(super) fn take_page<I: Message>(items: &mut impl Iterator<Item = I>, page_bytes: usize) -> Vec<I> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    while bytes < page_bytes
        && let Some(item) = items.next()
    {
        bytes += item.encoded_len();
        page.push(item);
    }
    page
}
