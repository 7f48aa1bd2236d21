//! The form in which servers and datanodes give their addresses.

use tonic::codegen::http::uri::Authority;

/// Whether `text` is `HOST:PORT`, with an IPv6 host in brackets, and nothing more.
pub fn is_address(text: &str) -> bool {
    let has_both =
        |authority: Authority| !authority.host().is_empty() && authority.port_u16().is_some_and(|port| port > 0);
    text.len() <= crate::limits::MAX_ADDRESS_BYTES && !text.contains('@') && text.parse().is_ok_and(has_both)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_a_host_and_a_port_alone() {
        for good in ["127.0.0.1:3002", "[::1]:3002", "meta-0.metasrv.svc:3002"] {
            assert!(is_address(good), "{good}");
        }
        for bad in ["", "host", ":3002", "host:0", "host:99999", "http://host:1", "host:1/x", "user@host:1", "a b:1"] {
            assert!(!is_address(bad), "{bad}");
        }
    }
}
