//! The reference tool's MCP endpoint. The tool checks each token again, because any process on the
//! host can reach its port.

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::net::TcpListener;

use super::tables::Tables;
use crate::protocol::admin::{AdminReply, AdminRequest};
use crate::protocol::http::Body;
use crate::protocol::rpc::{Call, Message};
use crate::protocol::token::Claims;
use crate::protocol::{
    CALLER_HEADER, EpochReply, Reason, Refusal, RegisterReply, RegisteredOperation, Registration,
    http, quoted, rpc,
};

const OP: &str = "read";
const ADMIN_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_BODY: usize = 4 << 20;

pub struct Server {
    name: String,
    admin: SocketAddr,
    public_key: Vec<u8>,
    tables: Tables,
    log: Option<File>,
}

impl Server {
    pub async fn register(
        name: String,
        backend: &str,
        admin: SocketAddr,
        tables: Tables,
        log: Option<File>,
    ) -> Result<Self> {
        let caveat_param = ["table", "filter"].map(|key| (key.to_owned(), key.to_owned()));
        let registration = Registration {
            name: name.clone(),
            backend: backend.to_owned(),
            operations: Some(vec![RegisteredOperation {
                name: OP.into(),
                caveat_param: Some(caveat_param.into()),
            }]),
            first_party: Some(true),
            allowed_values: None,
        };
        let body = serde_json::to_string(&registration)?;
        let reply: RegisterReply = ask_broker(admin, Method::POST, "/register", body)
            .await
            .with_context(|| {
                format!("cannot register as {name} (see -name) with the broker at {admin}")
            })?;
        Ok(Self {
            name,
            admin,
            public_key: hex::decode(reply.public_key)?,
            tables,
            log,
        })
    }

    pub async fn listen(self, backend: &str) -> Result<()> {
        let listener = TcpListener::bind(backend)
            .await
            .with_context(|| format!("cannot listen on {backend}"))?;
        let server = Arc::new(self);
        loop {
            let stream = TokioIo::new(http::accept(&listener).await);
            let server = server.clone();
            tokio::spawn(async move {
                let service = service_fn(|request| async {
                    Ok::<_, Infallible>(
                        server
                            .answer(request)
                            .await
                            .unwrap_or_else(|refusal| http::refuse(&refusal)),
                    )
                });
                let _ = http1::Builder::new()
                    .serve_connection(stream, service)
                    .await;
            });
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let (head, body) = request.into_parts();
        let caller = head
            .headers
            .get(CALLER_HEADER)
            .and_then(|name| name.to_str().ok())
            .unwrap_or_default();
        if let Some(mut log) = self.log.as_ref() {
            let line = format!(
                "{} {} {}\n",
                jiff::Timestamp::now(),
                head.method,
                quoted(caller)
            );
            // Refuse the request if it cannot be logged. Scenarios take a missing line as proof
            // that no request arrived.
            log.write_all(line.as_bytes()).map_err(|error| {
                Reason::Internal.because(format!("the tool cannot write its log: {error}"))
            })?;
        }
        if head.method != Method::POST {
            return Err(Reason::WrongHttpMethod.because("this tool has no sessions; use POST"));
        }
        let body = http::read(body, MAX_BODY).await?;
        let message = Message::parse(&body)?;
        let (Some(id), Some(method)) = (message.id, message.method.as_deref()) else {
            return Ok(http::empty(StatusCode::ACCEPTED));
        };
        let outcome = match (method, &message.call) {
            (_, Some(call)) => {
                self.check(caller, call).await?;
                Ok(match self.read(call) {
                    Ok(rows) => rpc::text_result(&rows, false),
                    Err(error) => rpc::text_result(&format!("{error:#}"), true),
                })
            }
            ("initialize", _) => Ok(rpc::initialize_result("lever-tool-db", &body)),
            ("ping", _) => Ok(json!({})),
            ("tools/list", _) => Ok(listing()),
            _ => Err(rpc::no_such_method(method)),
        };
        Ok(http::json_text(rpc::reply(id, outcome)))
    }

    async fn check(&self, caller: &str, call: &Call<'_>) -> Result<(), Refusal> {
        if call.op != OP {
            return Err(Reason::UnknownOperation.because(format!("this tool has only {OP}")));
        }
        let token = call
            .token
            .as_deref()
            .ok_or_else(|| Reason::NoToken.because("call through the broker"))?;
        let claims = Claims::verify(token, &self.public_key)?;
        let reply = ask_broker(self.admin, Method::GET, "/epoch", String::new()).await;
        let EpochReply { epoch, .. } = reply.map_err(|error| {
            Reason::Internal.because(format!("the tool cannot learn the epoch: {error:#}"))
        })?;
        claims.covers(caller, &self.name, OP, epoch)?;
        call.meets(&claims, |key| key)
    }

    fn read(&self, call: &Call) -> Result<String> {
        let text = |name| {
            let given = call.arguments.get(name);
            given
                .map(|value| {
                    value
                        .scalar()
                        .with_context(|| format!("{name} must be a string"))
                })
                .transpose()
        };
        let table = text("table")?.context("give the argument table")?;
        Ok(serde_json::to_string(
            &self.tables.read(&table, text("filter")?.as_deref())?,
        )?)
    }
}

async fn ask_broker<T: DeserializeOwned>(
    admin: SocketAddr,
    method: Method,
    path: &str,
    body: String,
) -> Result<T> {
    let request = AdminRequest {
        method,
        path,
        token: None,
        body,
    };
    let AdminReply { status, body } = request.send(admin, ADMIN_TIMEOUT).await?;
    if status == 200 {
        return Ok(serde_json::from_slice(&body)?);
    }
    Err(Refusal::parse(&body).map_or_else(|| anyhow!("HTTP {status}"), anyhow::Error::new))
}

fn listing() -> serde_json::Value {
    json!({ "tools": [{
        "name": OP,
        "description": "Read the rows of a table that belong to one owner.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "table": { "type": "string", "description": "The table's name." },
                "filter": { "type": "string", "description": "The owner. Without it, every row is read." },
            },
            "required": ["table"],
        },
    }]})
}
