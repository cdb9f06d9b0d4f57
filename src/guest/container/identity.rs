//! An agent's key and certificate.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use crate::util::files;

/// The key and the certificate share one file, so that a reader never sees a new certificate with
/// an old key.
const FILE: &str = "identity.json";
const VERSION: u32 = 1;

/// A new P-256 key, and a certificate signing request (CSR) for that key.
pub struct SigningRequest {
    /// The CSR, as PEM.
    pub csr: String,
    key: String,
}

/// A certificate and its key, both in PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub cert: String,
    pub key: String,
}

/// The fields of a certificate that an agent uses.
pub struct CertificateInfo {
    pub name: String,
    pub serial: String,
    /// The midpoint of the certificate's validity period.
    pub half_life: jiff::Timestamp,
    pub life: std::time::Duration,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    identity: Identity,
}

impl SigningRequest {
    pub fn new(name: &str) -> Result<Self> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
            .context("cannot generate a key")?;
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, name);
        Ok(Self {
            csr: params.serialize_request(&key)?.pem()?,
            key: key.serialize_pem(),
        })
    }

    /// Joins the key with the certificate that the broker issued for it.
    pub fn into_identity(self, cert: String) -> Identity {
        Identity {
            cert,
            key: self.key,
        }
    }
}

impl Identity {
    /// Returns `None` if the directory has no saved identity.
    pub fn load(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(FILE);
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let stored: Stored = serde_json::from_slice(&bytes).with_context(|| {
            format!(
                "{} is damaged; remove it, and enrol with a new ticket",
                path.display()
            )
        })?;
        ensure!(
            stored.version == VERSION,
            "{} was written by another version of lever-agent",
            path.display()
        );
        Ok(Some(stored.identity))
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        files::private_dir(dir)?;
        let stored = Stored {
            version: VERSION,
            identity: self.clone(),
        };
        files::write_synced(&dir.join(FILE), &serde_json::to_vec(&stored)?)
    }

    pub fn certificate_info(&self) -> Result<CertificateInfo> {
        let der = CertificateDer::from_pem_slice(self.cert.as_bytes())
            .context("the certificate is not PEM")?;
        let (_, cert) =
            x509_parser::parse_x509_certificate(&der).context("the certificate is damaged")?;
        let name = cert
            .subject()
            .iter_common_name()
            .next()
            .and_then(|name| name.as_str().ok());
        let (start, end) = (
            cert.validity().not_before.timestamp(),
            cert.validity().not_after.timestamp(),
        );
        Ok(CertificateInfo {
            name: name.unwrap_or_default().to_owned(),
            serial: hex::encode(cert.raw_serial()),
            half_life: jiff::Timestamp::from_second(start.midpoint(end))?,
            life: std::time::Duration::from_secs(end.abs_diff(start)),
        })
    }
}
