//! Port 80. Each request is parsed, checked and written anew, so the server never sees the guest's
//! own framing.

use std::convert::Infallible;
use std::io::{self, Cursor};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncReadExt;
use tokio::sync::Mutex;

use super::connection::FIRST_BYTES_LIMIT;
use super::dial::{self, HttpUpstream};
use super::{Proxy, Refusal, http_request};
use crate::policy::names::{Destination, EgressRule, HostName};
use crate::protocol::http::{self, Body, BoxError};
use crate::util::relay::ResetOnDrop;

const MAX_HEAD_BYTES: usize = 64 << 10;

struct Exchange<'a> {
    proxy: &'a Proxy,
    id: u64,
    to: &'a Destination,
    name: &'a HostName,
    upstream: Mutex<Option<HttpUpstream>>,
}

/// `early` holds the bytes that came with the opening line.
pub async fn serve(
    proxy: &Proxy,
    id: u64,
    to: &Destination,
    name: &HostName,
    mut client: ResetOnDrop,
    early: Vec<u8>,
) -> io::Result<()> {
    let exchange = Exchange {
        proxy,
        id,
        to,
        name,
        upstream: Mutex::default(),
    };
    let (reader, writer) = client.split();
    let stream = tokio::io::join(Cursor::new(early).chain(reader), writer);
    let connection = http1::Builder::new()
        .half_close(true)
        .auto_date_header(false)
        .preserve_header_case(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .timer(TokioTimer::new())
        .header_read_timeout(FIRST_BYTES_LIMIT)
        .serve_connection(TokioIo::new(stream), service_fn(|own| exchange.answer(own)));
    match Box::pin(connection).await {
        Err(error) if error.is_parse() => {
            proxy.record(to, Refusal::because(EgressRule::BadRequest, error));
        }
        Err(error) if !error.is_timeout() => return Ok(()),
        _ => {}
    }
    client.end_in_order();
    Ok(())
}

impl Exchange<'_> {
    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        Ok(self.forward(request).await.unwrap_or_else(|refusal| {
            let response = explain(self.to, refusal.rule);
            self.proxy.record(self.to, refusal);
            response
        }))
    }

    async fn forward(&self, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        self.proxy.admit(self.id, self.to)?;
        http_request::check(&request, self.to)
            .map_err(|(rule, what)| Refusal::because(rule, what))?;

        let mut kept = self.upstream.lock().await;
        if let Some(upstream) = &mut *kept
            && upstream.sender.ready().await.is_err()
        {
            *kept = None;
        }
        let upstream = match &mut *kept {
            Some(upstream) => upstream,
            None => {
                let new = dial::http(self.proxy, self.id, self.to).await?;
                self.proxy.record_allowed(self.to);
                kept.insert(new)
            }
        };
        let request = self.rewrite(request, upstream);
        let request = request.map_err(|error| Refusal::because(EgressRule::BadRequest, error))?;
        let response = upstream.sender.send_request(request).await;
        let mut response =
            response.map_err(|error| Refusal::because(EgressRule::Unreachable, error))?;
        http::drop_hop_headers(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        Ok(response.map(|body| body.map_err(BoxError::from).boxed_unsync()))
    }

    /// Dropping `Upgrade` keeps the connection from turning into one that cannot be checked.
    fn rewrite(
        &self,
        request: Request<Incoming>,
        upstream: &HttpUpstream,
    ) -> anyhow::Result<Request<Body>> {
        let (mut head, body) = request.into_parts();
        let is_chunked = head.headers.contains_key(header::TRANSFER_ENCODING);
        http::drop_hop_headers(&mut head.headers);
        if is_chunked {
            let chunked = HeaderValue::from_static("chunked");
            head.headers.insert(header::TRANSFER_ENCODING, chunked);
        }
        head.headers.remove(header::EXPECT);
        head.headers.remove(header::PROXY_AUTHORIZATION);
        head.headers
            .insert(header::HOST, self.name.as_str().parse()?);
        head.version = Version::HTTP_11;

        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        head.uri = match &upstream.through {
            Some(through) => {
                anyhow::ensure!(path.starts_with('/'), "the target is not a path");
                through.authorize(&mut head.headers);
                format!("http://{}{path}", self.name).parse()?
            }
            None => path.parse()?,
        };
        let body = body.map_err(BoxError::from).boxed_unsync();
        Ok(Request::from_parts(head, body))
    }
}

/// The explanation is also the reason phrase, because apt and pip print only that.
fn explain(to: &Destination, rule: EgressRule) -> Response<Body> {
    let (status, verb) = if rule.is_denial() {
        (StatusCode::FORBIDDEN, "blocked")
    } else {
        (StatusCode::BAD_GATEWAY, "cannot reach")
    };
    let message = format!("Lever {verb} {to}: {}", rule.explain(to));
    let mut response = Response::new(http::full(format!("{message}\n")));
    *response.status_mut() = status;
    response.headers_mut().extend([
        (header::CONTENT_TYPE, HeaderValue::from_static("text/plain")),
        (header::CONNECTION, HeaderValue::from_static("close")),
    ]);
    if let Ok(phrase) = ReasonPhrase::try_from(message) {
        response.extensions_mut().insert(phrase);
    }
    response
}
