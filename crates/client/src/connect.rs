//! Addresses, channels and back-off, for servers and datanodes alike.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tonic::transport::{Endpoint, Uri};

use crate::error::{Error, Result};
use crate::limits::{CONNECT_TIMEOUT, EAGER_ATTEMPTS, EAGER_BACKOFF, MAX_BACKOFF, MIN_BACKOFF};

/// `HOST:PORT`, without the `http://` that people often write.
pub(crate) fn normalize(address: &str) -> &str {
    let address = address.trim();
    address.strip_prefix("http://").unwrap_or(address).trim_end_matches('/')
}

/// An endpoint that breaks its connection when the peer stops answering pings during a call.
pub(crate) fn endpoint(address: &str, ping_interval: Duration, ping_timeout: Duration) -> Result<Endpoint> {
    let invalid = |reason: &str| Error::InvalidAddress {
        address: address.rsplit('@').next().unwrap_or_default().to_owned(),
        reason: reason.to_owned(),
    };
    if address.contains('@') {
        return Err(invalid("write HOST:PORT, without a user or password"));
    }
    let uri = format!("http://{address}").parse::<Uri>().ok();
    let uri = uri.filter(|uri| uri.port().is_some() && uri.host() != Some("") && !address.contains(['/', '?', '#']));
    Ok(Endpoint::from(uri.ok_or_else(|| invalid("write HOST:PORT, such as 127.0.0.1:3002"))?)
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(ping_interval)
        .keep_alive_timeout(ping_timeout))
}

/// Jittered pauses: short for as long as an election takes, and longer after that.
pub(crate) struct Backoff(Box<dyn Iterator<Item = Duration> + Send + Sync>);

impl Backoff {
    pub(crate) fn new() -> Self {
        let between = |min, max| ExponentialBuilder::new().with_min_delay(min).with_max_delay(max).with_jitter();
        let eager = between(MIN_BACKOFF, EAGER_BACKOFF).with_max_times(EAGER_ATTEMPTS).build();
        Self(Box::new(eager.chain(between(EAGER_BACKOFF, MAX_BACKOFF).without_max_times().build())))
    }

    pub(crate) async fn pause(&mut self) {
        tokio::time::sleep(self.0.next().unwrap_or(MAX_BACKOFF)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(address: &str) -> Result<Endpoint> {
        endpoint(normalize(address), MAX_BACKOFF, MAX_BACKOFF)
    }

    #[test]
    fn addresses_are_host_and_port() {
        for address in ["db:1", " http://127.0.0.1:3002/ ", "[::1]:3002"] {
            assert!(check(address).is_ok(), "{address}");
        }
        for address in ["", "db", ":1", "db:99999", "https://db:1", "db:1/path", "a b:1"] {
            assert!(check(address).is_err(), "{address}");
        }
    }

    #[test]
    fn a_refused_address_does_not_show_its_password() {
        let error = check("app:hunter2@db:1").unwrap_err();
        assert!(!format!("{error} {error:?}").contains("hunter2"));
    }
}
