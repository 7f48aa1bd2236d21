//! The names under which a listener without TLS or tokens serves pages.
//!
//! A web page can point its own name at this machine, and then read whatever is served under that name (DNS
//! rebinding). It cannot do so with an IP address, or with a name whose DNS it does not control.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header;
use axum::http::uri::Authority;

/// Whether the request is for an address, `localhost`, or one of `names`. Browsers always send a host.
pub(crate) fn is_known(request: &Request, names: &[String]) -> bool {
    let headers = request.headers().get_all(header::HOST).into_iter().map(|host| host.as_bytes());
    let mut hosts = headers.chain(request.uri().authority().map(|authority| authority.as_str().as_bytes()));
    hosts.all(|host| {
        name_of(host).is_some_and(|name| name == "localhost" || name.parse::<IpAddr>().is_ok() || names.contains(&name))
    })
}

/// The host of `HOST[:PORT]`, in one spelling.
pub(crate) fn name_of(address: &[u8]) -> Option<String> {
    let authority = Authority::try_from(address).ok()?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase())
}
