//! Fetches one page.

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::header::{HOST, USER_AGENT};
use hyper::{Request, Response, Uri};

use super::{Endpoint, HttpProxy, handshake};
use crate::protocol::http::Body;

/// Uses the host's proxy, if its variables name one. Follows no redirect, and has no timeout.
pub async fn get(url: &Uri, max_bytes: usize) -> Result<Response<Bytes>> {
    let server = Endpoint::of(url);
    let mut request = Request::get(url.path())
        .header(HOST, url.authority().map_or("", |own| own.as_str()))
        .header(USER_AGENT, concat!("lever/", env!("CARGO_PKG_VERSION")))
        .body(Body::default())?;
    let mut sender = match HttpProxy::choose(url, |name| std::env::var(name).ok())? {
        None => server.connect().await?,
        Some(proxy) if server.tls => {
            let tunnel = proxy
                .tunnel(&format!("{}:{}", server.host, server.port))
                .await?;
            handshake(server.start_tls(tunnel).await?).await?
        }
        Some(proxy) => {
            *request.uri_mut() = url.clone();
            proxy.authorize(request.headers_mut());
            proxy.connect().await?
        }
    };
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, max_bytes).collect().await;
    Ok(Response::from_parts(
        head,
        body.map_err(|error| anyhow!(error))?.to_bytes(),
    ))
}
