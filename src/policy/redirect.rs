//! Finding rules outside Lever's chains that can change where a packet goes.
//!
//! With such a rule, Lever's chain could accept one destination while the packet goes to another.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::guest_tables::{NAMES_TABLE, RESOLVER_ADDRESS};
use super::rule::{CHAIN, Family};
use crate::util::text;

/// Statements that only match, count, log, decide or change the source. Every other statement
/// counts as a redirection, including any that a later nft adds or cannot print as JSON.
const HARMLESS: [&str; 17] = [
    "accept",
    "continue",
    "counter",
    "drop",
    "goto",
    "jump",
    "limit",
    "log",
    "masquerade",
    "match",
    "meter",
    "quota",
    "reject",
    "return",
    "set",
    "snat",
    "vmap",
];
const HARMLESS_TARGETS: [&str; 5] = ["LOG", "MASQUERADE", "NFLOG", "REJECT", "SNAT"];

/// Lima redirects DNS queries for this address. That is allowed, because it happens before the
/// filter, which therefore sees the real destination.
const LIMA_RESOLVER: &str = "192.168.5.3";

#[derive(Debug, Clone)]
pub struct Redirect {
    pub rule: RuleHandle,
    statement: String,
}

/// Identifies one rule to nftables.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RuleHandle {
    family: String,
    table: String,
    chain: String,
    handle: u64,
}

impl RuleHandle {
    /// A command for `nft -j`. JSON keeps names that the guest chose from being read as syntax.
    pub fn deletion(&self) -> String {
        json!({"nftables": [{"delete": {"rule": self}}]}).to_string()
    }
}

impl Redirect {
    /// Takes one rule from `nft -j list ruleset`. Lever's own chains are left to `drift`.
    pub(super) fn of(rule: &Value) -> Option<Self> {
        let [family, table, chain] =
            ["family", "table", "chain"].map(|key| rule[key].as_str().unwrap_or_default());
        let statements = rule["expr"].as_array()?;
        let is_levers = matches!(
            (family, table, chain),
            ("ip" | "ip6", "filter", CHAIN | "FORWARD")
        );
        let is_limas = (family, table, chain) == ("ip", "nat", "LIMADNS")
            && statements.iter().any(matches_lima_resolver);
        let is_excused = |statement: &Value| {
            is_harmless(statement)
                || (is_limas && is_dnat(statement))
                || ((family, table) == ("ip", NAMES_TABLE) && leads_to_the_resolver(statement))
        };
        let statement = statements
            .iter()
            .find(|statement| !is_levers && !is_excused(statement))?;
        let rule = RuleHandle {
            family: family.to_owned(),
            table: table.to_owned(),
            chain: chain.to_owned(),
            handle: rule["handle"].as_u64().unwrap_or(0),
        };
        Some(Self {
            rule,
            statement: statement.to_string(),
        })
    }

    /// Tables such as `inet` and `netdev` see both families.
    pub(super) fn affects(&self, family: Family) -> bool {
        let own = &self.rule.family;
        own == family.nft() || Family::BOTH.iter().all(|any| own != any.nft())
    }
}

impl std::fmt::Display for Redirect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let RuleHandle {
            family,
            table,
            chain,
            handle,
        } = &self.rule;
        let line = format!(
            "table {family} {table}, chain {chain}, handle {handle}: {}",
            self.statement
        );
        f.write_str(&text::one_line(&text::clip(&line, 400)))
    }
}

fn is_harmless(statement: &Value) -> bool {
    match statement
        .as_object()
        .and_then(|statement| statement.iter().next())
    {
        Some((kind, body)) if kind == "xt" => {
            body["type"] == "match" || HARMLESS_TARGETS.iter().any(|name| body["name"] == *name)
        }
        Some((kind, _)) => HARMLESS.contains(&kind.as_str()),
        None => false,
    }
}

fn is_dnat(statement: &Value) -> bool {
    statement["xt"]["name"] == "DNAT" || statement.get("dnat").is_some()
}

/// This redirection ends on the guest's own loopback, and the filter sees that address.
fn leads_to_the_resolver(statement: &Value) -> bool {
    statement["dnat"]["addr"] == RESOLVER_ADDRESS.to_string()
}

fn matches_lima_resolver(statement: &Value) -> bool {
    let test = &statement["match"];
    test["op"] == "=="
        && test["left"]["payload"]["field"] == "daddr"
        && test["right"] == LIMA_RESOLVER
}
