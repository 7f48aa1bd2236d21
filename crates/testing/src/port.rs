//! Ports that no other test takes, in this process or another.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use parking_lot::Mutex;
use tokio::net::TcpSocket;

/// Below the ports that the kernel hands to outgoing connections, one of which could take a stopped server's place.
const PORTS: Range<u16> = 15_000..32_000;

/// Holding the UDP port of the same number is the reservation: it is atomic, and ends with the process.
static RESERVED: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());

/// A free `127.0.0.1:PORT`, reserved for this process, so that a server can stop and start on it at any time.
pub fn free_address() -> String {
    let mut reserved = RESERVED.lock();
    // Processes start far apart, so that one seldom inherits a port that another's clients still call.
    let start = (std::process::id() as usize * 101 + reserved.len()) % PORTS.len();
    for port in PORTS.cycle().skip(start).take(PORTS.len()) {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        if let Ok(reservation) = UdpSocket::bind(address)
            && can_bind(address)
        {
            reserved.push(reservation);
            return address.to_string();
        }
    }
    panic!("no port in {PORTS:?} is free");
}

/// The probe never listens, so a copy of it in a child that is being forked stands in nobody's way.
fn can_bind(address: SocketAddr) -> bool {
    TcpSocket::new_v4().is_ok_and(|probe| probe.set_reuseaddr(true).is_ok() && probe.bind(address).is_ok())
}
