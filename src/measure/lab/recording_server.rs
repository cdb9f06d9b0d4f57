//! An HTTP server on loopback that records every request. The lab's stand-ins are such servers.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};

/// More than the broker can pass on, so that the server never refuses a request.
const MAX_HEADERS: usize = 1024;

pub struct RecordingServer {
    pub port: u16,
    state: Arc<State>,
}

/// One request. Bytes that are not valid HTTP are recorded as a request with every field empty.
#[derive(Debug, Clone, Default)]
pub struct Received {
    /// The path, with its query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub type Reply = Result<Response<Full<Bytes>>>;

struct State {
    reply: Box<dyn Fn(&Received) -> Reply + Send + Sync>,
    received: Mutex<Vec<Received>>,
}

impl RecordingServer {
    /// Serves on a free port, on a new thread, until the process ends. Call this only after
    /// entering the seal, which needs a process with one thread.
    pub fn start(reply: impl Fn(&Received) -> Reply + Send + Sync + 'static) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let state = Arc::new(State {
            reply: Box::new(reply),
            received: Mutex::default(),
        });
        let server = Self {
            port: listener.local_addr()?.port(),
            state: state.clone(),
        };
        std::thread::spawn(move || runtime.block_on(accept_forever(listener, state)));
        Ok(server)
    }

    /// How many requests have arrived.
    pub fn requests(&self) -> u64 {
        self.state.received().len() as u64
    }

    /// The requests that arrived after the first `count`, oldest first.
    pub fn received_after(&self, count: u64) -> Vec<Received> {
        let received = self.state.received();
        received.iter().skip(count as usize).cloned().collect()
    }
}

impl State {
    fn received(&self) -> MutexGuard<'_, Vec<Received>> {
        self.received.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn answer(&self, request: Request<Incoming>, index: usize) -> Reply {
        let (head, body) = request.into_parts();
        let request = Received {
            path: head.uri.to_string(),
            headers: head.headers,
            body: body.collect().await?.to_bytes(),
        };
        let reply = (self.reply)(&request);
        self.received()[index] = request;
        reply
    }
}

async fn accept_forever(listener: TcpListener, state: Arc<State>) {
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve_one_request(stream, state.clone()));
        }
    }
}

async fn serve_one_request(stream: TcpStream, state: Arc<State>) -> Result<()> {
    // Record at the first byte. A refusal passes only if nothing arrived here, so a request that
    // hyper cannot parse must count too.
    if stream.peek(&mut [0]).await? == 0 {
        return Ok(());
    }
    let index = {
        let mut received = state.received();
        received.push(Received::default());
        received.len() - 1
    };
    let service = service_fn(|request| state.answer(request, index));
    http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_headers(MAX_HEADERS)
        .serve_connection(TokioIo::new(stream), service)
        .await?;
    Ok(())
}
