//! Certificates and keys, from PEM files.

use std::sync::Arc;

use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, RootCertStore};

use crate::error::Result;
use crate::file::File;

/// Named for every configuration, because rustls has no default when two providers are linked.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is small and builds with a C compiler alone")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl File {
    pub(crate) fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(self.read()?.as_bytes()).collect();
        match certificates {
            Ok(certificates) if !certificates.is_empty() => Ok(certificates),
            Ok(_) => Err(self.unusable("it holds no certificate. Give a PEM file with a BEGIN CERTIFICATE line")),
            Err(_) => Err(self.unusable("its PEM text is damaged or cut short")),
        }
    }

    /// Its certificates, as authorities.
    pub fn roots(&self) -> Result<RootCertStore> {
        self.roots_of(&self.certificates()?)
    }

    pub(crate) fn roots_of(&self, certificates: &[CertificateDer<'static>]) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        if roots.is_empty() { Err(self.unusable("none of its certificates can be read")) } else { Ok(roots) }
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>> {
        let text = self.read()?;
        if text.contains("ENCRYPTED") {
            return Err(self.unusable("the key has a passphrase. Remove it with: openssl pkey -in FILE -out NEW"));
        }
        PrivateKeyDer::from_pem_slice(text.as_bytes())
            .map_err(|_| self.unusable("it holds no private key. Give a PEM file with a BEGIN PRIVATE KEY line"))
    }
}

/// A certificate chain and its key.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The holder's own certificate comes first.
    pub cert: File,
    /// It has no passphrase.
    pub key: File,
}

impl Identity {
    /// Refuses what every peer would refuse, since a peer cannot name the file.
    pub fn load(&self) -> Result<Arc<SingleCertAndKey>> {
        let (chain, provider) = (self.cert.certificates()?, provider());
        check_usable(&chain[0], &provider).map_err(|error| self.cert.unusable(format!("it {}", fault(&error))))?;
        match CertifiedKey::from_der(chain, self.key.private_key()?, &provider) {
            Ok(certified) => Ok(Arc::new(certified.into())),
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err(self.key.unusable(format!("it is not the key of {}", self.cert)))
            }
            Err(_) => Err(self.key.unusable("the key must be RSA of 2048 bits or more, P-256, P-384 or Ed25519")),
        }
    }
}

fn check_usable(certificate: &CertificateDer<'_>, provider: &CryptoProvider) -> Result<(), CertificateError> {
    use CertificateError::{ExpiredContext, NotValidYetContext};
    let parsed = match ParsedCertificate::try_from(certificate) {
        Ok(parsed) => parsed,
        Err(rustls::Error::InvalidCertificate(error)) => return Err(error),
        Err(_) => return Err(CertificateError::BadEncoding),
    };
    // Dates are checked before an issuer is looked for, so no authority is needed.
    let (nobody, algorithms) = (RootCertStore::empty(), provider.signature_verification_algorithms.all);
    match verify_server_cert_signed_by_trust_anchor(&parsed, &nobody, &[], UnixTime::now(), algorithms) {
        Err(rustls::Error::InvalidCertificate(error @ (ExpiredContext { .. } | NotValidYetContext { .. }))) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

/// What is wrong with a certificate, as the rest of a sentence about it.
pub(crate) fn fault(error: &CertificateError) -> String {
    match error {
        CertificateError::Expired | CertificateError::ExpiredContext { .. } => "has expired. Renew it".into(),
        CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. } => {
            "is not valid yet. Check the clocks".into()
        }
        CertificateError::Other(other) if other.to_string().contains("UnsupportedCertVersion") => {
            "is of X.509 version 1. Issue it again with a subjectAltName".into()
        }
        _ => format!("is not valid: {error}"),
    }
}
