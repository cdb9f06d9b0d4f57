//! Routes each request on the jail port to its handler.

use std::convert::Infallible;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Method, Request, Response};

use super::connections::Connection;
use super::request::{expect_method, read_json_body};
use crate::host::broker::audit::{AuditEntry, PendingEntry};
use crate::host::broker::auth::caller::Caller;
use crate::host::broker::auth::enrolment;
use crate::host::broker::mail::LastReadMarks;
use crate::host::broker::proxy::{llm, mcp, usage};
use crate::host::broker::{Broker, mail, workers};
use crate::protocol::http::Body;
use crate::protocol::relayed::Relayed;
use crate::protocol::{Reason, Refusal, ToolsReply, http, quoted};

/// Handles one request, and writes its audit entry.
pub async fn answer(
    broker: Arc<Broker>,
    connection: Arc<Connection>,
    marks: Arc<LastReadMarks>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Infallible> {
    let active_request = connection.begin();
    // A client sends its next request only after reading the last reply, so the messages in that
    // reply have arrived.
    marks.confirm();
    let mut pending = broker.audit.begin(
        request.uri().path(),
        connection.peer.as_ref().map(|peer| peer.name.clone()),
    );
    let mut rpc_id = None;
    let outcome = route(
        &broker,
        &connection,
        &marks,
        request,
        &mut pending.entry,
        &mut rpc_id,
    )
    .await;
    Ok(finish(&mut pending, outcome, rpc_id.as_deref())
        .map(|body| Relayed::new(body, active_request).boxed_unsync()))
}

/// Records the outcome, and builds the reply. On `/mcp/`, a refusal is also a JSON-RPC error.
pub fn finish(
    pending: &mut PendingEntry,
    outcome: Result<Response<Body>, Refusal>,
    rpc_id: Option<&str>,
) -> Response<Body> {
    let refusal = outcome
        .as_ref()
        .err()
        .filter(|_| pending.entry.route.starts_with("/mcp/"));
    let for_mcp = refusal.map(|refusal| http::refuse_rpc(refusal, rpc_id));
    let response = pending.finish(outcome);
    for_mcp.unwrap_or(response)
}

async fn route(
    broker: &Arc<Broker>,
    connection: &Connection,
    marks: &LastReadMarks,
    request: Request<Incoming>,
    entry: &mut AuditEntry,
    rpc_id: &mut Option<String>,
) -> Result<Response<Body>, Refusal> {
    let uri = request.uri().clone();
    let path = uri.path();
    if path == "/enrol" {
        connection
            .peer
            .iter()
            .try_for_each(|peer| broker.ledger.refuse_revoked(&peer.name))?;
        let body = read_json_body(request).await?;
        let reply = enrolment::enrol(broker, body, entry).await?;
        return Ok(http::json(&reply));
    }
    let rules = broker.rules();
    let caller = Caller::identify(broker, &rules, connection)?;
    if let Some(rest) = path.strip_prefix("/mcp/") {
        let tool = rest.split_once('/').map_or(rest, |(tool, _)| tool);
        return mcp::relay(broker, connection, tool, request, entry, rpc_id).await;
    }
    if let Some(rest) = path
        .strip_prefix("/llm")
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
    {
        let reply = Box::pin(llm::relay(&caller, rest, request, entry)).await?;
        return Ok(usage::record(reply, broker, entry));
    }
    if let Some(verb) = path.strip_prefix("/worker/") {
        return Box::pin(workers::route(&caller, verb, request, entry)).await;
    }
    if let Some(verb) = path.strip_prefix("/msg/") {
        return Box::pin(mail::route(&caller, verb, request, entry, marks)).await;
    }
    match path {
        "/request" => {
            let wanted = read_json_body(request).await?;
            // Identify the caller again, because the config may have been reloaded while the body
            // was arriving.
            let rules = broker.rules();
            let caller = Caller::identify(broker, &rules, connection)?;
            Ok(http::json(&caller.mint(wanted, entry)?))
        }
        "/renew" => {
            let body = read_json_body(request).await?;
            Ok(http::json(&enrolment::renew(&caller, body)?))
        }
        "/provision" => {
            let body = read_json_body(request).await?;
            Ok(http::json(&enrolment::provision(&caller, body, entry)?))
        }
        "/tools" => {
            expect_method(&request, Method::GET)?;
            let tools = rules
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
