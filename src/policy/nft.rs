//! The ruleset as `nft -j list ruleset` shows it, which includes what `iptables -S` cannot print.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::redirect::Redirect;
use super::rule::{CHAIN, Family, Rule, RuleAction};

#[derive(Debug, Clone, Default)]
pub struct Ruleset {
    rules: Vec<NftRule>,
    /// The families whose `filter` table sees outgoing packets in a chain named `OUTPUT`.
    hooked: Vec<String>,
    dormant: Vec<String>,
    /// The families whose `FORWARD` chain has the default policy `drop`.
    forward_drops: Vec<String>,
    pub redirects: Vec<Redirect>,
}

#[derive(Debug, Clone)]
pub struct NftRule {
    family: String,
    table: String,
    chain: String,
    pub handle: u64,
    pub packets: u64,
    /// Each native nft expression, written as iptables would print it where that is possible.
    native: Vec<String>,
    /// The names of iptables extensions. iptables prints these in full, and nft gives only the name.
    extensions: Vec<String>,
}

impl Ruleset {
    pub fn parse(json: &str) -> Result<Self, serde_json::Error> {
        #[derive(serde::Deserialize)]
        struct Document {
            nftables: Vec<Value>,
        }
        let mut ruleset = Self::default();
        for item in serde_json::from_str::<Document>(json)?.nftables {
            let (table, chain) = (&item["table"], &item["chain"]);
            // Versions of nft print a flag as a string, a list or even null; a plain table has no such key.
            if table["name"] == "filter" && table.get("flags").is_some() {
                ruleset.dormant.push(string(&table["family"]));
            }
            if chain["table"] == "filter" && chain["name"] == "OUTPUT" && chain["hook"] == "output"
            {
                ruleset.hooked.push(string(&chain["family"]));
            }
            let is_forward = chain["table"] == "filter"
                && chain["name"] == "FORWARD"
                && chain["hook"] == "forward";
            if is_forward && chain["policy"] == "drop" {
                ruleset.forward_drops.push(string(&chain["family"]));
            }
            ruleset
                .redirects
                .extend(item.get("rule").and_then(Redirect::of));
            ruleset.rules.extend(item.get("rule").map(NftRule::new));
        }
        Ok(ruleset)
    }

    /// The rules of a chain in the family's `filter` table.
    pub fn chain(&self, family: Family, name: &str) -> Vec<&NftRule> {
        let wanted = |rule: &&NftRule| rule.family == family.nft() && rule.chain == name;
        self.table("filter").filter(wanted).collect()
    }

    pub fn table(&self, name: &str) -> impl Iterator<Item = &NftRule> {
        self.rules.iter().filter(move |rule| rule.table == name)
    }

    /// The positions in `OUTPUT`, from 1, of every rule that leads to Lever's chain.
    pub fn jumps(&self, family: Family) -> Vec<usize> {
        let leads = |part: &String| [format!("-j {CHAIN}"), format!("-g {CHAIN}")].contains(part);
        let rules = (1..).zip(self.chain(family, "OUTPUT"));
        rules
            .filter(|(_, rule)| rule.native.iter().any(leads))
            .map(|(position, _)| position)
            .collect()
    }

    /// How many packets a DROP or REJECT rule of Lever's has stopped, if the rule is there.
    pub fn stopped_by(&self, family: Family, rule: &Rule) -> Option<u64> {
        let mut native = Vec::from_iter(rule.to.map(|range| format!("-d {range}")));
        native.extend((rule.target == RuleAction::Drop).then(|| "-j DROP".to_owned()));
        let extensions = usize::from(rule.target == RuleAction::Reject);
        let same = |live: &&NftRule| live.native == native && live.extensions.len() == extensions;
        self.chain(family, CHAIN)
            .into_iter()
            .find(same)
            .map(|live| live.packets)
    }

    /// The first rule that could apply to `address` and has accepted packets since `earlier`.
    pub fn accepted_since(&self, earlier: &Self, address: IpAddr) -> Option<&NftRule> {
        let family = Family::of(address);
        let elsewhere = |part: &String| match part.strip_prefix("-d ") {
            Some(range) => range
                .parse::<IpNet>()
                .is_ok_and(|range| !range.contains(&address)),
            None => part == "-o lo" && !address.is_loopback(),
        };
        [self.chain(family, "OUTPUT"), self.chain(family, CHAIN)]
            .concat()
            .into_iter()
            .find(|rule| {
                let same = |old: &&NftRule| old.family == rule.family && old.handle == rule.handle;
                let rose = rule.packets
                    > earlier
                        .table("filter")
                        .find(same)
                        .map_or(0, |old| old.packets);
                let accepts = rule
                    .native
                    .iter()
                    .any(|part| part == "-j ACCEPT" || part == "-j RETURN");
                rose && accepts && rule.extensions.is_empty() && !rule.native.iter().any(elsewhere)
            })
    }

    pub(super) fn is_hooked(&self, family: Family) -> bool {
        self.hooked.iter().any(|name| name == family.nft())
    }

    pub(super) fn forward_policy_drops(&self, family: Family) -> bool {
        self.forward_drops.iter().any(|name| name == family.nft())
    }

    pub fn is_dormant(&self, family: Family) -> bool {
        self.dormant.iter().any(|name| name == family.nft())
    }
}

impl NftRule {
    /// Whether it sends every packet to Lever's chain.
    pub(super) fn is_plain_jump(&self) -> bool {
        self.extensions.is_empty() && self.native == [format!("-j {CHAIN}")]
    }

    /// Whether the line that iptables printed for this rule leaves nothing out.
    pub(super) fn is_shown_by(&self, line: &str) -> bool {
        let line = format!("{line} ");
        self.native
            .iter()
            .all(|part| line.contains(&format!(" {part} ")))
    }

    fn new(rule: &Value) -> Self {
        let mut new = Self {
            family: string(&rule["family"]),
            table: string(&rule["table"]),
            chain: string(&rule["chain"]),
            handle: rule["handle"].as_u64().unwrap_or(0),
            packets: 0,
            native: Vec::new(),
            extensions: Vec::new(),
        };
        for expression in rule["expr"].as_array().into_iter().flatten() {
            if let Some(packets) = expression["counter"]["packets"].as_u64() {
                new.packets = packets;
            } else if let Some(extension) = expression.get("xt") {
                let flag = if extension["type"] == "target" {
                    "-j"
                } else {
                    "-m"
                };
                new.extensions.push(format!(
                    "{flag} {}",
                    extension["name"].as_str().unwrap_or("?")
                ));
            } else {
                new.native
                    .push(translate(expression).unwrap_or_else(|| format!("[nft {expression}]")));
            }
        }
        new
    }
}

impl std::fmt::Display for NftRule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut parts: Vec<&str> = self
            .native
            .iter()
            .chain(&self.extensions)
            .map(String::as_str)
            .collect();
        parts.sort_by_key(|part| part.starts_with("-j ") || part.starts_with("-g "));
        write!(f, "-A {} {}", self.chain, parts.join(" "))
    }
}

/// Translates verdicts, and the expressions that Lever's own rules use, to iptables syntax.
fn translate(expression: &Value) -> Option<String> {
    let (kind, body) = expression.as_object()?.iter().next()?;
    match kind.as_str() {
        "accept" | "drop" | "return" => Some(format!("-j {}", kind.to_uppercase())),
        "jump" => Some(format!("-j {}", body["target"].as_str()?)),
        "goto" => Some(format!("-g {}", body["target"].as_str()?)),
        "match" if body["op"] == "==" => translate_match(&body["left"], &body["right"]),
        _ => None,
    }
}

fn translate_match(left: &Value, right: &Value) -> Option<String> {
    match left["meta"]["key"]
        .as_str()
        .or(left["payload"]["field"].as_str())?
    {
        "oifname" => Some(format!("-o {}", right.as_str()?)),
        "l4proto" | "protocol" => Some(match right.as_u64() {
            // Without /etc/protocols, nft prints numbers.
            Some(1) => "-p icmp".to_owned(),
            Some(58) => "-p ipv6-icmp".to_owned(),
            _ => format!("-p {}", right.as_str()?),
        }),
        field @ ("sport" | "dport") => Some(format!("--{field} {}", right.as_u64()?)),
        "daddr" => {
            let range = match right.get("prefix") {
                Some(prefix) => {
                    let length = u8::try_from(prefix["len"].as_u64()?).ok()?;
                    IpNet::new(prefix["addr"].as_str()?.parse().ok()?, length).ok()?
                }
                None => right.as_str()?.parse::<IpAddr>().ok()?.into(),
            };
            Some(format!("-d {range}"))
        }
        _ => None,
    }
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
