//! Sends one request from the guest to the broker, over mTLS.

use anyhow::Result;
use rustls::AlertDescription;

use crate::guest::container::client::{Client, ClientError};
use crate::guest::container::identity::Identity;
use crate::measure::probe::shared::{HttpOutcome, HttpsRequest};

pub async fn send(request: HttpsRequest) -> Result<HttpOutcome> {
    let identity = request.identity.map(|(cert, key)| Identity { cert, key });
    let client = Client::new(&request.url, &request.ca, identity.as_ref())?;
    let headers: Vec<_> = request
        .headers
        .iter()
        .map(|(name, value)| (name.as_str(), value.as_str()))
        .collect();
    let reply = client
        .send(&request.method, &request.path, &headers, request.body)
        .await;
    Ok(match reply {
        Ok(reply) => {
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
            let headers = reply
                .headers
                .iter()
                .map(|(name, value)| (name.to_string(), text(value.as_bytes())));
            HttpOutcome::Reply {
                status: reply.status,
                headers: headers.collect(),
                body: text(&reply.body),
            }
        }
        Err(ClientError::Tls(rustls::Error::AlertReceived(alert)))
            if is_about_a_certificate(alert) =>
        {
            HttpOutcome::CertificateRefused(format!("{alert:?}"))
        }
        Err(ClientError::Tls(error @ rustls::Error::InvalidCertificate(_))) => {
            HttpOutcome::ServerNotTrusted(error.to_string())
        }
        Err(error) => HttpOutcome::Unreachable(error.to_string()),
    })
}

/// The list includes `DecryptError`, because rustls sends it for a certificate's bad signature.
fn is_about_a_certificate(alert: AlertDescription) -> bool {
    use AlertDescription::*;
    matches!(
        alert,
        BadCertificate
            | UnsupportedCertificate
            | CertificateRevoked
            | CertificateExpired
            | CertificateUnknown
            | CertificateRequired
            | UnknownCA
            | DecryptError
    )
}
