//! Opens the host's own HTTP connections, with TLS or through the host's HTTP proxy.

mod get;
mod http_proxy;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{StatusCode, Uri};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub use self::get::get;
pub use self::http_proxy::HttpProxy;
use crate::protocol::http::{self, Body};

pub struct Endpoint {
    /// An IPv6 address includes its brackets.
    pub host: String,
    pub port: u16,
    pub tls: bool,
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

impl Endpoint {
    pub fn of(uri: &Uri) -> Self {
        let tls = uri.scheme_str() == Some("https");
        let port = uri.port_u16().unwrap_or(if tls { 443 } else { 80 });
        Self {
            host: uri.host().unwrap_or_default().to_owned(),
            port,
            tls,
        }
    }

    fn name(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    pub async fn connect(&self) -> Result<SendRequest<Body>> {
        let stream = TcpStream::connect((self.name(), self.port))
            .await
            .map_err(super::macos_privacy::explain)?;
        stream.set_nodelay(true)?;
        // A reply that has begun has no timeout, so use TCP keepalive to notice a server that has
        // vanished.
        let probes = socket2::TcpKeepalive::new().with_time(Duration::from_secs(60));
        socket2::SockRef::from(&stream).set_tcp_keepalive(&probes)?;
        if self.tls {
            handshake(self.start_tls(stream).await?).await
        } else {
            handshake(stream).await
        }
    }

    pub async fn start_tls<S: Stream>(&self, stream: S) -> Result<TlsStream<S>> {
        static CONNECTOR: OnceCell<TlsConnector> = OnceCell::const_new();
        let connector = CONNECTOR
            .get_or_try_init(|| async { tokio::task::spawn_blocking(system_trust).await? });
        Ok(connector
            .await?
            .connect(ServerName::try_from(self.name().to_owned())?, stream)
            .await?)
    }
}

pub fn check_credentials(status: StatusCode) -> Result<()> {
    ensure!(
        status != StatusCode::PROXY_AUTHENTICATION_REQUIRED,
        "it answered {status}; put a valid USER:PASSWORD@ in its URL"
    );
    Ok(())
}

pub async fn handshake(stream: impl Stream) -> Result<SendRequest<Body>> {
    let (sender, connection) = http1::Builder::new()
        .max_buf_size(64 << 10)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

fn system_trust() -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    ensure!(
        !roots.is_empty(),
        "the host has no CA certificates; install ca-certificates"
    );
    let builder = ClientConfig::builder_with_provider(http::crypto())
        .with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
}
