//! Keep-alive connections to one tool, or to the model API.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::BodyExt;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::gate::Permit;
use super::{limits, lock, policy};
use crate::config::ToolBackend;
use crate::wire::http::{self, Body};
use crate::wire::relayed::Relayed;

/// A connection is given up before its server would close it, since a call that was sent cannot be retried.
const TOOL_IDLE: Duration = Duration::from_millis(1500);
const API_IDLE: Duration = Duration::from_secs(50);
const MAX_IDLE: usize = 64;

pub struct Upstream {
    /// The path of the configured URL.
    pub path: Uri,
    host: String,
    port: u16,
    authority: HeaderValue,
    tls: bool,
    idle_limit: Duration,
    pool: Pool,
}

type Pool = Arc<Mutex<Vec<(SendRequest<Body>, Instant)>>>;

/// Puts a connection back when its reply has been read or abandoned.
struct Lease(Option<SendRequest<Body>>, Pool);

impl Upstream {
    pub fn for_tool(backend: &ToolBackend) -> Result<Self> {
        Self::new(&format!("http://{}{}", policy::address(backend), backend.path), TOOL_IDLE)
    }

    pub fn for_api(url: &str) -> Result<Self> {
        Self::new(url, API_IDLE)
    }

    /// Sends a request once, and returns when the reply begins. Redirects are the caller's business.
    pub async fn send(&self, _: Permit, mut request: Request<Body>) -> Result<Response<Body>> {
        request.headers_mut().insert(header::HOST, self.authority.clone());
        let exchange = async {
            loop {
                let (mut sender, reused) = match self.idle_connection() {
                    Some(sender) => (sender, true),
                    None => (
                        timeout(limits::CONNECT, Box::pin(self.connect()))
                            .await
                            .context("cannot connect")??,
                        false,
                    ),
                };
                match sender.try_send_request(request).await {
                    Ok(mut response) => {
                        http::drop_hop_headers(response.headers_mut());
                        response.headers_mut().remove(header::SET_COOKIE);
                        *response.version_mut() = hyper::Version::HTTP_11;
                        // Among them is the status line's own text.
                        response.extensions_mut().clear();
                        let lease = Lease(Some(sender), self.pool.clone());
                        return Ok(response.map(|body| Relayed::new(body, lease).boxed_unsync()));
                    }
                    Err(mut error) => match error.take_message() {
                        Some(unsent) if reused => request = unsent,
                        _ => return Err(error.into_error().into()),
                    },
                }
            }
        };
        timeout(limits::REPLY, exchange)
            .await
            .map_err(|_| anyhow!("no reply in {} s", limits::REPLY.as_secs()))?
    }

    fn new(url: &str, idle_limit: Duration) -> Result<Self> {
        let uri: Uri = url.parse()?;
        let authority = uri.authority().context("the URL has no host")?;
        let tls = uri.scheme_str() == Some("https");
        Ok(Self {
            path: uri.path_and_query().map_or("/", |path| path.as_str()).parse()?,
            host: authority.host().trim_matches(['[', ']']).to_owned(),
            port: authority.port_u16().unwrap_or(if tls { 443 } else { 80 }),
            authority: authority.as_str().parse()?,
            tls,
            idle_limit,
            pool: Pool::default(),
        })
    }

    fn idle_connection(&self) -> Option<SendRequest<Body>> {
        let mut pool = lock(&self.pool);
        let now = Instant::now();
        pool.retain(|(sender, since)| !sender.is_closed() && now - *since < self.idle_limit);
        let ready = pool.iter().rposition(|(sender, _)| sender.is_ready())?;
        Some(pool.remove(ready).0)
    }

    async fn connect(&self) -> Result<SendRequest<Body>> {
        let stream = TcpStream::connect((self.host.as_str(), self.port))
            .await
            .map_err(crate::local_network::explain)?;
        stream.set_nodelay(true)?;
        // Replies have no deadline, so only the kernel can notice a peer that has vanished.
        let probes = socket2::TcpKeepalive::new().with_time(Duration::from_secs(60));
        socket2::SockRef::from(&stream).set_tcp_keepalive(&probes)?;
        if !self.tls {
            return handshake(stream).await;
        }
        static CONNECTOR: OnceCell<TlsConnector> = OnceCell::const_new();
        let connector =
            CONNECTOR.get_or_try_init(|| async { tokio::task::spawn_blocking(system_trust).await? });
        handshake(connector.await?.connect(ServerName::try_from(self.host.clone())?, stream).await?).await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut pool = lock(&self.1);
        if pool.len() < MAX_IDLE {
            pool.extend(self.0.take().map(|sender| (sender, Instant::now())));
        }
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Body>> {
    let (sender, connection) =
        http1::Builder::new().max_buf_size(64 << 10).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

fn system_trust() -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    ensure!(!roots.is_empty(), "the host has no CA certificates; install ca-certificates");
    let builder =
        ClientConfig::builder_with_provider(http::crypto()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
}
