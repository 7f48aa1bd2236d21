//! The one way in which gRPC connections to servers and datanodes are made.

use std::error::Error as _;
use std::net::IpAddr;

use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, lookup_host};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Endpoint, Uri};
use tonic::{Code, Request, Status};
use tower::BoxError;

use crate::error::Error;
use crate::tls::Tls;
use crate::token::Token;

/// A gRPC channel whose calls carry a [`Connector`]'s token.
pub type Channel = InterceptedService<tonic::transport::Channel, Bearer>;

/// What a caller shows and whom it trusts. The default connects in plain text, with no token. Clones are cheap.
///
/// With a token and no TLS, it connects only to this machine, unless it is [`insecure`](Self::insecure).
#[derive(Clone, Debug, Default)]
pub struct Connector {
    tls: Option<Tls>,
    token: Option<Token>,
    relays_tokens: bool,
    is_insecure: bool,
}

impl Connector {
    /// Connects over TLS.
    #[must_use]
    pub fn with_tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Presents this token with every call, or with `None` no token.
    #[must_use]
    pub fn with_token(self, token: impl Into<Option<Token>>) -> Self {
        Self { token: token.into(), ..self }
    }

    /// Whether the token may go to other machines in clear text, for a network that is trusted.
    #[must_use]
    pub fn insecure(self, is_insecure: bool) -> Self {
        Self { is_insecure, ..self }
    }

    /// For calls that bring their callers' tokens, which get the care that this connector's own had.
    #[doc(hidden)]
    #[must_use]
    pub fn for_relay(self) -> Self {
        Self { relays_tokens: self.token.is_some(), token: None, ..self }
    }

    /// A channel that connects at first use. The endpoint is `http://HOST:PORT`, with or without TLS.
    pub fn channel(&self, endpoint: Endpoint) -> Channel {
        let channel = match &self.tls {
            Some(tls) => tls.channel(endpoint),
            None if (self.token.is_some() || self.relays_tokens) && !self.is_insecure => {
                endpoint.connect_with_connector_lazy(tower::service_fn(connect_on_loopback))
            }
            None => endpoint.connect_lazy(),
        };
        InterceptedService::new(channel, Bearer(self.token.clone()))
    }
}

/// Judges a name by the addresses that it has now, and connects to those very addresses.
async fn connect_on_loopback(uri: Uri) -> Result<TokioIo<TcpStream>, BoxError> {
    let authority = uri.authority().map(ToString::to_string).unwrap_or_default();
    let is_local = |ip: IpAddr| ip.is_loopback() || ip.is_unspecified();
    let local: Vec<_> = lookup_host(authority).await?.filter(|found| is_local(found.ip().to_canonical())).collect();
    if local.is_empty() {
        return Err(Error::ClearText.into());
    }
    let socket = TcpStream::connect(&local[..]).await?;
    socket.set_nodelay(true)?;
    Ok(TokioIo::new(socket))
}

/// Adds the token to each call that has no `authorization` of its own.
#[derive(Clone, Debug)]
pub struct Bearer(Option<Token>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = self.0.as_ref().filter(|_| !request.metadata().contains_key("authorization")) {
            request.metadata_mut().insert("authorization", token.header());
        }
        Ok(request)
    }
}

/// Whether a call failed because one end does not accept the other's token or TLS. It then had no effect, and a repeat
/// fails alike until someone changes a setting.
pub fn is_denial(status: &Status) -> bool {
    matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied)
        || std::iter::successors(status.source(), |&cause| cause.source()).any(|cause| cause.is::<Error>())
}
