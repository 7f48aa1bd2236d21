//! The open connections of a process's listeners, which share its file descriptors.
//!
//! A connection is a stranger's until a gRPC call on it has been admitted. A stranger's is closed once it has been
//! quiet for a while. Any other stays, because its client could not tell whether a call that met the close had run.
//! When the table is full a new connection still gets in, and the one that will be missed least is closed.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::{BoxFuture, Fuse, FusedFuture, FutureExt};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::limits::{MAX_CONNECTIONS, QUIET_TIMEOUT, RESERVED_FILES, WARNING_INTERVAL};

#[derive(Debug, Default)]
pub(crate) struct Connections(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    open: HashMap<u64, Arc<Usage>>,
    last_id: u64,
    warned_at: Option<Instant>,
}

/// What one connection is used for.
#[derive(Debug)]
pub(crate) struct Usage {
    peer: SocketAddr,
    state: Mutex<State>,
    evicted: Notify,
}

#[derive(Clone, Copy, Debug)]
struct State {
    is_stranger: bool,
    requests: usize,
    /// When it was accepted, or a request last began or ended.
    used_at: Instant,
}

impl Connections {
    /// Enters a new connection, and makes room for it.
    pub fn track<T>(self: &Arc<Self>, io: T, peer: SocketAddr) -> Tracked<T> {
        self.track_within(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX), io, peer)
    }

    fn track_within<T>(self: &Arc<Self>, open_files: u64, io: T, peer: SocketAddr) -> Tracked<T> {
        let capacity = MAX_CONNECTIONS.min(open_files - RESERVED_FILES.min(open_files / 2)) as usize;
        let mut table = self.0.lock();
        while table.open.len() >= capacity
            && let Some(evicted) = table.evict()
        {
            table.warn(format_args!(
                "{capacity} connections are open, which is the most with a limit of {open_files} open files. Closing \
                 the least used, such as one from {evicted}"
            ));
        }
        let state = Mutex::new(State { is_stranger: true, requests: 0, used_at: Instant::now() });
        let usage = Arc::new(Usage { peer, state, evicted: Notify::new() });
        table.last_id += 1;
        let id = table.last_id;
        table.open.insert(id, usage.clone());
        Tracked { io, closing: usage.clone().closing().boxed().fuse(), usage, id, connections: self.clone() }
    }

    pub fn warn(&self, message: std::fmt::Arguments<'_>) {
        self.0.lock().warn(message);
    }
}

impl Table {
    /// Strangers go first, unless there are so few that they are probably clients that have only just connected.
    fn evict(&mut self) -> Option<SocketAddr> {
        let states: Vec<_> = self.open.iter().map(|(id, usage)| (*id, *usage.state.lock())).collect();
        let is_flooded = states.iter().filter(|(_, state)| state.is_stranger).count() > states.len() / 4;
        let worth = |(id, state): &(u64, State)| {
            let is_spared = state.is_stranger != is_flooded;
            (is_spared, state.requests > 0, state.used_at, *id)
        };
        let usage = self.open.remove(&states.into_iter().min_by_key(worth)?.0)?;
        usage.evicted.notify_one();
        Some(usage.peer)
    }

    /// A flood of connections must not become a flood of lines.
    fn warn(&mut self, message: std::fmt::Arguments<'_>) {
        if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.warned_at = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}

impl Usage {
    /// Counts a request as under way, until the result is dropped.
    pub fn begin(self: &Arc<Self>) -> Busy {
        let mut state = self.state.lock();
        (state.requests, state.used_at) = (state.requests + 1, Instant::now());
        Busy(self.clone())
    }

    pub fn trust(&self) {
        self.state.lock().is_stranger = false;
    }

    /// Ends when the connection should.
    async fn closing(self: Arc<Self>) {
        loop {
            let State { is_stranger, requests, used_at } = *self.state.lock();
            if !is_stranger {
                return self.evicted.notified().await;
            }
            let deadline = if requests > 0 { Instant::now() } else { used_at } + QUIET_TIMEOUT;
            if deadline <= Instant::now() {
                return tracing::debug!(peer = %self.peer, "closing a connection that sends no request");
            }
            if timeout_at(deadline, self.evicted.notified()).await.is_ok() {
                return;
            }
        }
    }
}

pub(crate) struct Busy(Arc<Usage>);

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        (state.requests, state.used_at) = (state.requests - 1, Instant::now());
    }
}

/// A socket that fails, in place of waiting, once its connection is to be closed.
pub(crate) struct Tracked<T> {
    io: T,
    pub usage: Arc<Usage>,
    closing: Fuse<BoxFuture<'static, ()>>,
    id: u64,
    connections: Arc<Connections>,
}

impl<T> Drop for Tracked<T> {
    fn drop(&mut self) {
        self.connections.0.lock().open.remove(&self.id);
    }
}

impl<T: Unpin> Tracked<T> {
    fn poll<R>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut T>, &mut Context<'_>) -> Poll<io::Result<R>>,
    ) -> Poll<io::Result<R>> {
        match poll(Pin::new(&mut self.io), cx) {
            Poll::Pending if self.closing.is_terminated() || self.closing.poll_unpin(cx).is_ready() => {
                Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
            }
            polled => polled,
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Tracked<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, |io, cx| io.poll_read(cx, buffer))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Tracked<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll(cx, |io, cx| io.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(cx, |io, cx| io.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, AsyncWrite::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, AsyncWrite::poll_shutdown)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
    use tokio::time::sleep;

    use super::*;

    /// Room for eight connections.
    const OPEN_FILES: u64 = 16;

    struct Pair {
        server: Tracked<DuplexStream>,
        client: DuplexStream,
    }

    impl Pair {
        fn open(connections: &Arc<Connections>) -> Self {
            let (server, client) = duplex(64);
            Self { server: connections.track_within(OPEN_FILES, server, ([127, 0, 0, 1], 1).into()), client }
        }

        fn trusted(connections: &Arc<Connections>) -> Self {
            let pair = Self::open(connections);
            pair.server.usage.trust();
            pair
        }

        fn is_closed(&mut self) -> bool {
            self.server.read(&mut [0; 64]).now_or_never().is_some()
        }
    }

    fn closed(pairs: &mut [Pair]) -> Vec<usize> {
        (0..pairs.len()).filter(|&index| pairs[index].is_closed()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_stranger_is_closed_unless_a_request_is_under_way() {
        let connections = Arc::default();
        let mut pairs = [Pair::open, Pair::open, Pair::open, Pair::trusted].map(|open| open(&connections));
        let watch = pairs[2].server.usage.begin();
        sleep(QUIET_TIMEOUT / 2).await;
        // Bytes that never add up to a request buy no time.
        pairs[1].client.write_all(b"G").await.unwrap();
        pairs[1].server.read_u8().await.unwrap();
        assert_eq!(closed(&mut pairs), [0; 0]);
        sleep(QUIET_TIMEOUT / 2).await;
        assert_eq!(closed(&mut pairs), [0, 1]);
        drop(watch);
        sleep(QUIET_TIMEOUT).await;
        assert_eq!(closed(&mut pairs), [0, 1, 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_strangers_closes_only_strangers() {
        let connections = Arc::default();
        let mut clients: Vec<_> = (0..4).map(|_| Pair::trusted(&connections)).collect();
        let mut flood: Vec<_> = (0..7).map(|_| Pair::open(&connections)).collect();
        assert_eq!((closed(&mut clients), closed(&mut flood)), (vec![], vec![0, 1, 2]));
        drop((clients, flood));
        assert!(connections.0.lock().open.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn newcomers_take_the_place_of_idle_clients_before_busy_ones() {
        let connections = Arc::default();
        let mut clients: Vec<_> = (0..8).map(|_| Pair::trusted(&connections)).collect();
        let _calls: Vec<_> = clients[..7].iter().map(|pair| pair.server.usage.begin()).collect();
        let mut newcomers = vec![Pair::open(&connections)];
        assert_eq!(closed(&mut clients), [7]);
        newcomers.push(Pair::open(&connections));
        assert_eq!((closed(&mut clients), closed(&mut newcomers)), (vec![0, 7], vec![]));
    }
}
