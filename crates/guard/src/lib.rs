//! Who may connect to a server or a datanode, and what they may call. Internal to metasrv.
//!
//! Every listener is served through a [`Guard`]. It does the TLS handshake, and checks each call and page against the
//! table in `access` before any handler sees it. The default guard demands no credentials.

mod access;
mod check;
mod connections;
mod host;
mod incoming;
mod limits;
mod tokens;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;
use futures::Stream;
use metasrv_net::internal::{File, Identity, Reloading};
use metasrv_net::{Connector, Result, Token};
use tokio::net::TcpListener;
use tonic::service::Routes;

pub use crate::access::Role;
pub use crate::check::{Caller, caller};
use crate::connections::Connections;
pub use crate::incoming::Connection;
use crate::incoming::{Incoming, Link, ServerTls};
use crate::tokens::Tokens;

/// Both sides of a process: how it lets others in, and how it calls them.
#[derive(Clone, Debug, Default)]
pub struct Security {
    pub guard: Guard,
    pub connector: Connector,
}

/// Clones are cheap. Its files are read again when they change.
#[derive(Clone, Debug, Default)]
pub struct Guard {
    tls: Option<Arc<ServerTls>>,
    tokens: Option<Arc<Reloading<Arc<Tokens>>>>,
    /// Accepted besides those in the file.
    issued: Arc<Tokens>,
    host_names: Arc<Vec<String>>,
    connections: Arc<Connections>,
}

impl Guard {
    /// Serves TLS, and with `client_ca` demands client certificates.
    pub fn with_tls(self, cert: &Path, key: &Path, client_ca: Option<&Path>) -> Result<Self> {
        let identity = Identity { cert: File::new("--tls-cert", cert), key: File::new("--tls-key", key) };
        let tls = ServerTls::new(identity, client_ca.map(|path| File::new("--tls-client-ca", path)))?;
        Ok(Self { tls: Some(Arc::new(tls)), ..self })
    }

    /// Demands one of the tokens in a file.
    pub fn with_tokens(self, path: impl Into<PathBuf>) -> Result<Self> {
        let file = File::new("--auth-file", path);
        let tokens = Reloading::new(vec![file.clone()], move || {
            Tokens::parse(&file.read()?).map(Arc::new).map_err(|reason| file.unusable(reason))
        })?;
        Ok(Self { tokens: Some(Arc::new(tokens)), ..self })
    }

    /// Also serves pages under the hosts of these addresses, each `HOST` or `HOST:PORT`.
    pub fn with_host_names<'a>(mut self, addresses: impl IntoIterator<Item = &'a String>) -> Self {
        let names = addresses.into_iter().filter_map(|address| host::name_of(address.as_bytes()));
        Arc::make_mut(&mut self.host_names).extend(names);
        self
    }

    /// Makes up a token that this guard accepts, for the parts of one process to call each other with.
    pub fn issue(&mut self, name: &str, role: Role) -> Token {
        let secret = uuid::Uuid::new_v4().simple().to_string();
        Arc::make_mut(&mut self.issued).add(name, role, &secret);
        Token::new(&secret).expect("a UUID is printable")
    }

    /// The connections and the routes of a gRPC server.
    pub fn grpc(
        &self,
        listener: TcpListener,
        routes: Routes,
    ) -> (impl Stream<Item = io::Result<Connection>> + use<>, Routes) {
        let incoming = Incoming::new(listener, self, |configs| configs.grpc);
        let connections =
            futures::stream::unfold(incoming, |mut incoming| async { Some((Ok(incoming.next().await), incoming)) });
        (connections, routes.into_axum_router().layer(from_fn_with_state(self.clone(), check::call)).into())
    }

    /// Serves pages until `shutdown` ends and the open requests have been answered.
    pub async fn serve_http(
        &self,
        listener: TcpListener,
        routes: Router,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let routes = routes.layer(from_fn_with_state(self.clone(), check::page));
        let incoming = Incoming::new(listener, self, |configs| configs.http);
        let service = routes.into_make_service_with_connect_info::<Link>();
        axum::serve(incoming, service).with_graceful_shutdown(shutdown).await
    }

    fn is_open(&self) -> bool {
        self.tls.is_none() && self.tokens.is_none()
    }
}
