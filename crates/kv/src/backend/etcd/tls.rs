//! TLS to one etcd member.

use etcd_client::{BalancedChannelBuilder, Channel, Client, ConnectOptions};
use metasrv_net::Tls;
use metasrv_net::internal::speaks_tls;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::transport::channel::Change;
use tonic::transport::{Endpoint, Uri};

use super::members::Reply;
use crate::limits::etcd::{CONNECT_TIMEOUT, PING_INTERVAL, PING_TIMEOUT};

/// Connects through a channel of our own, which rereads the files and says why a handshake failed.
pub(super) async fn connect(address: &str, tls: &Tls, options: ConnectOptions) -> Reply<Client> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT);
    // etcd-client announces the one address, which the channel already has.
    let (updates, _announced) = mpsc::channel(1);
    let channel = OwnChannel(Channel::Tonic(tls.channel(endpoint)), updates);
    Client::connect_with_balanced_channel([address], Some(options), channel).await
}

type Updates = mpsc::Sender<Change<Uri, Endpoint>>;

struct OwnChannel(Channel, Updates);

impl BalancedChannelBuilder for OwnChannel {
    type Error = etcd_client::Error;

    fn balanced_channel(self, _: usize) -> Reply<(Channel, Updates)> {
        Ok((self.0, self.1))
    }
}

/// What is wrong with the TLS settings for a member, if it is up and something is.
pub(super) async fn mistake(address: &str, tls: Option<&Tls>) -> Option<String> {
    let checking = async {
        match tls {
            Some(_) if speaks_plain_http(address).await == Some(true) => {
                Some("it does not speak TLS. Turn TLS on there, or leave out cacert".to_owned())
            }
            Some(tls) => Some(tls.connect(address).await.err()?.downcast_ref::<metasrv_net::Error>()?.to_string()),
            None => speaks_tls(address).await.then(|| "it speaks only TLS. Add ?cacert=FILE to the URL".to_owned()),
        }
    };
    Some(format!("{address}: {}", timeout(CONNECT_TIMEOUT, checking).await.ok()??))
}

/// On a plain port etcd leaves a TLS handshake unanswered, as a frozen member would. Only this tells them apart.
async fn speaks_plain_http(address: &str) -> Option<bool> {
    let (mut socket, mut status) = (TcpStream::connect(address).await.ok()?, [0; 12]);
    socket.write_all(b"GET /version HTTP/1.0\r\n\r\n").await.ok()?;
    socket.read_exact(&mut status).await.ok()?;
    Some(status.ends_with(b" 200"))
}
