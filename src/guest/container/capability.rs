//! The MCP server on stdio through which a model asks the broker for tokens.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::client::Client;
use super::enrol::IdentityStore;
use crate::protocol::json::{Member, Object};
use crate::protocol::rpc::{Call, Message};
use crate::protocol::{MintRequest, TokenReply, quoted, rpc};

const MAX_LINE: u64 = 1 << 20;

/// Caches a client, and with it a connection, until the saved certificate changes.
struct Broker {
    home: IdentityStore,
    cached: Option<(String, Client)>,
}

impl Broker {
    async fn client(&mut self) -> Result<Client> {
        let Some(saved) = self.home.saved_identity()? else {
            return self.home.current_client().await;
        };
        if let Some((_, client)) = self.cached.as_ref().filter(|(cert, _)| *cert == saved.cert) {
            return Ok(client.clone());
        }
        let client = self.home.client(&saved)?;
        self.cached = Some((saved.cert, client.clone()));
        Ok(client)
    }
}

pub async fn serve(home: IdentityStore) -> Result<()> {
    let mut broker = Broker { home, cached: None };
    let (mut input, mut output) = (BufReader::new(tokio::io::stdin()), tokio::io::stdout());
    loop {
        let mut line = Vec::new();
        let length = (&mut input)
            .take(MAX_LINE)
            .read_until(b'\n', &mut line)
            .await?;
        if length == 0 {
            return Ok(());
        }
        ensure!(
            (length as u64) < MAX_LINE,
            "a message is over {MAX_LINE} bytes"
        );
        if let Some(reply) = answer(&mut broker, line.trim_ascii()).await {
            output.write_all(format!("{reply}\n").as_bytes()).await?;
            output.flush().await?;
        }
    }
}

async fn answer(broker: &mut Broker, line: &[u8]) -> Option<String> {
    let message = match Message::parse(line) {
        Ok(message) => message,
        Err(_) if line.is_empty() => return None,
        Err(refusal) => {
            let id = serde_json::from_slice::<Value>(line)
                .ok()
                .and_then(|message| message.get("id").cloned());
            return Some(rpc::reply(
                &id.unwrap_or_default().to_string(),
                Err((-32600, refusal.to_string())),
            ));
        }
    };
    let id = message.id?;
    let outcome = match (message.method.as_deref()?, &message.call) {
        (_, Some(call)) => Ok(match mint(broker, call).await {
            Ok(token) => rpc::text_result(&token, false),
            Err(error) => rpc::text_result(&format!("{error:#}"), true),
        }),
        ("initialize", _) => Ok(rpc::initialize_result("lever-capability", line)),
        ("ping", _) => Ok(json!({})),
        ("tools/list", _) => Ok(listing()),
        (method, _) => Err(rpc::no_such_method(method)),
    };
    Some(rpc::reply(id, outcome))
}

async fn mint(broker: &mut Broker, call: &Call<'_>) -> Result<String> {
    let wanted = read_arguments(call)?;
    let TokenReply { token } = broker.client().await?.post("/request", &wanted).await?;
    Ok(token)
}

/// Converts a tool call to a mint request. Any unknown argument becomes a constraint, so a
/// misspelling can only narrow the token.
fn read_arguments(call: &Call) -> Result<MintRequest> {
    let holder_field = match &*call.op {
        "request" => "bound_to",
        "delegate" => "to",
        other => bail!(
            "there is no tool {}; use request or delegate",
            quoted(other)
        ),
    };
    let (mut wanted, mut constraints) = (MintRequest::default(), BTreeMap::new());
    let mut constrain = |member: &Member| {
        let key = quoted(&member.key);
        let value = member
            .scalar()
            .with_context(|| format!("the constraint {key} must be a string, number or boolean"))?;
        ensure!(
            constraints
                .insert(member.key.to_string(), value.into_owned())
                .is_none(),
            "{key} is given twice"
        );
        Ok(())
    };
    for member in &call.arguments.members {
        let text = || {
            member
                .string()
                .map(String::from)
                .with_context(|| format!("{} must be a string", member.key))
        };
        match &*member.key {
            "tool" => wanted.tool = text()?,
            "op" => wanted.op = text()?,
            field if field == holder_field => wanted.bound_to = text()?,
            "constraints" if member.raw == "null" => {}
            "constraints" => {
                let object = Object::parse(member.raw.as_bytes(), &[])
                    .context("constraints must be an object")?;
                object.members.iter().try_for_each(&mut constrain)?;
            }
            _ => constrain(member)?,
        }
    }
    ensure!(
        !wanted.tool.is_empty() && !wanted.op.is_empty(),
        "give both tool and op"
    );
    ensure!(
        call.op == "request" || !wanted.bound_to.is_empty(),
        "give the argument `to`, which names the agent that will hold the token"
    );
    Ok(MintRequest {
        constraints: Some(constraints),
        ..wanted
    })
}

fn listing() -> Value {
    let tool = json!({ "type": "string", "description": "The brokered tool, such as db." });
    let op = json!({ "type": "string", "description": "Its operation, such as read." });
    let to = json!({ "type": "string", "description": "The agent that will hold the token." });
    let constraints = json!({
        "type": "object",
        "description": "Arguments that every call must pass, with these exact values.",
        "additionalProperties": { "type": "string" },
    });
    json!({ "tools": [
        {
            "name": "request",
            "description": "Get a token for your own use. Pass it to the tool as the argument _capability.",
            "inputSchema": {
                "type": "object",
                "properties": { "tool": tool, "op": op, "constraints": constraints },
                "required": ["tool", "op"],
            },
        },
        {
            "name": "delegate",
            "description": "Get a token that only another agent can use. Send it to that agent yourself.",
            "inputSchema": {
                "type": "object",
                "properties": { "tool": tool, "op": op, "to": to, "constraints": constraints },
                "required": ["tool", "op", "to"],
            },
        },
    ]})
}
