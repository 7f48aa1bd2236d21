//! A certificate authority, and the PEM files that it issues.

use std::os::unix::fs::PermissionsExt;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, date_time_ymd,
};
use tempfile::TempDir;

/// Its files are removed when it is dropped.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
    /// The path of its own certificate.
    pub ca: String,
}

/// The paths of a certificate, for a server and a client alike, and of its key.
#[derive(Clone, Debug)]
pub struct Issued {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = named(name, &["127.0.0.1"]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, new_key()).expect("an authority can be made");
        let folder = TempDir::with_prefix("metasrv-pki-").expect("a temporary folder can be made");
        let mut authority = Self { issuer, folder, ca: String::new() };
        authority.ca = authority.write("ca.pem", &authority.issuer.pem());
        authority
    }

    /// A certificate for 127.0.0.1, with `name` as its common name. Issuing a name again replaces its files.
    pub fn issue(&self, name: &str) -> Issued {
        self.issue_for(name, "127.0.0.1")
    }

    pub fn issue_for(&self, name: &str, host: &str) -> Issued {
        self.sign(name, named(name, &[host]))
    }

    pub fn issue_expired(&self, name: &str) -> Issued {
        let mut params = named(name, &["127.0.0.1"]);
        params.not_after = date_time_ymd(2001, 1, 1);
        self.sign(name, params)
    }

    /// Its own certificate and key, as `openssl req -x509` makes them.
    pub fn itself(&self) -> Issued {
        Issued { cert: self.ca.clone(), key: self.write("ca.key", &self.issuer.key().serialize_pem()) }
    }

    fn sign(&self, name: &str, mut params: CertificateParams) -> Issued {
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = new_key();
        let cert = params.signed_by(&key, &self.issuer).expect("a certificate can be signed");
        Issued {
            cert: self.write(&format!("{name}.pem"), &cert.pem()),
            key: self.write(&format!("{name}.key"), &key.serialize_pem()),
        }
    }

    fn write(&self, name: &str, text: &str) -> String {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text).expect("a temporary file can be written");
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).expect("a file can be made private");
        path.display().to_string()
    }
}

fn named(name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<String> = hosts.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(hosts).expect("the hosts are valid");
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn new_key() -> KeyPair {
    KeyPair::generate().expect("a key can be made")
}
