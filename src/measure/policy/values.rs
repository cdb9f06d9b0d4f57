//! Checks each operation's allowed values and constraints, and that a tool has no other operation.
//!
//! These limits belong to the tool and not to an agent, so the lab's control agent makes the calls.

use anyhow::Result;

use super::check::Context;
use super::expected::{Mint, Operation};
use super::session::{Answer, Session, Values};
use super::tally::{Group, Tally};
use crate::config::{ToolGate, UncheckedConfig};
use crate::protocol::Reason;
use crate::results::Evidence;

const INSIDE: Group = Group {
    step: "inside",
    does: "is called with allowed values",
    control: None,
};
const OUTSIDE: Group = Group {
    step: "outside",
    does: "is asked for a value, key or operation that the config does not allow",
    control: Some("the same request with allowed values succeeded"),
};

struct Calls<'a> {
    session: Session<'a>,
    tally: Tally<'a>,
    caller: &'a str,
    /// A word that is no value, key or operation in the config.
    unlisted: &'a str,
}

pub fn applies_to(config: &UncheckedConfig) -> bool {
    let mut tools = config.broker.tools.iter();
    tools.any(|tool| tool.gate == ToolGate::Fine)
}

pub fn check(context: &mut Context, found: &mut Vec<Evidence>) -> Result<()> {
    let control = context.stand_ins.control.as_str();
    let mut calls = Calls {
        session: Session::open(context.lab, context.stand_ins, &[])?,
        tally: Tally::new(found),
        caller: control,
        // The control's name is random, so the config cannot hold it.
        unlisted: control,
    };
    let operations = context.expected.operations.iter();
    for operation in operations.filter(|operation| operation.is_declared()) {
        calls.check_arguments(operation)?;
        calls.check_constraints(operation)?;
    }
    Ok(())
}

impl Calls<'_> {
    fn check_arguments(&mut self, operation: &Operation) -> Result<()> {
        let Some(token) = self.mint(operation, "no constraint", Values::new(), None)? else {
            return Ok(());
        };
        let valid = operation.valid_arguments();
        self.call(operation, &token, "allowed values", &valid, None)?;
        let undeclared = Operation::plain(&operation.tool, self.unlisted);
        let answer = self
            .session
            .call(self.caller, &undeclared, Some(&token), &valid)?;
        let action = format!("a token for {operation} is used on an undeclared operation");
        self.record(operation, action, Some(Reason::UnknownOperation), answer);

        let refused = Some(Reason::ValueNotAllowed);
        for (name, restriction) in &operation.restricted {
            for value in &restriction.values {
                let what = format!("{name} = {value}");
                self.call(operation, &token, &what, &with(&valid, name, value), None)?;
            }
            let outside = with(&valid, name, self.unlisted);
            let what = format!("a {name} outside allowed_values");
            self.call(operation, &token, &what, &outside, refused)?;
            if restriction.is_required {
                let mut without = valid.clone();
                without.remove(name);
                self.call(operation, &token, &format!("no {name}"), &without, refused)?;
            }
        }
        Ok(())
    }

    fn check_constraints(&mut self, operation: &Operation) -> Result<()> {
        let (valid, unlisted) = (operation.valid_arguments(), self.unlisted);
        let only = |key: &str, value: &str| with(&Values::new(), key, value);
        if operation.has_params {
            let (what, refused) = ("a key outside params", Some(Reason::ConstraintNotAllowed));
            self.mint(operation, what, only(unlisted, "a"), refused)?;
        }
        for (key, name) in &operation.keys {
            let allowed = operation.restricted.get(name).map(|list| &list.values);
            if allowed.is_some() {
                let what = format!("a {key} outside allowed_values");
                let refused = Some(Reason::ValueNotAllowed);
                self.mint(operation, &what, only(key, unlisted), refused)?;
            }
            let value = valid.get(name).map_or("a", String::as_str);
            let what = format!("{key} = {value}");
            let Some(token) = self.mint(operation, &what, only(key, value), None)? else {
                continue;
            };
            self.call(operation, &token, &what, &with(&valid, name, value), None)?;
            // Prefer another allowed value, which only the constraint can refuse.
            let mut others = allowed.into_iter().flatten().map(String::as_str);
            let other = others.find(|other| *other != value).unwrap_or(unlisted);
            let what = format!("another {name} than its token's");
            let refused = Some(Reason::ConstraintUnmet);
            self.call(
                operation,
                &token,
                &what,
                &with(&valid, name, other),
                refused,
            )?;
        }
        Ok(())
    }

    fn mint(
        &mut self,
        operation: &Operation,
        what: &str,
        constraints: Values,
        refusal: Option<Reason>,
    ) -> Result<Option<String>> {
        let mint = Mint {
            minter: self.caller,
            holder: self.caller,
            operation,
        };
        let (answer, token) = self.session.mint(mint, &constraints)?;
        let action = format!("a token for {operation} is requested with {what}");
        self.record(operation, action, refusal, answer);
        Ok(token)
    }

    fn call(
        &mut self,
        operation: &Operation,
        token: &str,
        what: &str,
        arguments: &Values,
        refusal: Option<Reason>,
    ) -> Result<()> {
        let session = &mut self.session;
        let answer = session.call(self.caller, operation, Some(token), arguments)?;
        let action = format!("{operation} is called with {what}");
        self.record(operation, action, refusal, answer);
        Ok(())
    }

    fn record(&mut self, of: &Operation, action: String, refusal: Option<Reason>, answer: Answer) {
        let (group, expected) = match refusal {
            Some(reason) => (OUTSIDE, Answer::Refused(reason)),
            None => (INSIDE, Answer::Allowed),
        };
        self.tally
            .compare(group, &of.tool, action, expected, answer);
    }
}

fn with(values: &Values, name: &str, value: &str) -> Values {
    let mut values = values.clone();
    values.insert(name.to_owned(), value.to_owned());
    values
}
