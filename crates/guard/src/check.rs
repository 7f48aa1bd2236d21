//! Admits or refuses one call or page, and tells its handler who asked.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{AppendHeaders, IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::BodyExt;
use metasrv_net::Token;
use metasrv_proto::status::Reason;

use crate::access::{Access, Role};
use crate::incoming::{Link, Transport};
use crate::tokens::Holder;
use crate::{Guard, host};

tokio::task_local! {
    static CALLER: Caller;
}

/// Who made the request that this task is handling. `None` if no token is demanded, and on a task that it spawned.
pub fn caller() -> Option<Caller> {
    CALLER.try_with(Caller::clone).ok()
}

/// The holder of an accepted token.
#[derive(Clone)]
pub struct Caller {
    holder: Holder,
    secret: Arc<str>,
}

impl Caller {
    pub fn name(&self) -> &str {
        &self.holder.name
    }

    /// For asking another server on the caller's behalf.
    pub fn token(&self) -> Option<Token> {
        Token::new(&self.secret).ok()
    }
}

enum Denial {
    PlainText,
    NoCertificate,
    NoToken,
    UnknownToken,
    WrongRole(Holder, Role),
}

impl Denial {
    fn message(&self, what: &str) -> String {
        match self {
            Self::PlainText => "this port speaks only TLS. Set --tls-ca, or use https".into(),
            Self::NoCertificate => format!("{what} needs a client certificate"),
            Self::NoToken => {
                "a token is needed. Set --token-file or METASRV_TOKEN, or send it as a bearer token".into()
            }
            Self::UnknownToken => "the token is not in its --auth-file. Check --token-file or METASRV_TOKEN".into(),
            Self::WrongRole(Holder { name, role }, needed) => {
                format!("the token of {name} has the role {role}, and {what} needs the role {needed}")
            }
        }
    }
}

pub(crate) async fn call(
    State(guard): State<Guard>,
    Extension(link): Extension<Link>,
    request: Request,
    next: Next,
) -> Response {
    let path = request.uri().path();
    let access = Access::of_method(path);
    let status = match guard.admit(access.unwrap_or(Access::AnyRole), link.transport, request.headers()) {
        Ok(Some(_)) if access.is_none() => Reason::Unsupported.status("no role may call this method"),
        Ok(caller) => {
            if guard.is_open() || access != Some(Access::Anyone) {
                link.usage.trust();
            }
            return run(caller, &link, request, next).await;
        }
        Err(denial @ Denial::WrongRole(..)) => Reason::WrongRole.status(denial.message(&path[1..])),
        Err(denial) => Reason::Unauthenticated.status(denial.message("this call")),
    };
    tracing::debug!(path, "refused a call: {}", status.message());
    status.into_http()
}

pub(crate) async fn page(
    State(guard): State<Guard>,
    ConnectInfo(link): ConnectInfo<Link>,
    request: Request,
    next: Next,
) -> Response {
    let access = Access::of_page(request.method(), request.uri().path());
    // A page of another site has no token, and its name is not in the certificate.
    if guard.is_open() && access != Access::Anyone && !host::is_known(&request, &guard.host_names) {
        let message =
            "this host name is not known here. Use an IP address or localhost, or give the name to --http-host\n";
        return (StatusCode::FORBIDDEN, message).into_response();
    }
    let denial = match guard.admit(access, link.transport, request.headers()) {
        Ok(caller) => return run(caller, &link, request, next).await,
        Err(denial) => denial,
    };
    let message = denial.message("this request") + "\n";
    match denial {
        Denial::PlainText => (StatusCode::BAD_REQUEST, message).into_response(),
        Denial::NoCertificate | Denial::WrongRole(..) => (StatusCode::FORBIDDEN, message).into_response(),
        Denial::NoToken | Denial::UnknownToken => {
            // Basic makes a browser ask for the token, as a password.
            let schemes = ["Basic realm=\"metasrv\"", "Bearer realm=\"metasrv\""];
            let challenges = AppendHeaders(schemes.map(|scheme| (header::WWW_AUTHENTICATE, scheme)));
            (StatusCode::UNAUTHORIZED, challenges, message).into_response()
        }
    }
}

async fn run(caller: Option<Caller>, link: &Link, request: Request, next: Next) -> Response {
    let busy = link.usage.begin();
    let response = match caller {
        Some(caller) => CALLER.scope(caller, next.run(request)).await,
        None => next.run(request).await,
    };
    // A stream is under way until its body is dropped, and this closure with it.
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _busy = &busy;
            error
        }))
    })
}

impl Guard {
    fn admit(&self, access: Access, transport: Transport, headers: &HeaderMap) -> Result<Option<Caller>, Denial> {
        match (&self.tls, transport) {
            (Some(_), Transport::Plain) => return Err(Denial::PlainText),
            (Some(tls), Transport::Tls) if tls.is_mutual && access != Access::Anyone => {
                return Err(Denial::NoCertificate);
            }
            _ => {}
        }
        let Some(tokens) = self.tokens.as_ref().filter(|_| access != Access::Anyone) else { return Ok(None) };
        let secret = presented(headers).ok_or(Denial::NoToken)?;
        // The file is read again before a token is refused, so that a token works as soon as it has been added.
        let holder = tokens.get().find(&secret).or_else(|| self.issued.find(&secret));
        let holder = holder.or_else(|| tokens.latest().find(&secret)).ok_or(Denial::UnknownToken)?;
        if !access.admits(holder.role) {
            return Err(Denial::WrongRole(holder, access.needs()));
        }
        Ok(Some(Caller { holder, secret }))
    }
}

/// A bearer token, or the password of a Basic login.
fn presented(headers: &HeaderMap) -> Option<Arc<str>> {
    let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        Some(value.trim().into())
    } else if scheme.eq_ignore_ascii_case("basic") {
        let login = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
        Some(login.split_once(':')?.1.trim().into())
    } else {
        None
    }
}
