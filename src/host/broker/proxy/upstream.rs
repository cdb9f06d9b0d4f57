//! An HTTP client for one upstream server: a tool, or the model API.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, Uri};
use tokio::time::timeout;

use crate::config::ToolBackend;
use crate::host::broker::auth::caller::Permit;
use crate::host::broker::auth::rules;
use crate::host::broker::limits;
use crate::host::network::http_client::{Endpoint, HttpProxy, check_credentials, handshake};
use crate::protocol::http;
use crate::protocol::http::Body;
use crate::protocol::pool::Pool;
use crate::util::progress;

const TOOL_IDLE: Duration = Duration::from_millis(1500);
const API_IDLE: Duration = Duration::from_secs(50);

pub struct Upstream {
    /// The path of the configured URL.
    pub path: Uri,
    server: Endpoint,
    authority: HeaderValue,
    /// With a proxy, an HTTPS server is reached through a CONNECT tunnel, and requests for an HTTP
    /// server go to the proxy itself.
    proxy: Option<HttpProxy>,
    pool: Pool,
}

impl Upstream {
    pub fn for_tool(backend: &ToolBackend) -> Result<Self> {
        Self::new(
            &format!("http://{}{}", rules::address(backend), backend.path).parse()?,
            None,
            TOOL_IDLE,
        )
    }

    pub fn for_api(url: &str) -> Result<Self> {
        let uri = url.parse()?;
        let proxy =
            HttpProxy::choose(&uri, |name| std::env::var(name).ok()).unwrap_or_else(|error| {
                progress::warn(format_args!(
                    "the broker will reach the model API with no proxy: {error}"
                ));
                None
            });
        Self::new(&uri, proxy, API_IDLE)
    }

    /// Sends a request, and returns when the reply begins. Never repeats a request that was sent,
    /// and does not follow redirects.
    pub async fn send(&self, _: Permit, mut request: Request<Body>) -> Result<Response<Body>> {
        request
            .headers_mut()
            .insert(header::HOST, self.authority.clone());
        let forwarder = self.proxy.as_ref().filter(|_| !self.server.tls);
        if let Some(proxy) = forwarder {
            *request.uri_mut() =
                format!("http://{}{}", self.authority.to_str()?, request.uri()).parse()?;
            proxy.authorize(request.headers_mut());
        }
        let exchange = timeout(limits::REPLY, self.exchange(request)).await;
        let (mut response, sender) =
            exchange.map_err(|_| anyhow!("no reply in {} s", limits::REPLY.as_secs()))??;
        if let Some(proxy) = forwarder {
            check_credentials(response.status()).with_context(|| format!("cannot use {proxy}"))?;
        }
        // hyper decodes only `chunked`. A body in another coding would reach the agent unchecked,
        // and without the header that names the coding.
        let mut codings = response.headers().get_all(header::TRANSFER_ENCODING).iter();
        ensure!(
            codings.all(|coding| [&b"chunked"[..], b"identity"]
                .iter()
                .any(|known| coding.as_bytes().eq_ignore_ascii_case(known))),
            "its reply has a Transfer-Encoding other than chunked"
        );
        http::drop_hop_headers(response.headers_mut());
        response.headers_mut().remove(header::SET_COOKIE);
        *response.version_mut() = hyper::Version::HTTP_11;
        // The extensions include the server's reason phrase, which must not reach the agent
        // unchecked.
        response.extensions_mut().clear();
        Ok(self.pool.reuse_after(response, sender))
    }

    fn new(uri: &Uri, proxy: Option<HttpProxy>, idle_limit: Duration) -> Result<Self> {
        Ok(Self {
            path: uri
                .path_and_query()
                .map_or("/", |path| path.as_str())
                .parse()?,
            server: Endpoint::of(uri),
            authority: uri
                .authority()
                .context("the URL has no host")?
                .as_str()
                .parse()?,
            proxy,
            pool: Pool::new(idle_limit),
        })
    }

    async fn exchange(
        &self,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, SendRequest<Body>)> {
        while let Some(mut sender) = self.pool.take() {
            match sender.try_send_request(request).await {
                Ok(response) => return Ok((response, sender)),
                Err(mut error) => {
                    request = error.take_message().ok_or_else(|| error.into_error())?
                }
            }
        }
        let connected = timeout(limits::CONNECT, Box::pin(self.connect())).await;
        let connected = connected.context("cannot connect").flatten();
        let mut sender = match &self.proxy {
            Some(proxy) => connected.with_context(|| format!("cannot connect through {proxy}"))?,
            None => connected?,
        };
        Ok((sender.send_request(request).await?, sender))
    }

    async fn connect(&self) -> Result<SendRequest<Body>> {
        let Some(proxy) = &self.proxy else {
            return self.server.connect().await;
        };
        if !self.server.tls {
            return proxy.connect().await;
        }
        let target = format!("{}:{}", self.server.host, self.server.port);
        let tunnel = proxy.tunnel(&target).await?;
        handshake(self.server.start_tls(tunnel).await?).await
    }
}
