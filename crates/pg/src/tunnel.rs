//! Carries one replication connection over TLS.
//!
//! pgwire-replication opens its own socket, and its TLS departs from libpq's: `verify-ca` checks the name, and
//! `require` ignores `sslrootcert`. So it is given a Unix socket in a private folder, behind which is the same TLS as
//! on every other connection.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixListener};
use tokio::task::AbortHandle;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::Error;
use crate::ssl::{Failed, Handshake, NO_TLS};

/// Its length, and the code that PostgreSQL gives it.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
/// It only names the socket's file.
const PORT: u16 = 5432;
const BUFFER_BYTES: usize = 64 << 10;

/// Dropping it closes the connection.
pub(crate) struct Tunnel {
    folder: String,
    relay: AbortHandle,
}

impl Tunnel {
    pub async fn open<E: From<Error>>((host, port): (String, u16), tls: Handshake) -> Result<Self, Failed<E>> {
        let unusable = |reason: String| Failed::Handshake(E::from(Error::tls(reason)));
        let stream = match secure(&host, port, TlsConnector::from(Arc::new(tls.config))).await {
            Ok(stream) => stream.ok_or_else(|| unusable(NO_TLS.into()))?,
            Err(error) => {
                let cause = format!("cannot connect to {host}:{port}: {error}");
                let passing = || Failed::Other(Error::unavailable(cause).into());
                return Err(tls.files.explain(&error).map_or_else(passing, |reason| unusable(reason.to_string())));
            }
        };
        Self::relay(stream).map_err(|error| {
            let cause = format!("replication over TLS needs a socket in the temporary folder: {error}");
            Failed::Handshake(Error::refused(cause, "Set TMPDIR to a short path that the datanode can write to").into())
        })
    }

    /// The folder of the socket, and the port in its name.
    pub fn address(&self) -> (String, u16) {
        (self.folder.clone(), PORT)
    }

    fn relay(mut stream: TlsStream<TcpStream>) -> io::Result<Self> {
        let private = std::fs::Permissions::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("metasrv-").permissions(private).tempdir()?;
        let listener = UnixListener::bind(folder.path().join(format!(".s.PGSQL.{PORT}")))?;
        let path = folder.path().display().to_string();
        let relay = tokio::spawn(async move {
            let (mut local, _) = listener.accept().await?;
            drop((listener, folder));
            tokio::io::copy_bidirectional_with_sizes(&mut local, &mut stream, BUFFER_BYTES, BUFFER_BYTES).await
        });
        Ok(Self { folder: path, relay: relay.abort_handle() })
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.relay.abort();
    }
}

/// `None` if the server does not offer TLS.
async fn secure(host: &str, port: u16, connector: TlsConnector) -> io::Result<Option<TlsStream<TcpStream>>> {
    let mut socket = TcpStream::connect((host, port)).await?;
    socket.set_nodelay(true)?;
    socket.write_all(&SSL_REQUEST).await?;
    if socket.read_u8().await? != b'S' {
        return Ok(None);
    }
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    connector.connect(name, socket).await.map(Some)
}
