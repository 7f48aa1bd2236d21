//! Accepts connections. Each TLS handshake is a task of its own, so a stalled handshake holds up no other.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::serve::{IncomingStream, Listener};
use metasrv_net::Result;
use metasrv_net::internal::{File, Identity, Reloading, provider};
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Sleep, sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::limits::{HANDSHAKE_TIMEOUT, MAX_HANDSHAKES};

/// The first byte that a TLS client sends.
const HANDSHAKE_RECORD: u8 = 0x16;

#[derive(Debug)]
pub(crate) struct ServerTls {
    configs: Reloading<Configs>,
    pub is_mutual: bool,
}

#[derive(Clone)]
pub(crate) struct Configs {
    pub grpc: Arc<ServerConfig>,
    /// Lets a probe in without a client certificate. `check` demands one for every other page.
    pub http: Arc<ServerConfig>,
}

impl ServerTls {
    pub fn new(identity: Identity, client_ca: Option<File>) -> Result<Self> {
        let files = [&identity.cert, &identity.key].into_iter().chain(&client_ca).cloned().collect();
        let is_mutual = client_ca.is_some();
        let configs = Reloading::new(files, move || {
            let certificate = identity.load()?;
            let clients =
                client_ca.as_ref().map(|file| file.roots().map(|roots| (file, Arc::new(roots)))).transpose()?;
            let config = |protocol: &[u8], admits_probes: bool| -> Result<_> {
                let verifier = match &clients {
                    None => WebPkiClientVerifier::no_client_auth(),
                    Some((file, roots)) => {
                        let builder = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider());
                        let builder = if admits_probes { builder.allow_unauthenticated() } else { builder };
                        builder.build().map_err(|error| file.unusable(error))?
                    }
                };
                let mut config = ServerConfig::builder_with_provider(provider())
                    .with_safe_default_protocol_versions()
                    .expect("ring supports the default versions")
                    .with_client_cert_verifier(verifier)
                    .with_cert_resolver(certificate.clone());
                config.alpn_protocols = vec![protocol.to_vec()];
                // A resumed session would skip the check of a client certificate that has since expired.
                config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
                Ok(Arc::new(config))
            };
            Ok(Configs { grpc: config(b"h2", false)?, http: config(b"http/1.1", true)? })
        })?;
        Ok(Self { configs, is_mutual })
    }
}

pub(crate) struct Incoming {
    listener: TcpListener,
    tls: Option<Arc<ServerTls>>,
    pick: fn(Configs) -> Arc<ServerConfig>,
    handshakes: JoinSet<Option<Connection>>,
    oldest_first: VecDeque<AbortHandle>,
}

impl Incoming {
    pub fn new(listener: TcpListener, tls: Option<Arc<ServerTls>>, pick: fn(Configs) -> Arc<ServerConfig>) -> Self {
        Self { listener, tls, pick, handshakes: JoinSet::new(), oldest_first: VecDeque::new() }
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Connection {
        loop {
            let (socket, peer) = tokio::select! {
                // Unlike tokio's, this `accept` waits out errors.
                accepted = Listener::accept(&mut self.listener) => accepted,
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok(Some(connection)) => return connection,
                    _ => continue,
                },
            };
            // It fails only if the peer has already gone.
            let _ = socket.set_nodelay(true);
            let Some(tls) = &self.tls else { return Connection::new(socket, Transport::Plain) };
            let acceptor = TlsAcceptor::from((self.pick)(tls.configs.latest()));
            self.oldest_first.retain(|handshake| !handshake.is_finished());
            if self.oldest_first.len() == MAX_HANDSHAKES
                && let Some(oldest) = self.oldest_first.pop_front()
            {
                oldest.abort();
            }
            self.oldest_first.push_back(self.handshakes.spawn(async move {
                let done = timeout(HANDSHAKE_TIMEOUT, handshake(socket, acceptor)).await.ok()?;
                done.inspect_err(|error| tracing::debug!(%peer, %error, "a TLS handshake failed")).ok()
            }));
        }
    }
}

/// A client that speaks plain text is let in for a moment, to be told so in a way that it can read.
async fn handshake(socket: TcpStream, acceptor: TlsAcceptor) -> io::Result<Connection> {
    let mut first = [0];
    socket.peek(&mut first).await?;
    if first != [HANDSHAKE_RECORD] {
        let deadline = Some(Box::pin(sleep(HANDSHAKE_TIMEOUT)));
        return Ok(Connection { deadline, ..Connection::new(socket, Transport::Plain) });
    }
    let stream = acceptor.accept(socket).await?;
    let transport =
        if stream.get_ref().1.peer_certificates().is_some() { Transport::MutualTls } else { Transport::Tls };
    Ok(Connection::new(stream, transport))
}

impl Listener for Incoming {
    type Io = Connection;
    type Addr = ();

    async fn accept(&mut self) -> (Connection, ()) {
        (self.next().await, ())
    }

    fn local_addr(&self) -> io::Result<()> {
        self.listener.local_addr().map(drop)
    }
}

/// What a request came over.
#[derive(Clone, Copy, Debug)]
pub enum Transport {
    Plain,
    Tls,
    MutualTls,
}

trait Io: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

/// An accepted connection, with or without TLS.
pub struct Connection {
    io: Pin<Box<dyn Io>>,
    transport: Transport,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl Connection {
    fn new(io: impl Io + 'static, transport: Transport) -> Self {
        Self { io: Box::pin(io), transport, deadline: None }
    }
}

impl tonic::transport::server::Connected for Connection {
    type ConnectInfo = Transport;

    fn connect_info(&self) -> Transport {
        self.transport
    }
}

impl axum::extract::connect_info::Connected<IncomingStream<'_, Incoming>> for Transport {
    fn connect_info(stream: IncomingStream<'_, Incoming>) -> Self {
        stream.io().transport
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.deadline.as_mut().is_some_and(|deadline| deadline.as_mut().poll(cx).is_ready()) {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        self.io.as_mut().poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_shutdown(cx)
    }
}
