//! A TCP proxy that stands for a bad network.

use std::thread::JoinHandle;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::free_address;

#[derive(Clone, Copy, Default)]
struct Network {
    /// A connection lasts until this changes.
    cuts: u64,
    refusing: bool,
    holding_requests: bool,
    holding_replies: bool,
    /// What is held goes through when this changes.
    trickles: u64,
    closed: bool,
}

/// Forwards connections to one server, on a thread of its own.
pub struct Proxy {
    address: String,
    network: watch::Sender<Network>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    /// Listens on a free port for connections to `target`, which need not be up yet.
    pub fn start(target: &str) -> Self {
        let address = free_address();
        let listener = std::net::TcpListener::bind(&address).expect("a reserved port is free");
        listener.set_nonblocking(true).expect("a socket can be made non-blocking");
        let (network, changes) = watch::channel(Network::default());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().expect("a runtime can start");
        let serving = serve(listener, target.to_owned(), changes);
        Self { address, network, thread: Some(std::thread::spawn(move || runtime.block_on(serving))) }
    }

    /// The `HOST:PORT` to connect to.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Closes the open connections, and loses what they hold. New ones are still served.
    pub fn cut(&self) {
        self.network.send_modify(|network| network.cuts += 1);
    }

    /// Closes the open connections, and every new one until [`heal`](Self::heal).
    pub fn refuse(&self) {
        self.network.send_modify(|network| (network.cuts, network.refusing) = (network.cuts + 1, true));
    }

    /// Keeps connections open, but delivers nothing. What was sent arrives late, on [`heal`](Self::heal), unless
    /// [`cut`](Self::cut) comes first.
    pub fn black_hole(&self) {
        self.network.send_modify(|network| (network.holding_requests, network.holding_replies) = (true, true));
    }

    /// A [`black_hole`](Self::black_hole) for replies alone: requests take effect, and their senders do not learn it.
    pub fn hold_replies(&self) {
        self.network.send_modify(|network| network.holding_replies = true);
    }

    /// Delivers the first chunk of what each connection holds, and goes on holding. A caller thus gets at most one
    /// round trip further.
    pub fn trickle(&self) {
        self.network.send_modify(|network| network.trickles += 1);
    }

    /// Forwards everything again.
    pub fn heal(&self) {
        self.network.send_modify(|network| *network = Network { cuts: network.cuts, ..Network::default() });
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.network.send_modify(|network| network.closed = true);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

async fn serve(listener: std::net::TcpListener, target: String, network: watch::Receiver<Network>) {
    let listener = TcpListener::from_std(listener).expect("a listener can join the runtime");
    loop {
        tokio::select! {
            () = once(&network, |network| network.closed) => return,
            Ok((client, _)) = listener.accept() => drop(tokio::spawn(link(client, target.clone(), network.clone()))),
        }
    }
}

async fn link(mut client: TcpStream, target: String, network: watch::Receiver<Network>) -> std::io::Result<()> {
    let cuts = network.borrow().cuts;
    let forward_both = async {
        let mut server = TcpStream::connect(target).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::try_join!(
            forward(from_client, to_server, &network, |network| !network.holding_requests),
            forward(from_server, to_client, &network, |network| !network.holding_replies),
        )
    };
    tokio::select! {
        biased;
        () = once(&network, |network| network.refusing || network.cuts != cuts) => Ok(()),
        outcome = forward_both => outcome.map(drop),
    }
}

async fn forward(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    network: &watch::Receiver<Network>,
    is_open: fn(&Network) -> bool,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let read = from.read(&mut buffer).await;
        let trickles = network.borrow().trickles;
        once(network, |network| is_open(network) || network.trickles != trickles).await;
        match read? {
            0 => return to.shutdown().await,
            length => to.write_all(&buffer[..length]).await?,
        }
    }
}

async fn once(network: &watch::Receiver<Network>, condition: impl FnMut(&Network) -> bool) {
    let _ = network.clone().wait_for(condition).await;
}
