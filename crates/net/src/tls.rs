//! The client's side of TLS, and what a failed handshake means to the person who set it up.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError, ClientConfig};
use tokio::io::AsyncBufReadExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{Channel, Endpoint, Uri};
use tower::BoxError;

use crate::error::{Error, Result};
use crate::file::{File, Reloading};
use crate::limits::GREETING_WAIT;
use crate::pem::{Identity, fault, provider};
use crate::verify::Verifier;

const HTTP2: &[u8] = b"h2";

/// The PEM files of a [`Tls`]. Errors name each by its flag in the `metasrv` command.
#[derive(Clone, Debug)]
#[must_use]
pub struct TlsOptions {
    files: ClientFiles,
    server_name: Option<String>,
}

impl TlsOptions {
    /// Trusts the servers whose certificates were signed by an authority in this file.
    pub fn new(ca: impl Into<PathBuf>) -> Self {
        let ca = Some(File::new("--tls-ca", ca));
        let files =
            ClientFiles { ca, identity: None, checks_name: true, identity_settings: "--tls-cert and --tls-key" };
        Self { files, server_name: None }
    }

    /// Shows this certificate to the servers that ask for one.
    pub fn identity(mut self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.files.identity = Some(Identity { cert: File::new("--tls-cert", cert), key: File::new("--tls-key", key) });
        self
    }

    /// Expects this name in every server's certificate, in place of the host of its address.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.server_name = Some(name.into());
        self
    }

    /// Reads and checks the files.
    pub fn load(self) -> Result<Tls> {
        let invalid =
            |_| Error::Invalid { what: "--tls-server-name", reason: "write a host name, with no port".into() };
        let server_name = self.server_name.map(ServerName::try_from).transpose().map_err(invalid)?;
        Ok(Tls { server_name, ..self.files.for_grpc()? })
    }
}

/// How to make TLS connections. Clones are cheap. Each new connection uses the files as they are then.
#[derive(Clone, Debug)]
pub struct Tls {
    files: Arc<ClientFiles>,
    config: Arc<Reloading<Arc<ClientConfig>>>,
    server_name: Option<ServerName<'static>>,
}

impl Tls {
    /// A channel that connects at first use.
    #[doc(hidden)]
    pub fn channel(&self, endpoint: Endpoint) -> Channel {
        let authority = endpoint.uri().authority().map(ToString::to_string).unwrap_or_default();
        // The endpoint stays `http`, or tonic would add TLS of its own. Only the requests say `https`.
        let endpoint = match format!("https://{authority}").parse() {
            Ok(origin) => endpoint.origin(origin),
            Err(_) => endpoint,
        };
        let tls = self.clone();
        endpoint.connect_with_connector_lazy(tower::service_fn(move |_: Uri| {
            let (tls, authority) = (tls.clone(), authority.clone());
            async move { tls.connect(&authority).await.map(TokioIo::new) }
        }))
    }

    /// Connects to the gRPC server at `HOST:PORT`. A failure that will not pass is an [`Error`].
    #[doc(hidden)]
    pub async fn connect(&self, address: &str) -> Result<TlsStream<TcpStream>, BoxError> {
        let name = self.server_name.clone().map_or_else(|| host_name(address), Ok)?;
        let connecting = async {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            let mut stream = TlsConnector::from(self.config.latest()).connect(name, socket).await?;
            // In TLS 1.3 a refusal of our certificate comes after the handshake, and HTTP/2 would lose its reason.
            if let Ok(Err(error)) = tokio::time::timeout(GREETING_WAIT, stream.fill_buf()).await {
                return Err(error);
            }
            Ok::<_, io::Error>(stream)
        };
        connecting.await.map_err(|error| self.files.explain(&error).map_or_else(|| error.into(), BoxError::from))
    }
}

/// What a client trusts and shows.
#[derive(Clone, Debug)]
pub struct ClientFiles {
    /// Without it, any certificate is believed.
    pub ca: Option<File>,
    /// Shown to servers that ask.
    pub identity: Option<Identity>,
    /// Whether a certificate must be for the host that is connected to.
    pub checks_name: bool,
    /// What to set when a server wants a certificate.
    pub identity_settings: &'static str,
}

impl ClientFiles {
    /// Reads the files, and again whenever they change.
    pub fn for_grpc(self) -> Result<Tls> {
        let identity = self.identity.iter().flat_map(|identity| [&identity.cert, &identity.key]);
        let watched = self.ca.iter().chain(identity).cloned().collect();
        let (source, files) = (self.clone(), Arc::new(self));
        let config = Reloading::new(watched, move || source.config(HTTP2).map(Arc::new))?;
        Ok(Tls { files, config: Arc::new(config), server_name: None })
    }

    /// Reads the files. `protocol` is the name to offer by ALPN.
    pub fn config(&self, protocol: &[u8]) -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring supports the default versions")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier::new(self.ca.as_ref(), self.checks_name)?));
        let mut config = match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.load()?),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.to_vec()];
        Ok(config)
    }

    /// What to mend, if TLS itself failed and not the network under it.
    pub fn explain(&self, error: &io::Error) -> Option<Error> {
        use AlertDescription as Alert;
        use CertificateError::{BadSignature, UnknownIssuer};
        use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};

        let reason = match (tls_error(error)?, &self.ca, &self.identity) {
            (InvalidCertificate(UnknownIssuer | BadSignature), Some(ca), _) => {
                format!("its certificate was not signed by an authority in {ca}")
            }
            (InvalidCertificate(error), ..) => format!("its certificate {}", fault(error)),
            (InvalidMessage(_), Some(ca), _) => {
                format!("it does not speak TLS. Turn TLS on there, or leave out {}", ca.setting)
            }
            (AlertReceived(Alert::CertificateRequired | Alert::BadCertificate), _, None) => {
                format!("it demands a client certificate. Set {}", self.identity_settings)
            }
            (
                AlertReceived(
                    alert @ (Alert::BadCertificate
                    | Alert::CertificateExpired
                    | Alert::CertificateRequired
                    | Alert::CertificateUnknown
                    | Alert::DecryptError
                    | Alert::UnknownCA
                    | Alert::UnsupportedCertificate),
                ),
                _,
                Some(Identity { cert, .. }),
            ) => format!(
                "it refused {cert} ({alert:?}), which must be in date, allow clientAuth, and be signed by an \
                 authority that it trusts"
            ),
            (AlertReceived(Alert::NoApplicationProtocol), ..) => "it serves another protocol. Check the port".into(),
            (AlertReceived(Alert::InternalError | Alert::UserCanceled), ..) => return None,
            (error, ..) => format!("the TLS handshake failed: {error}"),
        };
        Some(Error::Handshake { reason })
    }
}

/// Whether the server at `HOST:PORT` answers a TLS handshake. Nothing else is sent.
pub async fn speaks_tls(address: &str) -> bool {
    let anyone = ClientFiles { ca: None, identity: None, checks_name: false, identity_settings: "" };
    let (Ok(config), Ok(name)) = (anyone.config(HTTP2), host_name(address)) else { return false };
    let Ok(socket) = TcpStream::connect(address).await else { return false };
    match TlsConnector::from(Arc::new(config)).connect(name, socket).await {
        Ok(_) => true,
        Err(error) => tls_error(&error).is_some_and(|error| !matches!(error, rustls::Error::InvalidMessage(_))),
    }
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

fn host_name(address: &str) -> Result<ServerName<'static>> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    let invalid = |_| Error::Handshake { reason: format!("no certificate can be for the host {host:?}") };
    ServerName::try_from(host.to_owned()).map_err(invalid)
}
