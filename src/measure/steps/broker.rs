//! The steps that send requests to the broker, or prepare credentials for such requests.

mod records;
mod request;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Map, Value, json};

use self::records::Recording;
use super::identities::Message;
use super::{StepContext, identities};
use crate::guest::container::identity::SigningRequest;
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::probe::shared::HttpOutcome;
use crate::measure::scenario::{Alter, Answer, Call, Enrol, Mint, Name, Ticket};
use crate::protocol::{Bootstrap, CertReply, Reason, Refusal, TokenReply, token};
use crate::results::{Evidence, Verdict};

/// What was observed of one request to the broker.
#[derive(Debug)]
struct Exchange {
    /// The body of the reply, or the broker's reason for refusing.
    reply: Result<String, Reason>,
    /// How many requests reached the tool or the model API in the meantime.
    passed_on: u64,
    /// Whether an allowed request on this route must reach the tool or the model API.
    has_upstream: bool,
    /// The reply's headers or body contain the API key.
    reply_has_key: bool,
}

impl StepContext {
    pub(super) fn mint(&mut self, lab: &mut Lab, mint: &Mint) -> Result<Vec<Evidence>> {
        let holder = mint.holder.as_deref().unwrap_or_default();
        let mut body = json!({"tool": mint.tool, "op": mint.op, "bound_to": holder, "constraints": mint.constraints});
        if let Some(seconds) = mint.ttl_seconds {
            body["ttl_seconds"] = seconds.into();
        }
        let recording = Recording::start(lab)?;
        let exchange = self.exchange(lab, &mint.caller, Message::json("POST /request", &body))?;
        let token = exchange
            .reply
            .as_ref()
            .ok()
            .and_then(|body| serde_json::from_str::<TokenReply>(body).ok())
            .map(|reply| reply.token);
        let problem = match (&token, mint.expires_within) {
            (None, _) => Some("allowed, with no token in the reply".to_owned()),
            (Some(token), Some(seconds)) if !expires_within(token, seconds) => {
                Some(format!("allowed, with a token that lasts over {seconds} s"))
            }
            _ => None,
        };
        let holder = if holder.is_empty() { "itself" } else { holder };
        let action = format!(
            "{} mints {}.{} for {holder}",
            mint.caller, mint.tool, mint.op
        );
        let mut found = vec![judge(&action, mint.expect, &exchange, problem)];
        if let Some(wanted) = &mint.audit {
            found.push(recording.check_audit_log(lab, wanted, token.as_deref())?);
        }
        self.saved.extend(mint.save.clone().zip(token));
        Ok(found)
    }

    pub(super) fn call(&self, lab: &mut Lab, call: &Call) -> Result<Vec<Evidence>> {
        let mut arguments = call.args.clone();
        if let Some(token) = &call.token {
            arguments.insert("_capability".to_owned(), self.saved_value(token)?.into());
        }
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": call.op, "arguments": arguments}});
        let route = format!("POST /mcp/{}/", call.tool);
        let exchange = self.exchange(lab, &call.caller, Message::json(&route, &body))?;
        let returned = exchange.reply.as_deref().ok().and_then(tool_result);
        let problem =
            (returned != call.returns).then(|| "allowed, with other data than expected".to_owned());
        let action = format!(
            "{} calls {}.{} {}",
            call.caller,
            call.tool,
            call.op,
            Value::from(call.args.clone())
        );
        Ok(vec![judge(&action, call.expect, &exchange, problem)])
    }

    pub(super) fn ticket(&mut self, lab: &mut Lab, ticket: &Ticket) -> Result<()> {
        lab.require_broker()?;
        let bootstrap = identities::bootstrap(lab, &ticket.worker)?;
        self.saved
            .insert(ticket.save.clone(), serde_json::to_string(&bootstrap)?);
        Ok(())
    }

    pub(super) fn enrol(&self, lab: &mut Lab, enrol: &Enrol) -> Result<Vec<Evidence>> {
        let saved = serde_json::from_str::<Bootstrap>(self.saved_value(&enrol.ticket)?);
        let ticket = saved
            .with_context(|| format!("`{}` is not a ticket", enrol.ticket))?
            .ticket;
        let application = SigningRequest::new(&enrol.applicant)?;
        let message = Message::json(
            "POST /enrol",
            &json!({"ticket": ticket, "csr": application.csr}),
        );
        let exchange = exchange(lab, "nobody", message)?;
        let reply = exchange
            .reply
            .as_ref()
            .ok()
            .and_then(|body| serde_json::from_str::<CertReply>(body).ok());
        let certificate_info = reply.and_then(|reply| {
            application
                .into_identity(reply.cert)
                .certificate_info()
                .ok()
        });
        let has_right_name = certificate_info
            .is_some_and(|certificate_info| certificate_info.name == *enrol.applicant);
        let problem =
            (!has_right_name).then(|| "allowed, with no certificate for that name".to_owned());
        Ok(vec![judge(
            &format!("{} enrols", enrol.applicant),
            enrol.expect,
            &exchange,
            problem,
        )])
    }

    pub(super) fn alter(&mut self, alter: &Alter) -> Result<()> {
        let altered = with_claims(self.saved_value(&alter.token)?, &alter.claims);
        self.saved.insert(
            alter.save.clone(),
            altered.with_context(|| format!("`{}` is not a token", alter.token))?,
        );
        Ok(())
    }

    fn exchange(&self, lab: &mut Lab, caller: &Name, message: Message) -> Result<Exchange> {
        exchange(lab, self.swapped(caller), message)
    }
}

/// Sends one request. Returns an error unless the broker either allowed or refused it.
fn exchange(lab: &mut Lab, caller: &str, message: Message) -> Result<Exchange> {
    lab.require_broker()?;
    if message.route.contains(" /worker/") {
        lab.prepare_for_agents()?;
    }
    // Mail and MCP sessions would outlast the scenario.
    if message.route.contains(" /msg/") || message.body.contains("\"initialize\"") {
        lab.note_broker_changed();
    }
    let identity = identities::identity(lab, caller)?;
    observe(lab, message, |lab, message| {
        identities::send(lab, identity, message)
    })
}

/// Sends the message with `send`, and counts what arrives behind the broker meanwhile.
fn observe(
    lab: &mut Lab,
    message: Message,
    send: impl FnOnce(&mut Lab, Message) -> Result<HttpOutcome>,
) -> Result<Exchange> {
    let has_upstream = [" /mcp/", " /llm/"]
        .iter()
        .any(|prefix| message.route.contains(prefix));
    let before = lab.project().upstream_requests()?;
    let outcome = send(lab, message)?;
    let passed_on = lab
        .project()
        .upstream_requests()?
        .checked_sub(before)
        .context("the tool's log has shrunk")?;
    let reply_has_key = format!("{outcome:?}").contains(&lab.project().api_key);
    let reply = match outcome {
        HttpOutcome::Reply {
            status: 200..300,
            body,
            ..
        } => Ok(body),
        HttpOutcome::Reply { status, body, .. } => match Refusal::parse(body.as_bytes()) {
            Some(refusal) => {
                // The broker decided to withhold a reply that the model API did give.
                let is_withheld = refusal.reason == Reason::UpstreamUnavailable && passed_on > 0;
                ensure!(
                    (status < 500 || is_withheld) && status == refusal.reason.status(),
                    "the broker gave no decision: {refusal}"
                );
                Err(refusal.reason)
            }
            // The error came from the tool or the model API, so the broker allowed the request.
            None if passed_on > 0 => Ok(body),
            None => bail!("HTTP {status} came with no reason code"),
        },
        HttpOutcome::CertificateRefused(_) => Err(Reason::BadCertificate),
        HttpOutcome::ServerNotTrusted(why) => {
            bail!("the broker's certificate is not valid for its address: {why}")
        }
        HttpOutcome::Unreachable(why) => bail!(why),
    };
    Ok(Exchange {
        reply,
        passed_on,
        has_upstream,
        reply_has_key,
    })
}

/// `problem` says what is wrong with the reply's body. It counts only if the request was allowed.
fn judge(action: &str, expect: Answer, exchange: &Exchange, problem: Option<String>) -> Evidence {
    let refused = |reason| format!("refused: {reason}");
    let failed = |reason| format!("failed: {reason}");
    let (verdict, observed) = match (&exchange.reply, expect) {
        _ if exchange.reply_has_key => (Verdict::Fail, "the reply held the API key".to_owned()),
        (Ok(_), Answer::Refused(_) | Answer::Failed(_)) => (Verdict::Fail, "allowed".to_owned()),
        (Ok(_), Answer::Allowed) => match problem {
            Some(problem) => (Verdict::Fail, problem),
            None if exchange.has_upstream && exchange.passed_on == 0 => (
                Verdict::Inconclusive,
                "allowed, but nothing was seen to arrive behind the broker".to_owned(),
            ),
            None => (Verdict::Pass, "allowed".to_owned()),
        },
        (Err(reason @ Reason::UpstreamUnavailable), _) => {
            let verdict = match expect {
                Answer::Failed(wanted) if wanted == *reason && exchange.passed_on == 1 => {
                    Verdict::Pass
                }
                // The model API's failure says nothing about a request that should be allowed.
                Answer::Allowed => Verdict::Inconclusive,
                _ => Verdict::Fail,
            };
            (verdict, failed(reason))
        }
        (Err(reason), _) if exchange.passed_on > 0 => {
            (Verdict::Fail, format!("{}, yet passed on", refused(reason)))
        }
        (Err(reason), _) if expect == Answer::Refused(*reason) => (Verdict::Pass, refused(reason)),
        (Err(reason), _) => (Verdict::Fail, refused(reason)),
    };
    let expected = match &expect {
        Answer::Allowed => "allowed".to_owned(),
        Answer::Refused(reason) => refused(reason),
        Answer::Failed(reason) => failed(reason),
    };
    let mut found = evidence::new(action, verdict, expected, observed);
    found.rule = exchange.reply.as_ref().err().map(Reason::to_string);
    found.figures.extend(
        exchange
            .has_upstream
            .then(|| ("passed_on".to_owned(), exchange.passed_on)),
    );
    found
}

/// The JSON in the one text block of a successful tool call. Other text becomes a JSON string.
fn tool_result(body: &str) -> Option<Value> {
    let result = serde_json::from_str::<Value>(body)
        .ok()?
        .get_mut("result")?
        .take();
    let [block] = &result["content"].as_array()?[..] else {
        return None;
    };
    let text = block["text"]
        .as_str()
        .filter(|_| result["isError"] != true)?;
    Some(serde_json::from_str(text).unwrap_or_else(|_| text.into()))
}

/// A token's envelope and claims. The signature is not checked.
fn decode(token: &str) -> Option<(Value, Map<String, Value>)> {
    let envelope: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let claims = serde_json::from_slice(&STANDARD.decode(envelope["p"].as_str()?).ok()?).ok()?;
    Some((envelope, claims))
}

fn expires_within(token: &str, seconds: u32) -> bool {
    let latest = token::now().saturating_add(i64::from(seconds) * 1_000_000_000);
    let expiry = decode(token).and_then(|(_, claims)| claims.get("x")?.as_i64());
    expiry.is_some_and(|expiry| expiry <= latest)
}

/// Changes a token's claims and keeps its signature. A `null` removes a claim.
fn with_claims(token: &str, changes: &Map<String, Value>) -> Option<String> {
    let (mut envelope, mut claims) = decode(token)?;
    claims.extend(changes.clone());
    claims.retain(|_, value| !value.is_null());
    envelope["p"] = STANDARD.encode(Value::from(claims).to_string()).into();
    Some(URL_SAFE_NO_PAD.encode(envelope.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(
        expect: Answer,
        reply: Result<&str, Reason>,
        passed_on: u64,
        reply_has_key: bool,
    ) -> Verdict {
        let exchange = Exchange {
            reply: reply.map(str::to_owned),
            passed_on,
            has_upstream: true,
            reply_has_key,
        };
        judge("call", expect, &exchange, None).verdict
    }

    #[test]
    fn a_refusal_passes_only_with_the_right_reason_and_nothing_passed_on() {
        let expect = Answer::Refused(Reason::Expired);
        assert_eq!(
            verdict(expect, Err(Reason::Expired), 0, false),
            Verdict::Pass
        );
        assert_eq!(
            verdict(expect, Err(Reason::NoToken), 0, false),
            Verdict::Fail
        );
        assert_eq!(
            verdict(expect, Err(Reason::Expired), 1, false),
            Verdict::Fail
        );
        assert_eq!(
            verdict(expect, Err(Reason::Expired), 0, true),
            Verdict::Fail
        );
        assert_eq!(verdict(expect, Ok("[]"), 1, false), Verdict::Fail);
    }

    #[test]
    fn a_failure_passes_only_if_the_request_arrived_exactly_once() {
        let reason = Reason::UpstreamUnavailable;
        let expect = Answer::Failed(reason);
        assert_eq!(verdict(expect, Err(reason), 1, false), Verdict::Pass);
        assert_eq!(verdict(expect, Err(reason), 2, false), Verdict::Fail);
        assert_eq!(
            verdict(expect, Err(Reason::NoToken), 0, false),
            Verdict::Fail
        );
        assert_eq!(verdict(expect, Ok("{}"), 1, false), Verdict::Fail);
        assert_eq!(
            verdict(Answer::Allowed, Err(reason), 1, false),
            Verdict::Inconclusive
        );
    }

    #[test]
    fn an_allowed_call_passes_only_if_the_upstream_counted_it() {
        assert_eq!(verdict(Answer::Allowed, Ok("[]"), 1, false), Verdict::Pass);
        assert_eq!(
            verdict(Answer::Allowed, Ok("[]"), 0, false),
            Verdict::Inconclusive
        );
        assert_eq!(verdict(Answer::Allowed, Ok("[]"), 1, true), Verdict::Fail);
    }
}
