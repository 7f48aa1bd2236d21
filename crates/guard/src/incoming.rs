//! Accepts connections. Each TLS handshake is a task of its own, so a stalled handshake holds up no other.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::serve::{IncomingStream, Listener};
use metasrv_net::Result;
use metasrv_net::internal::{File, Identity, Reloading, provider};
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinSet, yield_now};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use crate::Guard;
use crate::connections::{Connections, Tracked, Usage};
use crate::limits::ACCEPT_PAUSE;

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
    connections: Arc<Connections>,
    handshakes: JoinSet<Option<Connection>>,
}

impl Incoming {
    pub fn new(listener: TcpListener, guard: &Guard, pick: fn(Configs) -> Arc<ServerConfig>) -> Self {
        let (tls, connections) = (guard.tls.clone(), guard.connections.clone());
        Self { listener, tls, pick, connections, handshakes: JoinSet::new() }
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Connection {
        loop {
            // A connection that was closed to make room frees its descriptor only when its task runs.
            yield_now().await;
            let accepted = tokio::select! {
                accepted = self.listener.accept() => accepted,
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok(Some(connection)) => return connection,
                    _ => continue,
                },
            };
            let (socket, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    self.connections.warn(format_args!("cannot accept a connection: {error}"));
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            // It fails only if the peer has already gone.
            let _ = socket.set_nodelay(true);
            let socket = self.connections.track(socket, peer);
            let Some(tls) = &self.tls else { return Connection::new(socket.usage.clone(), socket, Transport::Plain) };
            let acceptor = TlsAcceptor::from((self.pick)(tls.configs.latest()));
            self.handshakes.spawn(async move {
                let done = handshake(socket, acceptor).await;
                done.inspect_err(|error| tracing::debug!(%peer, %error, "a TLS handshake failed")).ok()
            });
        }
    }
}

/// A client that speaks plain text is let in, to be told so in a way that it can read.
async fn handshake(socket: Tracked<TcpStream>, acceptor: TlsAcceptor) -> io::Result<Connection> {
    // The buffer holds only the first byte. Longer reads bypass it.
    let (usage, mut socket) = (socket.usage.clone(), BufReader::with_capacity(1, socket));
    if socket.fill_buf().await? != [HANDSHAKE_RECORD] {
        return Ok(Connection::new(usage, socket, Transport::Plain));
    }
    let stream = acceptor.accept(socket).await?;
    let transport =
        if stream.get_ref().1.peer_certificates().is_some() { Transport::MutualTls } else { Transport::Tls };
    Ok(Connection::new(usage, stream, transport))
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

/// The connection that a request came over.
#[derive(Clone, Debug)]
pub struct Link {
    pub(crate) transport: Transport,
    pub(crate) usage: Arc<Usage>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Transport {
    Plain,
    Tls,
    MutualTls,
}

trait Io: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

/// An accepted connection, with or without TLS.
pub struct Connection {
    io: Pin<Box<dyn Io>>,
    link: Link,
}

impl Connection {
    fn new(usage: Arc<Usage>, io: impl Io + 'static, transport: Transport) -> Self {
        Self { io: Box::pin(io), link: Link { transport, usage } }
    }
}

impl tonic::transport::server::Connected for Connection {
    type ConnectInfo = Link;

    fn connect_info(&self) -> Link {
        self.link.clone()
    }
}

impl axum::extract::connect_info::Connected<IncomingStream<'_, Incoming>> for Link {
    fn connect_info(stream: IncomingStream<'_, Incoming>) -> Self {
        stream.io().link.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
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
