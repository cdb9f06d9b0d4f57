//! The `/msg/...` routes, which decide who may send and read which messages.

use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Request, Response};
use serde_json::json;

use super::LastReadMarks;
use crate::host::broker::Broker;
use crate::host::broker::audit::AuditEntry;
use crate::host::broker::auth::caller::Caller;
use crate::host::broker::listen::request::read_json_body;
use crate::protocol::agents::{
    AckRequest, Events, ListRequest, OPERATOR, SendRequest, WaitRequest,
};
use crate::protocol::http::Body;
use crate::protocol::{Reason, Refusal, http};

const MAX_WAIT: Duration = Duration::from_secs(600);

pub async fn route(
    caller: &Caller<'_>,
    verb: &str,
    request: Request<Incoming>,
    entry: &mut AuditEntry,
    last_marks: &LastReadMarks,
) -> Result<Response<Body>, Refusal> {
    let (mail, me) = (&caller.broker.mail, &caller.agent.name);
    let events = match verb {
        "send" => return send(caller.broker, me, read_json_body(request).await?, entry).await,
        "list" => {
            let ListRequest { all, worker, peek } = read_json_body(request).await?;
            let own = worker.is_empty() || worker == *me;
            entry.subject = (!own).then(|| worker.clone());
            if !own && *me != caller.rules.config.manager.agent.name {
                return Err(
                    Reason::NotManager.because("only the manager can see another agent's messages")
                );
            }
            let owner = if own {
                me
            } else {
                &caller.rules.agent(&worker)?.name
            };
            let (events, marks) = mail.inbox(owner).list(all, own && !peek).await?;
            last_marks.set(marks);
            events
        }
        "ack" => {
            let AckRequest { through } = read_json_body(request).await?;
            mail.inbox(me)
                .with(move |mailbox| mailbox.mark_read(through))
                .await?;
            return Ok(http::json(&json!({"ok": true})));
        }
        "wait" => {
            let WaitRequest { after } = read_json_body(request).await?;
            tokio::time::timeout(MAX_WAIT, mail.inbox(me).wait(after))
                .await
                .unwrap_or(Ok(Vec::new()))?
        }
        _ => return Err(Reason::UnknownRoute.because("use /msg/send, list, ack or wait")),
    };
    Ok(http::json(&Events { events }))
}

/// Returns all of an agent's messages, and marks none as read.
pub async fn list_for_operator(broker: &Broker, agent: &str) -> Result<Response<Body>, Refusal> {
    let rules = broker.rules();
    let inbox = broker.mail.inbox(&rules.agent(agent)?.name);
    let (events, _) = inbox.list(true, false).await?;
    Ok(http::json(&Events { events }))
}

pub async fn send(
    broker: &Broker,
    from: &str,
    message: SendRequest,
    entry: &mut AuditEntry,
) -> Result<Response<Body>, Refusal> {
    let rules = broker.rules();
    let manager = &rules.config.manager.agent.name;
    let to = match message.to.strip_prefix("agent:").unwrap_or(&message.to) {
        "manager" | "user:manager" => manager,
        name => name,
    };
    entry.subject = Some(to.to_owned());
    let to = &rules.agent(to)?.name;
    broker.ledger.refuse_revoked(to)?;
    let between_workers = from != OPERATOR && from != manager && to != manager && to != from;
    if between_workers && !rules.config.broker.worker_to_worker {
        return Err(Reason::MessagingDisabled
            .because("workers may not message each other; tell the manager"));
    }
    broker.mail.inbox(to).add(from.to_owned(), message).await?;
    Ok(http::json(&json!({"ok": true})))
}
