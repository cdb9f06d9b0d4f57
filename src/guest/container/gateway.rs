//! The gateway: a plain HTTP proxy to the broker on the container's loopback, for clients that
//! cannot renew certificates or tokens themselves.

use std::convert::Infallible;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, watch};

use super::client::Client;
use super::enrol::IdentityStore;
use super::identity::Identity;
use crate::protocol::http::Body;
use crate::protocol::rpc::Message;
use crate::protocol::{
    LLM_BODY_LIMIT, LLM_OP, LLM_TOOL, MintRequest, Reason, Refusal, TokenReply, http,
};
use crate::util::progress;

/// How often to check the wall clock, because timers stop while the host sleeps. This is also the
/// delay before retrying a failed renewal.
const CHECK_EVERY: Duration = Duration::from_secs(30);

struct Gateway {
    client: watch::Sender<Client>,
    llm_token: Mutex<Option<HeaderValue>>,
}

pub async fn serve(
    home: IdentityStore,
    address: SocketAddr,
    renew_every: Option<Duration>,
) -> Result<()> {
    let (address, renewing) = start(home, address, renew_every).await?;
    let _ = writeln!(std::io::stdout(), "http://{address}");
    renewing.await
}

/// Starts serving. Returns the listening address, and a future that keeps renewing the certificate.
pub async fn start(
    home: IdentityStore,
    address: SocketAddr,
    renew_every: Option<Duration>,
) -> Result<(SocketAddr, impl Future<Output = Result<()>>)> {
    let listener = TcpListener::bind(address).await.with_context(|| {
        format!("cannot listen on {address}; stop what is using it, or change --listen")
    })?;
    let identity = match (home.ensure_identity().await, home.saved_identity()) {
        (Ok(identity), _) => identity,
        (Err(error), Ok(Some(saved))) if !error.is::<Refusal>() => {
            progress::warn(format_args!("{error:#}"));
            saved
        }
        (Err(error), _) => return Err(error),
    };
    let gateway = Arc::new(Gateway {
        client: watch::Sender::new(home.client(&identity)?),
        llm_token: Mutex::default(),
    });
    let address = listener.local_addr()?;
    tokio::spawn(gateway.clone().listen(listener));
    Ok((address, async move {
        gateway.keep_renewing(&home, identity, renew_every).await
    }))
}

impl Gateway {
    async fn keep_renewing(
        &self,
        home: &IdentityStore,
        mut identity: Identity,
        every: Option<Duration>,
    ) -> Result<()> {
        let mut since = Instant::now();
        let mut current = identity.certificate_info()?;
        // Check at once, because a saved identity may already be due for renewal.
        let mut pause = Duration::ZERO;
        loop {
            tokio::time::sleep(pause).await;
            // Renew when either the timer or the wall clock says so. The clock may be behind, and
            // the timer stops while the host sleeps.
            let interval = every.unwrap_or(Duration::MAX).min(current.life / 2);
            pause = interval.min(CHECK_EVERY);
            if since.elapsed() < interval && jiff::Timestamp::now() < current.half_life {
                continue;
            }
            match home
                .renew(&identity)
                .await
                .and_then(|renewed| Ok((home.client(&renewed)?, renewed)))
            {
                Ok((client, renewed)) => {
                    self.client.send_replace(client);
                    (current, identity, since) =
                        (renewed.certificate_info()?, renewed, Instant::now());
                    progress::say(format_args!(
                        "renewed the certificate: serial {}",
                        current.serial
                    ));
                }
                Err(error) => {
                    progress::warn(format_args!("cannot renew the certificate: {error:#}"))
                }
            }
        }
    }

    async fn listen(self: Arc<Self>, listener: TcpListener) {
        loop {
            let stream = TokioIo::new(http::accept(&listener).await);
            let gateway = self.clone();
            tokio::spawn(async move {
                let service = service_fn(|request| gateway.answer(request));
                let _ = http1::Builder::new()
                    .serve_connection(stream, service)
                    .await;
            });
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let (head, body) = request.into_parts();
        let is_mcp = head.uri.path().starts_with("/mcp/");
        let refuse = |refusal: Refusal, body: &[u8]| {
            if !is_mcp {
                return http::refuse(&refusal);
            }
            http::refuse_rpc(
                &refusal,
                Message::parse(body)
                    .ok()
                    .and_then(|message| message.request_id()),
            )
        };
        // Buffer the whole body, so that the request can be sent again with a new token.
        let body = match http::read(body, LLM_BODY_LIMIT).await {
            Ok(body) => body,
            Err(refusal) => return Ok(refuse(refusal, b"")),
        };
        Ok(self
            .relay(head, body.clone())
            .await
            .unwrap_or_else(|error| {
                let unavailable = |error| Reason::BrokerUnavailable.because(format!("{error:#}"));
                refuse(
                    error.downcast::<Refusal>().unwrap_or_else(unavailable),
                    &body,
                )
            }))
    }

    async fn relay(&self, mut head: Parts, body: Bytes) -> Result<Response<Body>> {
        http::drop_hop_headers(&mut head.headers);
        for name in [header::HOST, header::EXPECT, header::CONTENT_LENGTH] {
            head.headers.remove(name);
        }
        if !head.uri.path().starts_with("/llm/") {
            return self.forward(&head, body).await;
        }

        let token = self.llm_token(None).await?;
        head.headers.insert(header::AUTHORIZATION, token.clone());
        let response = self.forward(&head, body.clone()).await?;
        if response.status() != StatusCode::FORBIDDEN {
            return Ok(response);
        }
        let (refused, text) = response.into_parts();
        let text = text
            .collect()
            .await
            .map_err(anyhow::Error::from_boxed)?
            .to_bytes();
        match Refusal::parse(&text).map(|refusal| refusal.reason) {
            Some(Reason::Expired | Reason::StaleEpoch | Reason::BadSignature) => {
                head.headers
                    .insert(header::AUTHORIZATION, self.llm_token(Some(&token)).await?);
                self.forward(&head, body).await
            }
            _ => Ok(Response::from_parts(refused, http::full(text))),
        }
    }

    async fn forward(&self, head: &Parts, body: Bytes) -> Result<Response<Body>> {
        let mut request = Request::new(http::full(body));
        *request.method_mut() = head.method.clone();
        *request.uri_mut() = head
            .uri
            .path_and_query()
            .map_or("/", |path| path.as_str())
            .parse()?;
        *request.headers_mut() = head.headers.clone();
        let mut response = self.client().open(request).await?;
        http::drop_hop_headers(response.headers_mut());
        Ok(response)
    }

    /// Returns the cached `/llm` token. Mints a new token if there is none, or if the cached token
    /// is `refused`.
    async fn llm_token(&self, refused: Option<&HeaderValue>) -> Result<HeaderValue> {
        let mut current = self.llm_token.lock().await;
        if let Some(token) = current.as_ref().filter(|token| Some(*token) != refused) {
            return Ok(token.clone());
        }
        let wanted = MintRequest {
            tool: LLM_TOOL.into(),
            op: LLM_OP.into(),
            ..MintRequest::default()
        };
        let TokenReply { token } = self.client().post("/request", &wanted).await?;
        Ok(current.insert(format!("Bearer {token}").parse()?).clone())
    }

    fn client(&self) -> Client {
        self.client.borrow().clone()
    }
}

/// Parses the value of `--renew-every` or `LEVER_RENEW_EVERY`.
pub fn parse_interval(text: &str) -> Result<Duration, String> {
    match text.parse::<jiff::SignedDuration>() {
        Ok(interval) if interval.as_millis() >= 100 => Ok(interval.unsigned_abs()),
        _ => Err("write a duration of at least 100ms, such as 2s or 1h".into()),
    }
}
