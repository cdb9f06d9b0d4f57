//! The instance's certificate authority, which signs the agents' certificates and the jail port's.

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName,
    DnType, DnValue, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::server::{
    ClientHello, NoServerSessionStorage, ResolvesServerCert, WebPkiClientVerifier,
};
use rustls::sign::CertifiedKey;
use rustls::{RootCertStore, ServerConfig};
use time::{Duration, OffsetDateTime};

use super::keys::read_optional;
use crate::host::broker::lock;
use crate::protocol::{Reason, Refusal, http};
use crate::util::{crypto, files, progress};

const LEAF_LIFE: Duration = Duration::hours(24);
const CA_LIFE: Duration = Duration::days(3650);
/// Certificates that the guest verifies are backdated by this much, because the guest's clock stops
/// while the host sleeps.
const GUEST_CLOCK_SLACK: Duration = Duration::hours(24);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
}

/// The common name and public key of a CSR whose signature is valid. The CSR's other names and its
/// extensions are never copied.
pub struct VerifiedCsr {
    pub name: String,
    key: rcgen::PublicKey,
}

/// The name and expiry of a verified client certificate.
pub struct Peer {
    pub name: String,
    /// Unix seconds.
    pub expires: i64,
}

impl Authority {
    pub fn open(state: &Path) -> Result<Self> {
        let (cert_path, key_path) = (state.join("ca.crt"), state.join("ca.key"));
        let cert = match read_optional(&cert_path)? {
            Some(cert) => cert,
            None => {
                // Write the certificate last, so that a crash never leaves a certificate without
                // its key.
                let (key, cert) = new_root()?;
                files::write_synced(&key_path, key.as_bytes())?;
                files::write_synced(&cert_path, cert.as_bytes())?;
                cert
            }
        };
        let load = || -> Result<Self> {
            let key = KeyPair::from_pem(&std::fs::read_to_string(&key_path)?)?;
            let certificate = CertificateDer::from_pem_slice(cert.as_bytes())?;
            let (_, parsed) = x509_parser::parse_x509_certificate(&certificate)?;
            ensure!(
                parsed.public_key().raw == key.subject_public_key_info(),
                "the key does not match the certificate"
            );
            Ok(Self {
                issuer: Issuer::from_ca_cert_der(&certificate, key)?,
                certificate,
            })
        };
        load().with_context(|| {
            let (cert, key) = (cert_path.display(), key_path.display());
            format!(
                "cannot use {cert} with {key} (remove both for a new CA; every agent must then enrol again)"
            )
        })
    }

    /// Signs a client certificate for the CSR's key, and returns it as PEM. The certificate names
    /// `agent`, whatever name the CSR has.
    pub fn issue(&self, agent: &str, csr: &VerifiedCsr) -> Result<String, Refusal> {
        let mut params = template(agent, Duration::minutes(1), LEAF_LIFE);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        match params.signed_by(&csr.key, &self.issuer) {
            Ok(certificate) => Ok(certificate.pem()),
            Err(error) => {
                Err(Reason::Internal.because(format!("cannot sign the certificate: {error}")))
            }
        }
    }

    pub fn server_config(self: &Arc<Self>, aliases: &[String]) -> Result<Arc<ServerConfig>> {
        let mut names = vec!["127.0.0.1".to_owned()];
        names.extend_from_slice(aliases);
        let current = Mutex::new(self.serving_leaf(&names)?);
        let mut roots = RootCertStore::empty();
        roots.add(self.certificate.clone())?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), http::crypto());
        let mut config = ServerConfig::builder_with_provider(http::crypto())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.allow_unauthenticated().build()?)
            .with_cert_resolver(Arc::new(RotatingCert {
                authority: self.clone(),
                names,
                current,
            }));
        // Disable TLS session resumption, because a resumed session would keep its original client
        // certificate.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }

    fn serving_leaf(&self, names: &[String]) -> Result<ServingLeaf> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let mut params = template("lever-broker", GUEST_CLOCK_SLACK, LEAF_LIFE);
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
        let key = rustls::crypto::ring::sign::any_ecdsa_type(
            &PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        )?;
        Ok(ServingLeaf {
            key: Arc::new(CertifiedKey::new(chain, key)),
            issued: OffsetDateTime::now_utc(),
        })
    }
}

impl VerifiedCsr {
    pub fn parse(csr: &str) -> Result<Self, Refusal> {
        let request = CertificateSigningRequestParams::from_pem(csr).map_err(|error| {
            Reason::BadCsr.because(format!("csr is not a signed request in PEM: {error}"))
        })?;
        let key = request.public_key;
        if *key.algorithm() != rcgen::PKCS_ECDSA_P256_SHA256 || key.der_bytes().len() != 65 {
            return Err(Reason::BadCsr
                .because("the CSR must be for an ECDSA P-256 key, signed with SHA-256"));
        }
        let name = match request.params.distinguished_name.get(&DnType::CommonName) {
            Some(DnValue::Utf8String(name)) => name.as_str(),
            Some(DnValue::PrintableString(name)) => name.as_str(),
            _ => "",
        };
        Ok(Self {
            name: name.to_owned(),
            key,
        })
    }
}

impl Peer {
    pub fn read(certificate: &CertificateDer) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let name = parsed
            .subject()
            .iter_common_name()
            .next()?
            .as_str()
            .ok()?
            .to_owned();
        Some(Self {
            name,
            expires: parsed.validity().not_after.timestamp(),
        })
    }
}

struct ServingLeaf {
    key: Arc<CertifiedKey>,
    issued: OffsetDateTime,
}

/// Reissues the server certificate at the first handshake after half of its lifetime. A timer would
/// be late, because timers stop while the host sleeps.
struct RotatingCert {
    authority: Arc<Authority>,
    names: Vec<String>,
    current: Mutex<ServingLeaf>,
}

impl RotatingCert {
    fn leaf_at(&self, now: OffsetDateTime) -> Arc<CertifiedKey> {
        let mut current = lock(&self.current);
        if (now - current.issued).abs() > LEAF_LIFE / 2 {
            match self.authority.serving_leaf(&self.names) {
                Ok(leaf) => *current = leaf,
                Err(error) => progress::warn(format_args!(
                    "cannot renew the serving certificate: {error:#}"
                )),
            }
        }
        current.key.clone()
    }
}

impl ResolvesServerCert for RotatingCert {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.leaf_at(OffsetDateTime::now_utc()))
    }
}

impl std::fmt::Debug for RotatingCert {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Rotating")
            .field("names", &self.names)
            .finish_non_exhaustive()
    }
}

/// Creates a CA, and returns its key and its certificate as PEM.
fn new_root() -> Result<(String, String)> {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let mut params = template("lever-ca", GUEST_CLOCK_SLACK * 30, CA_LIFE);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok((key.serialize_pem(), params.self_signed(&key)?.pem()))
}

fn template(name: &str, backdate: Duration, life: Duration) -> CertificateParams {
    let now = OffsetDateTime::now_utc();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(crypto::random_hex::<9>().into_bytes().into());
    params.not_before = now - backdate;
    params.not_after = now + life;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.use_authority_key_identifier_extension = true;
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_serving_leaf_is_replaced_after_half_its_life() {
        let state = tempfile::tempdir().unwrap();
        let authority = Arc::new(Authority::open(state.path()).unwrap());
        let names = vec!["127.0.0.1".to_owned()];
        let current = Mutex::new(authority.serving_leaf(&names).unwrap());
        let rotating = RotatingCert {
            authority,
            names,
            current,
        };
        let after = |hours| {
            rotating
                .leaf_at(OffsetDateTime::now_utc() + Duration::hours(hours))
                .cert
                .clone()
        };
        let first = after(0);
        assert_eq!(after(11), first);
        assert_ne!(after(13), first);
    }
}
