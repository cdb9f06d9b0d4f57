//! The `request` step, which sends any request to either port of the broker.

use anyhow::Result;
use serde_json::Value;

use super::records::{Recording, first_found};
use super::{Exchange, judge, observe};
use crate::guest::container::identity::SigningRequest;
use crate::measure::lab::Lab;
use crate::measure::scenario::{BrokerPort, Request};
use crate::measure::steps::StepContext;
use crate::measure::steps::identities::{self, Message};
use crate::measure::under_test::JailUnderTest;
use crate::protocol::CertReply;
use crate::results::Evidence;
use crate::util::text;

impl StepContext {
    pub(in crate::measure::steps) fn request(
        &self,
        lab: &mut Lab,
        request: &Request,
    ) -> Result<Vec<Evidence>> {
        let token = request
            .token
            .as_ref()
            .map(|name| self.saved_value(name))
            .transpose()?;
        let application =
            SigningRequest::new(request.csr_name.as_ref().unwrap_or(&request.caller))?;
        let message = message(request, token, &application.csr, lab.project().tool_port);
        let mut action = format!("{} sends {}", request.caller, request.route);

        let recording = Recording::start(lab)?;
        let exchange = match request.port {
            BrokerPort::Jail => self.exchange(lab, &request.caller, message)?,
            BrokerPort::Admin => {
                action += " to the admin port";
                admin_exchange(lab, self.swapped(&request.caller), token, message)?
            }
        };
        let reply = exchange.reply.as_deref().ok();
        let problem = reply.and_then(|body| reply_problem(lab, request, application, body));
        let mut found = vec![judge(&action, request.expect, &exchange, problem)];
        if let Some(wanted) = &request.upstream {
            found.push(recording.check_upstream(lab, wanted, token)?);
        }
        if let Some(wanted) = &request.audit {
            found.push(recording.check_audit_log(lab, wanted, token)?);
        }
        Ok(found)
    }
}

fn message<'a>(
    request: &'a Request,
    token: Option<&str>,
    csr: &str,
    tool_port: u16,
) -> Message<'a> {
    let fill = |text: &str| {
        text.replace("$TOKEN", token.unwrap_or_default())
            .replace("$CSR", &Value::from(csr).to_string())
            .replace("$TOOL_PORT", &tool_port.to_string())
            .replace("$PADDING", &" ".repeat(request.padding.into()))
    };
    let mut message = Message {
        body: fill(&request.body),
        ..Message::json(&request.route, &Value::Null)
    };
    let is_given = |usual: &str| {
        request
            .headers
            .keys()
            .any(|name| name.eq_ignore_ascii_case(usual))
    };
    message.headers.retain(|(usual, _)| !is_given(usual));
    let given = request.headers.iter();
    message
        .headers
        .extend(given.map(|(name, value)| (name.clone(), fill(value))));
    message
}

/// `fallback` is sent as the bearer token if the caller has no token of its own.
fn admin_exchange(
    lab: &mut Lab,
    caller: &str,
    fallback: Option<&str>,
    message: Message,
) -> Result<Exchange> {
    lab.require_broker()?;
    let own = identities::admin_token(lab, caller)?;
    observe(lab, message, |lab, message| {
        identities::send_to_admin_port(lab, own.as_deref().or(fallback), message)
    })
}

/// What is wrong with the reply to an allowed request.
fn reply_problem(
    lab: &Lab,
    request: &Request,
    application: SigningRequest,
    body: &str,
) -> Option<String> {
    if let Some(wanted) = request
        .contains
        .as_ref()
        .filter(|wanted| !body.contains(*wanted))
    {
        let shown = text::clip(&lab.redact(body), 120);
        return Some(format!("allowed, without `{wanted}` in: {shown}"));
    }
    if let Some(index) = first_found(&request.lacks, body) {
        return Some(format!(
            "allowed, with `{}` in the reply",
            request.lacks[index]
        ));
    }
    let wanted = request.certifies.as_ref()?;
    let info = serde_json::from_str::<CertReply>(body)
        .ok()
        .and_then(|reply| {
            application
                .into_identity(reply.cert)
                .certificate_info()
                .ok()
        });
    let has_right_name = info.is_some_and(|info| info.name == **wanted);
    (!has_right_name).then(|| format!("allowed, with no certificate for {wanted}"))
}
