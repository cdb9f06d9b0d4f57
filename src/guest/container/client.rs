//! A client for the broker's jail port. Each client has one certificate, and reuses its
//! connections.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{CertificateError, ClientConfig, RootCertStore};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::identity::Identity;
use crate::protocol::http::Body;
use crate::protocol::pool::Pool;
use crate::protocol::relayed::Relayed;
use crate::protocol::{Refusal, http};

const CONNECT: Duration = Duration::from_secs(10);
const EXCHANGE: Duration = Duration::from_secs(60);
/// How long an idle connection is reused. The broker closes idle connections after five minutes.
const IDLE: Duration = Duration::from_secs(120);
const MAX_REPLY: usize = 16 << 20;

#[derive(Clone)]
pub struct Client {
    host: String,
    port: u16,
    authority: HeaderValue,
    name: ServerName<'static>,
    tls: TlsConnector,
    pool: Pool,
    reuses_after_refusal: bool,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot connect to the broker ({0}); check that it is running")]
    Connect(io::Error),
    /// One side refused the other's certificate.
    #[error("TLS with the broker was refused: {0}")]
    Tls(rustls::Error),
    #[error(
        "this machine's clock says {0:.0}, which is outside the life of the broker's certificate; on the host, `lever apply` sets it"
    )]
    Clock(jiff::Timestamp),
    #[error("the exchange with the broker broke off: {0}")]
    Interrupted(String),
    #[error("the request cannot be sent: {0}")]
    BadRequest(hyper::http::Error),
}

impl Client {
    /// Creates a client that trusts only `ca` (PEM), and presents `identity` if one is given.
    pub fn new(broker_url: &str, ca: &str, identity: Option<&Identity>) -> Result<Self> {
        let url: Uri = broker_url
            .parse()
            .with_context(|| format!("{broker_url:?} is not a URL"))?;
        ensure!(
            url.scheme_str() == Some("https"),
            "the broker's URL must start with https://"
        );
        let authority = url.authority().context("the broker's URL has no host")?;
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let mut roots = RootCertStore::empty();
        roots.add(
            CertificateDer::from_pem_slice(ca.as_bytes()).context("the broker's CA is not PEM")?,
        )?;
        let builder = ClientConfig::builder_with_provider(http::crypto())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let config = match identity {
            None => builder.with_no_client_auth(),
            Some(Identity { cert, key }) => builder.with_client_auth_cert(
                vec![
                    CertificateDer::from_pem_slice(cert.as_bytes())
                        .context("the certificate is not PEM")?,
                ],
                PrivateKeyDer::from_pem_slice(key.as_bytes()).context("the key is not PEM")?,
            )?,
        };
        Ok(Self {
            name: ServerName::try_from(host.clone())?,
            host,
            port: authority.port_u16().unwrap_or(443),
            authority: authority.as_str().parse()?,
            tls: Arc::new(config).into(),
            pool: Pool::new(IDLE),
            reuses_after_refusal: false,
        })
    }

    /// Use this only for requests whose whole body the broker reads before it refuses them.
    pub fn reusing_connections_after_refusals(mut self) -> Self {
        self.reuses_after_refusal = true;
        self
    }

    /// Sends a request and reads the whole reply, with a timeout of one minute. A refusal is
    /// returned as a reply, not as an error.
    pub async fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> Result<Reply, ClientError> {
        let request = Request::builder().method(method).uri(path);
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        });
        let request = request
            .body(http::full(body))
            .map_err(ClientError::BadRequest)?;
        let exchange = async {
            let (head, body) = self.open(request).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY).boxed_unsync();
            let body = body.collect().await.map_err(|error| classify(&*error))?;
            Ok(Reply {
                status: head.status.as_u16(),
                headers: head.headers,
                body: body.to_bytes(),
            })
        };
        timeout(EXCHANGE, exchange)
            .await
            .map_err(|_| ClientError::Interrupted("it took too long".into()))?
    }

    /// Posts JSON and parses the JSON reply. An error downcasts to [`ClientError`] if the exchange
    /// failed, or to [`Refusal`] if the broker refused.
    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        let headers = [("content-type", "application/json")];
        let reply = self
            .send("POST", path, &headers, serde_json::to_vec(body)?)
            .await?;
        decode(path, reply.status, &reply.body)
    }

    /// Sends a request, and returns when the reply begins. Only connecting has a timeout.
    pub async fn open(&self, mut request: Request<Body>) -> Result<Response<Body>, ClientError> {
        request
            .headers_mut()
            .entry(header::HOST)
            .or_insert_with(|| self.authority.clone());
        while let Some(mut sender) = self.pool.take() {
            match sender.try_send_request(request).await {
                Ok(response) => return Ok(self.reuse_if_successful(response, sender)),
                Err(mut error) => {
                    request = error
                        .take_message()
                        .ok_or_else(|| classify(&error.into_error()))?
                }
            }
        }
        self.open_on_new_connection(request).await
    }

    /// Pools the connection only after a successful reply. The broker may refuse a request before
    /// reading its body, and then closes the connection.
    fn reuse_if_successful(
        &self,
        response: Response<Incoming>,
        sender: SendRequest<Body>,
    ) -> Response<Body> {
        if response.status().is_success() || self.reuses_after_refusal {
            return self.pool.reuse_after(response, sender);
        }
        response.map(|body| Relayed::new(body, ()).boxed_unsync())
    }

    async fn open_on_new_connection(
        &self,
        request: Request<Body>,
    ) -> Result<Response<Body>, ClientError> {
        let connected = timeout(CONNECT, TcpStream::connect((self.host.as_str(), self.port))).await;
        let stream = connected
            .unwrap_or_else(|late| Err(late.into()))
            .map_err(ClientError::Connect)?;
        let _ = stream.set_nodelay(true);
        let handshake = timeout(EXCHANGE, self.tls.connect(self.name.clone(), stream)).await;
        let stream = handshake
            .unwrap_or_else(|late| Err(late.into()))
            .map_err(|error| classify(&error))?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream))
            .await
            .map_err(|e| classify(&e))?;
        let connection = tokio::spawn(connection);
        match sender.send_request(request).await {
            Ok(response) => Ok(self.reuse_if_successful(response, sender)),
            Err(error) => {
                // In TLS 1.3 the client learns of a refused certificate after the handshake, and
                // the alert may reach only the connection's task. Prefer that task's error.
                drop(sender);
                let deeper = timeout(CONNECT, connection)
                    .await
                    .ok()
                    .and_then(|ended| ended.ok()?.err());
                Err(match (classify(&error), deeper) {
                    (ClientError::Interrupted(_), Some(deeper)) => classify(&deeper),
                    (error, _) => error,
                })
            }
        }
    }
}

/// Parses a 200 reply as JSON. Any other reply is an error, which is a [`Refusal`] if the body
/// holds one.
pub fn decode<T: DeserializeOwned>(path: &str, status: u16, body: &[u8]) -> Result<T> {
    if status != 200 {
        let unexplained = || anyhow!("the broker answered {path} with HTTP {status}");
        return Err(Refusal::parse(body).map_or_else(unexplained, anyhow::Error::new));
    }
    serde_json::from_slice(body).with_context(|| format!("cannot read the reply to {path}"))
}

fn classify(error: &(dyn Error + 'static)) -> ClientError {
    let causes = || std::iter::successors(Some(error), |error| (*error).source());
    match causes().find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(
            CertificateError::Expired
            | CertificateError::ExpiredContext { .. }
            | CertificateError::NotValidYet
            | CertificateError::NotValidYetContext { .. },
        )) => ClientError::Clock(jiff::Timestamp::now()),
        Some(refusal) => ClientError::Tls(refusal.clone()),
        None => ClientError::Interrupted(
            causes()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(": "),
        ),
    }
}
