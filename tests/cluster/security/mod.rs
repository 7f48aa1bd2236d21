//! TLS, tokens and roles.

mod access;
mod crowds;
mod leaks;
mod postgres;
mod rolling;
mod tls;
mod tokens;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use metasrv_net::internal::{ClientFiles, File, Identity};
use metasrv_testing::{Issued, PATIENCE};

use crate::harness::{Cluster, Keys};

fn secured(nodes: usize) -> (Cluster, Keys) {
    let keys = Keys::generate();
    (Cluster::builder().nodes(nodes).secured(&keys).start(), keys)
}

/// The whole response to a request over TLS. `head` is the request line without its version, then any headers.
fn https(address: &str, keys: &Keys, identity: Option<&Issued>, head: &[&str]) -> String {
    let file = |path: &str| File::new("a file", path);
    let identity = identity.map(|Issued { cert, key }| Identity { cert: file(cert), key: file(key) });
    let files = ClientFiles { ca: Some(file(&keys.authority.ca)), identity, checks_name: true, identity_settings: "" };
    let (config, name) = (Arc::new(files.config(b"http/1.1").unwrap()), "127.0.0.1".try_into().unwrap());
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut stream = rustls::StreamOwned::new(rustls::ClientConnection::new(config, name).unwrap(), socket);
    let headers: String = head[1..].iter().map(|header| format!("{header}\r\n")).collect();
    stream.write_all(format!("{} HTTP/1.0\r\nHost: {address}\r\n{headers}\r\n", head[0]).as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[track_caller]
fn status(response: &str) -> u16 {
    response.split(' ').nth(1).and_then(|code| code.parse().ok()).unwrap_or_else(|| panic!("not HTTP: {response}"))
}
