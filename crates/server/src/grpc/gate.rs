//! Ties each call to one term: a call runs only on the leader, and ends when the term does.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use metasrv_proto::status::{is_retryable, no_election, not_leader, term_ended};
use prost::Message;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};

use super::refusal::{Refusal, Result};
use crate::limits::{MAX_HEAVY_JOBS, PAGE_BYTES, STREAM_BUFFER_MESSAGES};
use crate::seat::{Location, Office, Seat};

pub(super) type Reply<T> = std::result::Result<Response<T>, Status>;
pub(super) type Stream<T> = BoxStream<'static, std::result::Result<T, Status>>;

/// Implements every service.
#[derive(Clone)]
pub(super) struct Gate {
    pub seat: Arc<Seat>,
    heavy_jobs: Arc<Semaphore>,
}

impl Gate {
    pub fn new(seat: Arc<Seat>) -> Self {
        Self { seat, heavy_jobs: Arc::new(Semaphore::new(MAX_HEAVY_JOBS)) }
    }

    /// The current term, or the status that sends the client on.
    pub async fn office(&self) -> std::result::Result<Arc<Office>, Status> {
        match self.seat.locate().await {
            Location::Here(office) => Ok(office),
            Location::Elsewhere(leader) => Err(not_leader(Some(&leader.address))),
            Location::Unknown => Err(self.no_leader()),
        }
    }

    pub fn no_leader(&self) -> Status {
        self.seat.trouble().map_or_else(|| not_leader(None), |cause| no_election(&cause))
    }

    /// Answers a unary call.
    pub async fn call<T, F>(&self, answer: impl FnOnce(Arc<Office>) -> F) -> Reply<T>
    where
        F: Future<Output = Result<T>>,
    {
        let office = self.office().await?;
        let term = office.term.clone();
        tokio::select! {
            biased;
            answer = answer(office) => Ok(Response::new(answer?)),
            () = term.ended() => Err(term_ended()),
        }
    }

    /// Answers a streaming call. The producer is a task of its own, so that it lets go of an ended term even while its
    /// client reads nothing.
    pub async fn stream<T, F>(&self, produce: impl FnOnce(Arc<Office>, Sink<T>) -> F) -> Reply<Stream<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let office = self.office().await?;
        let term = office.term.clone();
        let (sender, messages) = mpsc::channel(STREAM_BUFFER_MESSAGES);
        let produce = produce(office, Sink(sender.clone()));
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
            Some(Err(if is_retryable(&status) { not_leader(None) } else { status }))
        });
        Ok(Response::new(ReceiverStream::new(messages).map(Ok).chain(failure).boxed()))
    }

    /// Runs work that computes for long on a thread of its own. Once started it runs to its end, so it must not wait
    /// for anything but the store.
    pub async fn heavy<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        let permit = self.heavy_jobs.clone().acquire_owned().await;
        let runtime = Handle::current();
        let job = move || {
            let _permit = permit;
            runtime.block_on(work)
        };
        tokio::task::spawn_blocking(job).await?
    }
}

/// Where a streaming call puts its messages.
pub(super) struct Sink<T>(mpsc::Sender<T>);

impl<T> Sink<T> {
    pub async fn send(&self, message: T) -> Result<()> {
        self.0.send(message).await.map_err(|_| Status::cancelled("the client has gone").into())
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
