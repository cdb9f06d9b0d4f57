//! HTTP helpers that the broker, the gateway and the reference tool share.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use serde::Serialize;
use tokio::net::TcpListener;

use super::{Reason, Refusal, rpc};

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// How long a request's body may take to arrive.
pub const BODY_DEADLINE: Duration = Duration::from_secs(60);

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is the provider that Lever builds"
)]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(BoxError::from)
        .boxed_unsync()
}

pub fn empty(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(Body::default());
    *response.status_mut() = status;
    response
}

pub fn json(value: &impl Serialize) -> Response<Body> {
    json_text(serde_json::to_string(value).expect("replies have string keys"))
}

pub fn json_text(text: String) -> Response<Body> {
    let mut response = Response::new(full(text));
    response.headers_mut().insert(header::CONTENT_TYPE, JSON);
    response
}

pub fn refuse(refusal: &Refusal) -> Response<Body> {
    let mut response = json(refusal);
    *response.status_mut() =
        StatusCode::from_u16(refusal.reason.status()).unwrap_or(StatusCode::FORBIDDEN);
    response
}

/// Like [`refuse`], but the body is also a JSON-RPC error for the request with this `id`.
pub fn refuse_rpc(refusal: &Refusal, id: Option<&str>) -> Response<Body> {
    refuse(refusal).map(|_| full(rpc::refusal_body(refusal, id)))
}

/// Reads a whole request body, within [`BODY_DEADLINE`].
pub async fn read(body: Incoming, limit: usize) -> Result<Bytes, Refusal> {
    check_declared_size(&body, limit)?;
    match tokio::time::timeout(BODY_DEADLINE, Limited::new(body, limit).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large(limit)),
        Ok(Err(_)) => Err(Reason::Malformed.because("the body was cut short; send it again")),
        Err(_) => Err(Reason::TooSlow.because(format!(
            "the body took over {} s to arrive; send it again",
            BODY_DEADLINE.as_secs()
        ))),
    }
}

pub fn check_declared_size(body: &Incoming, limit: usize) -> Result<(), Refusal> {
    if body.size_hint().lower() > limit as u64 {
        Err(too_large(limit))
    } else {
        Ok(())
    }
}

pub fn too_large(limit: usize) -> Refusal {
    Reason::TooLarge.because(format!("this route takes at most {limit} bytes; send less"))
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers
        .get(header::AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    scheme
        .eq_ignore_ascii_case("bearer")
        .then_some(token.trim())
}

/// Removes the headers that describe one connection, and so must not cross a proxy.
pub fn drop_hop_headers(headers: &mut HeaderMap) {
    for name in [
        header::CONNECTION,
        header::TRANSFER_ENCODING,
        header::UPGRADE,
        header::TE,
        header::TRAILER,
    ] {
        headers.remove(name);
    }
    headers.remove("keep-alive");
}

/// Returns the next connection. Retries after an error, such as running out of file descriptors.
pub async fn accept(listener: &TcpListener) -> tokio::net::TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let _ = stream.set_nodelay(true);
                return stream;
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}
