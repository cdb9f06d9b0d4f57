//! Accepts connections on the jail port, and applies TLS, timeouts and connection limits.

use std::convert::Infallible;
use std::error::Error;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::connections::Connection;
use super::jail_routes::{answer, finish};
use crate::host::broker::auth::ca::Peer;
use crate::host::broker::mail::LastReadMarks;
use crate::host::broker::{Broker, limits};
use crate::protocol::http::Body;
use crate::protocol::{Reason, http};

/// How long to drain input before closing. Closing a socket with unread input resets the
/// connection, and the client would lose the refusal that it was sent.
const LINGER: Duration = Duration::from_secs(2);

type BoxedReply = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

pub async fn listen(broker: Arc<Broker>, listener: TcpListener, tls: TlsAcceptor) {
    loop {
        tokio::spawn(serve_connection(
            broker.clone(),
            http::accept(&listener).await,
            tls.clone(),
        ));
        // Yield, so that a flood of new connections cannot starve the open connections.
        tokio::task::yield_now().await;
    }
}

async fn serve_connection(broker: Arc<Broker>, stream: TcpStream, tls: TlsAcceptor) {
    let Some(pending) = broker.connections.admit_handshake() else {
        return;
    };
    let stream = tokio::select! {
        handshake = timeout(limits::HANDSHAKE, tls.accept(stream).into_fallible()) => match handshake {
            Ok(Ok(stream)) => stream,
            Ok(Err((error, socket))) => {
                audit_bad_certificate(&broker, &error);
                tokio::select! {
                    () = linger(socket) => return,
                    () = pending.connection.until_closed() => return,
                }
            }
            Err(_) => return,
        },
        () = pending.connection.until_closed() => return,
    };
    let certificate = stream
        .get_ref()
        .1
        .peer_certificates()
        .and_then(|chain| chain.first());
    let peer = certificate.and_then(Peer::read);
    let agent = peer.as_ref().map(|peer| peer.name.clone());
    let life = match agent {
        Some(_) => Duration::MAX,
        None => limits::ANONYMOUS_LIFE,
    };
    let Some(slot) = broker.connections.admit(peer) else {
        // The agent is at its limit. The connection keeps its handshake's slot while the broker
        // sends the refusal.
        tokio::select! {
            _ = timeout(limits::HANDSHAKE, refuse_over_limit(&broker, agent, stream)) => return,
            () = pending.connection.until_closed() => return,
        }
    };
    drop(pending);
    tokio::select! {
        biased;
        () = slot.connection.until_closed() => {}
        _ = timeout(life, serve_requests(&broker, &slot.connection, stream)) => {}
    }
}

async fn serve_requests(
    broker: &Arc<Broker>,
    connection: &Arc<Connection>,
    mut stream: TlsStream<TcpStream>,
) {
    let marks = Arc::new(LastReadMarks::default());
    // Box the future, so that an idle connection does not reserve memory for a request.
    let service = service_fn(|request| -> BoxedReply {
        Box::pin(answer(
            broker.clone(),
            connection.clone(),
            marks.clone(),
            request,
        ))
    });
    let head = if connection.peer.is_some() {
        limits::HEAD
    } else {
        limits::ANONYMOUS_HEAD
    };
    match server(head)
        .serve_connection(TokioIo::new(&mut stream), service)
        .await
    {
        Ok(()) => linger(stream.into_inner().0).await,
        Err(error) if is_reset(&error) => marks.undo(),
        Err(_) => {}
    }
}

/// Whether the client reset the connection. The client's kernel does that when the client closes
/// the socket without reading the whole reply.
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

async fn refuse_over_limit(
    broker: &Broker,
    agent: Option<String>,
    mut stream: TlsStream<TcpStream>,
) {
    let limit = limits::AGENT_CONNECTIONS;
    let service = service_fn(|request: Request<Incoming>| {
        let mut pending = broker.audit.begin(request.uri().path(), agent.clone());
        let message = format!("you have {limit} requests in flight; wait for one to end");
        let outcome = Err(Reason::TooManyRequests.because(message));
        std::future::ready(Ok::<_, Infallible>(finish(&mut pending, outcome, None)))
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

fn audit_bad_certificate(broker: &Broker, error: &io::Error) {
    if let Some(rustls::Error::InvalidCertificate(cause)) =
        error.get_ref().and_then(|inner| inner.downcast_ref())
    {
        let refusal = Reason::BadCertificate
            .because(format!("the client's certificate was refused: {cause}"));
        broker.audit.begin("handshake", None).finish(Err(refusal));
    }
}
