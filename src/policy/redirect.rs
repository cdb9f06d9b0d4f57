//! Foreign rules that can change where a packet goes, so that Lever's chain judges the wrong destination.

use serde_json::{Value, json};

use super::rule::{CHAIN, Family};

/// Statements that only match, count, log, decide or change the source. Any other counts as a
/// redirection, so one that nft adds later, or cannot print as JSON, is not missed.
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

/// Lima translates queries to this address before the filter, which then judges the real destination.
const LIMA_RESOLVER: &str = "192.168.5.3";

#[derive(Debug, Clone)]
pub struct Redirect {
    family: String,
    table: String,
    chain: String,
    handle: u64,
    statement: String,
}

impl Redirect {
    /// Takes a rule of `nft -j list ruleset`. The chains that Lever replaces are compared elsewhere.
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
        let is_excused =
            |statement: &Value| is_harmless(statement) || (is_limas && is_dnat(statement));
        let statement = statements
            .iter()
            .find(|statement| !is_levers && !is_excused(statement))?;
        Some(Self {
            family: family.to_owned(),
            table: table.to_owned(),
            chain: chain.to_owned(),
            handle: rule["handle"].as_u64().unwrap_or(0),
            statement: statement.to_string(),
        })
    }

    /// Tables such as `inet` and `netdev` see both families.
    pub(super) fn affects(&self, family: Family) -> bool {
        self.family == family.nft() || Family::BOTH.iter().all(|any| self.family != any.nft())
    }

    /// A one-line command for `nft -j`. JSON keeps the guest's names from being read as syntax.
    fn deletion(&self) -> Value {
        let Self {
            family,
            table,
            chain,
            handle,
            ..
        } = self;
        json!({"nftables": [{"delete": {"rule": {"family": family, "table": table, "chain": chain, "handle": handle}}}]})
    }
}

impl std::fmt::Display for Redirect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            family,
            table,
            chain,
            handle,
            statement,
        } = self;
        let line = format!("table {family} {table}, chain {chain}, handle {handle}: {statement}");
        f.write_str(&crate::util::text::one_line(&crate::util::text::clip(
            &line, 400,
        )))
    }
}

/// Reads [`removal_input`]. It goes on after a failure, and the next listing shows what is left.
pub const REMOVAL_SCRIPT: &str =
    r#"while IFS= read -r command; do nft -j "$command" >&2 || true; done"#;

pub fn removal_input(rules: &[Redirect]) -> String {
    rules
        .iter()
        .map(|rule| format!("{}\n", rule.deletion()))
        .collect()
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

fn matches_lima_resolver(statement: &Value) -> bool {
    let test = &statement["match"];
    test["op"] == "=="
        && test["left"]["payload"]["field"] == "daddr"
        && test["right"] == LIMA_RESOLVER
}
