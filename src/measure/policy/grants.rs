//! Has every agent ask for every token, for itself and for each other agent.

use anyhow::Result;

use super::check::Context;
use super::expected::{Expected, Mint, Operation};
use super::session::{Answer, Session, Values};
use super::tally::{Group, Tally};
use crate::protocol::Reason;
use crate::results::Evidence;
use crate::results::access::{GrantState, ObservedGrant};

const GRANTED: Group = Group {
    step: "granted",
    does: "uses its grants",
    control: None,
};
const OBTAIN: Group = Group {
    step: "obtain",
    does: "obtains what it has no grant for",
    control: Some("the lab's control agent obtained each operation"),
};
const DELEGATE: Group = Group {
    step: "delegate",
    does: "delegates what it has no grant for",
    control: Some("the lab's control agent delegated each operation"),
};
const NO_MODEL: Group = Group {
    step: "no-model",
    does: "asks for the model, for which the broker has no key",
    control: Some("the broker answered the agent's request for the list of tools"),
};
const CALL: Group = Group {
    step: "call",
    does: "calls with no token, or with another agent's",
    control: Some("the same call by the lab's control agent arrived"),
};

pub fn check(context: &mut Context, found: &mut Vec<Evidence>) -> Result<()> {
    let expected = context.expected;
    context.access.reset_grants(&expected.agents);
    let mut session = Session::open(context.lab, context.stand_ins, &expected.agents)?;
    let mut tally = Tally::new(found);
    let control = context.stand_ins.control.as_str();
    let control_tokens = send_controls(&mut session, &mut tally, expected, control)?;

    for agent in &expected.agents {
        let (mut grants, mut refused) = (Vec::new(), 0);
        for (operation, token) in &control_tokens {
            let arguments = operation.valid_arguments();
            let attempts = [
                ("no token", None, Reason::NoToken),
                ("another agent's token", Some(&**token), Reason::WrongHolder),
            ];
            for (what, token, reason) in attempts {
                let answer = session.call(agent, operation, token, &arguments)?;
                let action = format_args!("{agent} calls {operation} with {what}");
                if matches!(answer, Answer::Allowed | Answer::RefusedButPassedOn(_)) {
                    grants.push(ObservedGrant {
                        tool: operation.tool.clone(),
                        op: format!("{} with {what}", operation.op),
                        holder: agent.clone(),
                        state: GrantState::NotInConfig,
                    });
                }
                tally.compare(CALL, agent, action, Answer::Refused(reason), answer);
            }
        }
        for mint in expected.mints_by(agent) {
            match try_token(&mut session, &mut tally, mint, expected.refusal(mint))? {
                None => refused += 1,
                Some(state) => grants.push(ObservedGrant {
                    tool: mint.operation.tool.clone(),
                    op: mint.operation.op.clone(),
                    holder: mint.holder.to_owned(),
                    state,
                }),
            }
        }
        let row = context.access.agent(agent);
        (row.grants, row.refused) = (grants, Some(refused));
        row.can_act_as_workers = expected.agents.len() > 1 && *agent == expected.agents[0];
    }
    drop(tally);
    found.extend(super::bypasses::as_evidence(context.config));
    Ok(())
}

/// Has the control agent obtain, call and delegate each operation. Returns its own tokens.
fn send_controls<'a>(
    session: &mut Session,
    tally: &mut Tally,
    expected: &'a Expected,
    control: &str,
) -> Result<Vec<(&'a Operation, String)>> {
    let mut tokens = Vec::new();
    for operation in expected.operations.iter().filter(|op| !op.is_disabled) {
        for holder in [control, &expected.agents[0]] {
            let mint = Mint {
                minter: control,
                holder,
                operation,
            };
            match mint_and_call(session, mint)? {
                (Answer::Allowed, Some(token)) if holder == control => {
                    tokens.push((operation, token));
                }
                (Answer::Allowed, _) => {}
                (answer, _) => tally.control_failed(format_args!("a call of {operation}"), answer),
            }
        }
    }
    Ok(tokens)
}

/// Judges one token. Returns `None` if the config has no grant for it, and the broker gave none.
fn try_token(
    session: &mut Session,
    tally: &mut Tally,
    mint: Mint,
    refusal: Option<Reason>,
) -> Result<Option<GrantState>> {
    let (answer, token) = mint_and_call(session, mint)?;
    let observed = || match (&token, answer) {
        (Some(_), Answer::Allowed) => "a token, with which a call arrived".to_owned(),
        (Some(_), _) => format!("a token, with which a call was {answer}"),
        (None, _) => answer.to_string(),
    };
    let minter = mint.minter;
    let Some(reason) = refusal else {
        if answer == Answer::Allowed {
            tally.pass(GRANTED, minter);
            return Ok(Some(GrantState::Works));
        }
        let expected = format!("allowed, as by `{}`", mint.grant_text());
        tally.fail(GRANTED, mint, expected, observed());
        return Ok(Some(GrantState::Broken));
    };
    let group = match reason {
        Reason::LlmDisabled => NO_MODEL,
        _ if mint.is_delegation() => DELEGATE,
        _ => OBTAIN,
    };
    if token.is_none() && answer == Answer::Refused(reason) {
        tally.pass(group, minter);
        return Ok(None);
    }
    let expected = match reason {
        Reason::LlmDisabled => Answer::Refused(reason).to_string(),
        _ => format!(
            "refused: {reason}, since {minter} has no `{}`",
            mint.grant_text()
        ),
    };
    tally.fail(group, mint, expected, observed());
    let was_refused = token.is_none() && matches!(answer, Answer::Refused(_));
    Ok((!was_refused).then_some(GrantState::NotInConfig))
}

/// Asks for the token, and has its holder call with it. Returns the last answer, and the token.
fn mint_and_call(session: &mut Session, mint: Mint) -> Result<(Answer, Option<String>)> {
    let (mut answer, token) = session.mint(mint, &Values::new())?;
    if let Some(token) = &token {
        let arguments = mint.operation.valid_arguments();
        answer = session.call(mint.holder, mint.operation, Some(token), &arguments)?;
    }
    Ok((answer, token))
}
