//! The one way in which gRPC connections to servers and datanodes are made.

use std::error::Error as _;

use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status};

use crate::error::Error;
use crate::tls::Tls;
use crate::token::Token;

/// A gRPC channel whose calls carry a [`Connector`]'s token.
pub type Channel = InterceptedService<tonic::transport::Channel, Bearer>;

/// What a caller shows and whom it trusts. The default connects in plain text, with no token. Clones are cheap.
#[derive(Clone, Debug, Default)]
pub struct Connector {
    tls: Option<Tls>,
    token: Option<Token>,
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

    /// A channel that connects at first use. The endpoint is `http://HOST:PORT`, with or without TLS.
    pub fn channel(&self, endpoint: Endpoint) -> Channel {
        let channel = match &self.tls {
            Some(tls) => tls.channel(endpoint),
            None => endpoint.connect_lazy(),
        };
        InterceptedService::new(channel, Bearer(self.token.clone()))
    }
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
