//! The jail port: TLS, connection limits and routing.

use std::convert::Infallible;
use std::error::Error;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::connections::Link;
use super::request::{expect_method, posted};
use crate::host::broker::audit::{Entry, Record};
use crate::host::broker::auth::ca::Peer;
use crate::host::broker::auth::caller::Caller;
use crate::host::broker::auth::enrolment;
use crate::host::broker::mail::LastDelivery;
use crate::host::broker::proxy::{llm, mcp};
use crate::host::broker::{Broker, limits, mail, workers};
use crate::protocol::http::Body;
use crate::protocol::relayed::Relayed;
use crate::protocol::{Reason, Refusal, ToolsReply, http, quoted, rpc};

/// Closing a socket with unread input resets it, and the client would lose its refusal.
const LINGER: Duration = Duration::from_secs(2);

type Answer = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

pub async fn listen(broker: Arc<Broker>, listener: TcpListener, tls: TlsAcceptor) {
    loop {
        tokio::spawn(connection(
            broker.clone(),
            http::accept(&listener).await,
            tls.clone(),
        ));
        // A flood of new connections takes turns with the ones being served.
        tokio::task::yield_now().await;
    }
}

async fn connection(broker: Arc<Broker>, stream: TcpStream, tls: TlsAcceptor) {
    let Some(anonymous) = broker.links.admit(None) else {
        return;
    };
    let stream = tokio::select! {
        shaken = timeout(limits::HANDSHAKE, tls.accept(stream).into_fallible()) => match shaken {
            Ok(Ok(stream)) => stream,
            Ok(Err((error, socket))) => {
                note_bad_certificate(&broker, &error);
                tokio::select! {
                    () = linger(socket) => return,
                    () = anonymous.link.until_cut() => return,
                }
            }
            Err(_) => return,
        },
        () = anonymous.link.until_cut() => return,
    };
    let certificate = stream
        .get_ref()
        .1
        .peer_certificates()
        .and_then(|chain| chain.first());
    let (seat, life) = match certificate.and_then(Peer::read) {
        None => (anonymous, limits::ANONYMOUS_LIFE),
        Some(peer) => {
            let name = peer.name.clone();
            let Some(seat) = broker.links.admit(Some(peer)) else {
                // It keeps its anonymous place while it is told why.
                tokio::select! {
                    _ = timeout(limits::HANDSHAKE, turn_away(&broker, name, stream)) => return,
                    () = anonymous.link.until_cut() => return,
                }
            };
            drop(anonymous);
            (seat, Duration::MAX)
        }
    };
    tokio::select! {
        biased;
        () = seat.link.until_cut() => {}
        _ = timeout(life, converse(&broker, &seat.link, stream)) => {}
    }
}

async fn converse(broker: &Arc<Broker>, link: &Arc<Link>, mut stream: TlsStream<TcpStream>) {
    let delivery = Arc::new(LastDelivery::default());
    // Boxed, so that an idle connection does not hold room for a request.
    let service = service_fn(|request| -> Answer {
        Box::pin(answer(
            broker.clone(),
            link.clone(),
            delivery.clone(),
            request,
        ))
    });
    let head = if link.peer.is_some() {
        limits::HEAD
    } else {
        limits::ANONYMOUS_HEAD
    };
    match server(head)
        .serve_connection(TokioIo::new(&mut stream), service)
        .await
    {
        Ok(()) => linger(stream.into_inner().0).await,
        Err(error) if is_reset(&error) => delivery.undo(),
        Err(_) => {}
    }
}

/// A client's kernel resets the connection if the client closes it without having read all of a reply.
fn is_reset(error: &hyper::Error) -> bool {
    let cause = error
        .source()
        .and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| {
        matches!(
            cause.kind(),
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
        )
    })
}

async fn turn_away(broker: &Broker, agent: String, mut stream: TlsStream<TcpStream>) {
    let limit = limits::AGENT_CONNECTIONS;
    let service = service_fn(|request: Request<Incoming>| {
        let mut record = broker
            .audit
            .begin(request.uri().path(), Some(agent.clone()));
        let message = format!("you have {limit} requests in flight; wait for one to end");
        let outcome = Err(Reason::TooManyRequests.because(message));
        std::future::ready(Ok::<_, Infallible>(conclude(&mut record, outcome, None)))
    });
    if server(limits::HEAD)
        .keep_alive(false)
        .serve_connection(TokioIo::new(&mut stream), service)
        .await
        .is_ok()
    {
        linger(stream.into_inner().0).await;
    }
}

fn server(head: usize) -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(limits::IDLE)
        .max_buf_size(head)
        .writev(false);
    builder
}

async fn linger(mut socket: TcpStream) {
    let _ = timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
}

fn note_bad_certificate(broker: &Broker, error: &io::Error) {
    if let Some(rustls::Error::InvalidCertificate(cause)) =
        error.get_ref().and_then(|inner| inner.downcast_ref())
    {
        let refusal = Reason::BadCertificate
            .because(format!("the client's certificate was refused: {cause}"));
        broker.audit.begin("handshake", None).conclude(Err(refusal));
    }
}

async fn answer(
    broker: Arc<Broker>,
    link: Arc<Link>,
    delivery: Arc<LastDelivery>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Infallible> {
    let busy = link.begin();
    // A client sends its next request only after it has read the last reply.
    delivery.confirm();
    let mut record = broker.audit.begin(
        request.uri().path(),
        link.peer.as_ref().map(|peer| peer.name.clone()),
    );
    let mut rpc_id = None;
    let outcome = route(
        &broker,
        &link,
        &delivery,
        request,
        &mut record.entry,
        &mut rpc_id,
    )
    .await;
    Ok(conclude(&mut record, outcome, rpc_id.as_deref())
        .map(|body| Relayed::new(body, busy).boxed_unsync()))
}

fn conclude(
    record: &mut Record,
    outcome: Result<Response<Body>, Refusal>,
    rpc_id: Option<&str>,
) -> Response<Body> {
    let refusal = outcome
        .as_ref()
        .err()
        .filter(|_| record.entry.route.starts_with("/mcp/"));
    let for_mcp = refusal.map(|refusal| rpc::refuse(refusal, rpc_id));
    let response = record.conclude(outcome);
    for_mcp.unwrap_or(response)
}

async fn route(
    broker: &Arc<Broker>,
    link: &Link,
    delivery: &LastDelivery,
    request: Request<Incoming>,
    entry: &mut Entry,
    rpc_id: &mut Option<String>,
) -> Result<Response<Body>, Refusal> {
    let uri = request.uri().clone();
    let path = uri.path();
    if path == "/enrol" {
        link.peer
            .iter()
            .try_for_each(|peer| broker.ledger.refuse_revoked(&peer.name))?;
        return Ok(http::json(
            &enrolment::enrol(broker, posted(request).await?, entry).await?,
        ));
    }
    let policy = broker.policy();
    let caller = Caller::identify(broker, &policy, link)?;
    if let Some(rest) = path.strip_prefix("/mcp/") {
        let tool = rest.split_once('/').map_or(rest, |(tool, _)| tool);
        return mcp::relay(broker, link, tool, request, entry, rpc_id).await;
    }
    if let Some(rest) = path
        .strip_prefix("/llm")
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
    {
        return Box::pin(llm::relay(&caller, rest, request, entry)).await;
    }
    if let Some(verb) = path.strip_prefix("/worker/") {
        return Box::pin(workers::route(&caller, verb, request, entry)).await;
    }
    if let Some(verb) = path.strip_prefix("/msg/") {
        return Box::pin(mail::route(&caller, verb, request, entry, delivery)).await;
    }
    match path {
        "/request" => {
            let wanted = posted(request).await?;
            // A reload may have come while the body was on its way.
            Ok(http::json(
                &Caller::identify(broker, &broker.policy(), link)?.mint(wanted, entry)?,
            ))
        }
        "/renew" => Ok(http::json(&enrolment::renew(
            &caller,
            posted(request).await?,
        )?)),
        "/provision" => Ok(http::json(&enrolment::provision(
            &caller,
            posted(request).await?,
            entry,
        )?)),
        "/tools" => {
            expect_method(&request, Method::GET)?;
            let tools = policy
                .config
                .broker
                .tools
                .iter()
                .map(|tool| tool.name.clone())
                .collect();
            Ok(http::json(&ToolsReply { tools }))
        }
        _ => Err(Reason::UnknownRoute.because(format!("the broker has no route {}", quoted(path)))),
    }
}
