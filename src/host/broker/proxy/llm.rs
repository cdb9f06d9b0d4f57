//! The `/llm` route: replaces an agent's token with the real API key, on inference routes only.

use anyhow::{Context, Result};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response};

use super::gunzip::gunzip;
use super::redact::Secret;
use super::upstream::Upstream;
use crate::config;
use crate::host::broker::audit::AuditEntry;
use crate::host::broker::auth::caller::Caller;
use crate::host::broker::limits;
use crate::protocol::http::Body;
use crate::protocol::{LLM_BODY_LIMIT, LLM_OP, LLM_TOOL, Reason, Refusal, http, quoted, token};

const DEFAULT_VERSION: HeaderValue = HeaderValue::from_static("2023-06-01");
/// A shorter key is a placeholder for a local server, such as `ollama`. The model may write that
/// word, so such a key is not masked in successful replies.
const SHORTEST_REAL_KEY: usize = 12;

pub struct ModelApi {
    upstream: Upstream,
    key: HeaderValue,
    secret: Secret,
}

impl ModelApi {
    pub fn new(path: &std::path::Path, config: &config::Broker) -> Result<Self> {
        let text = &config::read_secret(path)?;
        let secret = Secret::new(text).with_context(|| {
            format!(
                "{} must hold the API key alone, on one line",
                path.display()
            )
        })?;
        let mut key = HeaderValue::from_str(text)?;
        key.set_sensitive(true);
        Ok(Self {
            upstream: Upstream::for_api(&config.llm_upstream).context("bad broker.llm_upstream")?,
            key,
            secret,
        })
    }
}

pub async fn relay(
    caller: &Caller<'_>,
    path: &str,
    request: Request<Incoming>,
    entry: &mut AuditEntry,
) -> Result<Response<Body>, Refusal> {
    entry.tool = Some(LLM_TOOL.to_owned());
    entry.op = Some(LLM_OP.to_owned());
    let api = caller.rules.model_api()?;
    let (head, body) = request.into_parts();
    let permit = caller.permit_llm(http::bearer(&head.headers), entry)?;
    if !is_inference(&head.method, path) {
        return Err(Reason::LlmRouteNotAllowed.because(format!(
            "{} is not passed; use POST /v1/messages, POST /v1/messages/count_tokens or GET /v1/models",
            quoted(&format!("{} {path}", head.method))
        )));
    }
    http::check_declared_size(&body, LLM_BODY_LIMIT)?;

    let query = head
        .uri
        .query()
        .map(|query| format!("?{query}"))
        .unwrap_or_default();
    let target = format!(
        "{}{path}{query}",
        api.upstream.path.path().trim_end_matches('/')
    );
    let mut outgoing = Request::new(match head.method {
        Method::POST => Limited::new(body, LLM_BODY_LIMIT).boxed_unsync(),
        _ => Body::default(),
    });
    *outgoing.uri_mut() = target
        .parse()
        .map_err(|_| Reason::Malformed.because("the query is not valid"))?;
    *outgoing.method_mut() = head.method;
    *outgoing.headers_mut() = passed_headers(&head.headers);
    outgoing.headers_mut().insert("x-api-key", api.key.clone());
    outgoing.headers_mut().insert(
        header::ACCEPT_ENCODING,
        HeaderValue::from_static("identity"),
    );

    let response = api.upstream.send(permit, outgoing).await.map_err(|error| {
        if error.chain().any(|cause| cause.is::<LengthLimitError>()) {
            return http::too_large(LLM_BODY_LIMIT);
        }
        unavailable(&format!("did not answer ({error:#})"))
    })?;
    if response.status().is_redirection() {
        return Err(unavailable(
            "answered with a redirect, which the broker does not follow",
        ));
    }
    without_key(decompressed(response)?, api).await
}

/// Whether the route is allowed. The path is compared as sent, without decoding, so an escape or a
/// dot segment cannot reach another route.
fn is_inference(method: &Method, path: &str) -> bool {
    let is_model = |id: &str| {
        id.starts_with(|c: char| c.is_ascii_alphanumeric())
            && id
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.:@".contains(c))
    };
    match *method {
        Method::POST => matches!(path, "/v1/messages" | "/v1/messages/count_tokens"),
        Method::GET => {
            path == "/v1/models" || path.strip_prefix("/v1/models/").is_some_and(is_model)
        }
        _ => false,
    }
}

/// Keeps only allowlisted headers. A denylist would not do, because credentials and method
/// overrides have many names.
fn passed_headers(given: &HeaderMap) -> HeaderMap {
    let mut passed = HeaderMap::with_capacity(given.len() + 3);
    for (name, value) in given {
        let text = name.as_str();
        let known = matches!(
            text,
            "accept" | "content-type" | "content-encoding" | "user-agent" | "x-app"
        ) || ["anthropic-", "x-stainless-", "x-claude-code-"]
            .iter()
            .any(|prefix| text.starts_with(prefix));
        let secret = ["key", "auth", "token", "secret"]
            .iter()
            .any(|word| text.contains(word))
            || String::from_utf8_lossy(value.as_bytes()).contains(token::PREFIX);
        if known && !secret {
            passed.append(name, value.clone());
        }
    }
    passed.entry("anthropic-version").or_insert(DEFAULT_VERSION);
    passed
}

/// Decompresses a gzip reply, and refuses other encodings. The key cannot be masked in compressed
/// bytes, and a server may ignore `Accept-Encoding: identity`.
fn decompressed(mut response: Response<Body>) -> Result<Response<Body>, Refusal> {
    let headers = response.headers_mut();
    let named = headers.get_all(header::CONTENT_ENCODING).iter();
    let mut encodings = Vec::from_iter(named.map(|name| name.as_bytes().to_ascii_lowercase()));
    encodings.retain(|name| !name.is_empty() && name != b"identity");
    match encodings.as_slice() {
        [] => Ok(response),
        [name] if name == b"gzip" || name == b"x-gzip" => {
            headers.remove(header::CONTENT_ENCODING);
            headers.remove(header::CONTENT_LENGTH);
            Ok(response.map(gunzip))
        }
        _ => Err(Reason::UpstreamUnavailable.because(format!(
            "the model API answered {} in a Content-Encoding that the broker cannot check for the key; \
             the operator must have it send gzip or plain replies",
            response.status().as_u16()
        ))),
    }
}

/// Drops each header that holds the key, and masks the key in the body.
async fn without_key(response: Response<Body>, api: &ModelApi) -> Result<Response<Body>, Refusal> {
    let (mut head, mut body) = response.into_parts();
    let lower = String::from_utf8_lossy(api.key.as_bytes()).to_ascii_lowercase();
    let leaking = head.headers.iter().filter(|(name, value)| {
        *name == "x-api-key"
            || name.as_str().contains(&lower)
            || api.secret.occurs_in(value.as_bytes())
    });
    for name in leaking.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        head.headers.remove(name);
    }
    if !head.status.is_success() {
        let limited = Limited::new(api.secret.mask(body), limits::BUFFERED_REPLY).boxed_unsync();
        let read = tokio::time::timeout(http::BODY_DEADLINE, limited.collect());
        let Ok(Ok(text)) = read.await else {
            return Err(unavailable("did not finish its error reply"));
        };
        head.headers.remove(header::CONTENT_LENGTH);
        body = http::full(text.to_bytes());
    } else if api.key.len() >= SHORTEST_REAL_KEY {
        body = api.secret.mask(body);
    } else {
        // Drop the trailers, which could contain the key as a header could.
        body = body
            .map_frame(|frame| Frame::data(frame.into_data().unwrap_or_default()))
            .boxed_unsync();
    }
    Ok(Response::from_parts(head, body))
}

fn unavailable(problem: &str) -> Refusal {
    Reason::UpstreamUnavailable.because(format!("the model API {problem}; try later"))
}
