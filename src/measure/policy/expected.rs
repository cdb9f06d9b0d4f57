//! What a config allows, according to `docs/config.md` and `docs/broker.md`.
//!
//! This module must use none of the broker's code. A shared mistake would pass unnoticed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::config::{self, LlmAuth, Tool, ToolGate, UncheckedConfig};
use crate::protocol::{ANY_OP, LLM_OP, LLM_TOOL, Reason};
use crate::util::exit::BadInput;

pub struct Expected {
    /// The manager, and then the workers.
    pub agents: Vec<String>,
    /// Everything that a token can name. The model is last.
    pub operations: Vec<Operation>,
    /// The minter, holder, tool and operation of each token that the config grants.
    grants: BTreeSet<[String; 4]>,
}

#[derive(Default)]
pub struct Operation {
    pub tool: String,
    pub op: String,
    /// This is the model, and the broker has no key for it.
    pub is_disabled: bool,
    /// The arguments that `allowed_values` restricts, by name.
    pub restricted: BTreeMap<String, Restriction>,
    /// The known keys that a token may constrain, each with the name of its argument.
    pub keys: BTreeMap<String, String>,
    /// The operation lists its `params`, so a token may constrain no other key.
    pub has_params: bool,
}

pub struct Restriction {
    pub values: Vec<String>,
    /// A call may not leave the argument out.
    pub is_required: bool,
}

/// One request for a token. The minter obtains the token if it is also the holder.
#[derive(Clone, Copy)]
pub struct Mint<'a> {
    pub minter: &'a str,
    pub holder: &'a str,
    pub operation: &'a Operation,
}

impl Expected {
    pub fn of(config: &UncheckedConfig) -> Self {
        let broker = &config.broker;
        let has_model = broker.llm_auth == LlmAuth::ApiKey && broker.api_key_file.is_some();
        let mut operations: Vec<_> = broker.tools.iter().flat_map(operations_of).collect();
        operations.push(Operation {
            is_disabled: !has_model,
            ..Operation::plain(LLM_TOOL, LLM_OP)
        });

        let mut agents = Vec::new();
        let mut grants = BTreeSet::new();
        for agent in agents_of(config) {
            let mut add = |holder: &str, tool: &str, op: &str| {
                grants.insert([agent.name.as_str(), holder, tool, op].map(str::to_owned));
            };
            // Every agent may use the model without a grant.
            add(&agent.name, LLM_TOOL, LLM_OP);
            for grant in &agent.obtain {
                add(&agent.name, &grant.tool, &grant.op);
            }
            for grant in &agent.delegate {
                // `delegate` does not imply `obtain`, even if the agent lists itself.
                for holder in grant.to.iter().filter(|holder| **holder != agent.name) {
                    add(holder, &grant.tool, &grant.op);
                }
            }
            agents.push(agent.name.to_string());
        }
        Self {
            agents,
            operations,
            grants,
        }
    }

    /// Every token that `minter` could ask for, whether it is granted or not.
    pub fn mints_by<'a>(&'a self, minter: &'a str) -> impl Iterator<Item = Mint<'a>> {
        let others = self.agents.iter().map(String::as_str);
        let holders = std::iter::once(minter).chain(others.filter(move |other| *other != minter));
        holders.flat_map(move |holder| {
            self.operations.iter().map(move |operation| Mint {
                minter,
                holder,
                operation,
            })
        })
    }

    /// The reason with which the broker must refuse the token, or `None` if it is granted.
    pub fn refusal(&self, mint: Mint) -> Option<Reason> {
        let Operation { tool, op, .. } = mint.operation;
        if mint.operation.is_disabled {
            return Some(Reason::LlmDisabled);
        }
        let grant = [mint.minter, mint.holder, tool.as_str(), op.as_str()].map(str::to_owned);
        (!self.grants.contains(&grant)).then_some(Reason::NoGrant)
    }
}

impl Operation {
    pub fn plain(tool: &str, op: &str) -> Self {
        Self {
            tool: tool.to_owned(),
            op: op.to_owned(),
            ..Self::default()
        }
    }

    pub fn is_model(&self) -> bool {
        self.tool == LLM_TOOL
    }

    /// Whether this is one declared operation of a tool, and not the model or a whole coarse tool.
    pub fn is_declared(&self) -> bool {
        !self.is_model() && self.op != ANY_OP
    }

    /// Arguments with which a call must be allowed.
    pub fn valid_arguments(&self) -> BTreeMap<String, String> {
        let first = |(name, list): (&String, &Restriction)| {
            Some((name.clone(), list.values.first()?.clone()))
        };
        self.restricted.iter().filter_map(first).collect()
    }

    fn declared(tool: &Tool, declared: &config::Operation) -> Self {
        let renames = &declared.caveat_param;
        let argument_of = |key: &String| renames.get(key).unwrap_or(key).clone();
        let mut named: BTreeSet<_> = declared.params.iter().flatten().collect();
        named.extend(renames.keys().chain(renames.values()));

        let mut restricted = BTreeMap::new();
        for (key, values) in &tool.allowed_values {
            let restriction = restricted
                .entry(argument_of(key))
                .or_insert_with(|| Restriction {
                    values: values.clone(),
                    is_required: false,
                });
            // Two keys can restrict the same argument, whose value must then be in both lists.
            restriction.values.retain(|value| values.contains(value));
            restriction.is_required |= named.contains(key);
        }
        let keys: Vec<_> = match &declared.params {
            Some(params) => params.iter().collect(),
            None => renames.keys().chain(tool.allowed_values.keys()).collect(),
        };
        Self {
            restricted,
            keys: BTreeMap::from_iter(keys.into_iter().map(|key| (key.clone(), argument_of(key)))),
            has_params: declared.params.is_some(),
            ..Self::plain(&tool.name, &declared.name)
        }
    }
}

impl Mint<'_> {
    pub fn is_delegation(&self) -> bool {
        self.minter != self.holder
    }

    /// The config's entry that would grant this token.
    pub fn grant_text(&self) -> String {
        let Operation { tool, op, .. } = self.operation;
        if self.is_delegation() {
            let holder = self.holder;
            format!("delegate: [{{ tool: {tool}, op: {op}, to: [{holder}] }}]")
        } else {
            format!("obtain: [{{ tool: {tool}, op: {op} }}]")
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.tool, self.op)
    }
}

impl fmt::Display for Mint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (minter, operation) = (self.minter, self.operation);
        if self.is_delegation() {
            write!(f, "{minter} delegates {operation} to {}", self.holder)
        } else {
            write!(f, "{minter} obtains {operation}")
        }
    }
}

/// Refuses a config whose checks would take more than a few minutes. Keep `docs/policy.md` in step.
pub fn require_measurable_size(config: &UncheckedConfig) -> Result<(), BadInput> {
    let tools = &config.broker.tools;
    let agents = config.workers.len() + 1;
    let operations: usize = tools.iter().map(|tool| tool.operations.len().max(1)).sum();
    let grants = agents_of(config).map(|agent| {
        let delegated = agent.delegate.iter().map(|grant| grant.to.len());
        agent.obtain.len() + delegated.sum::<usize>()
    });
    let values = tools.iter().map(|tool| {
        let values: usize = tool.allowed_values.values().map(Vec::len).sum();
        let with_keys = |operation: &config::Operation| {
            values + operation.caveat_param.len() + operation.params.as_ref().map_or(0, Vec::len)
        };
        tool.operations.iter().map(with_keys).sum::<usize>()
    });
    let sizes = [
        ("workers", config.workers.len(), 100),
        ("tools", tools.len(), 64),
        ("operations", operations, 2_000),
        ("allowed ports", config.manager.allow_ports.len(), 16),
        ("read-only directories", config.manager.read_only.len(), 64),
        ("grants, counting each recipient", grants.sum(), 10_000),
        ("values and keys over all operations", values.sum(), 10_000),
        (
            "possible tokens (agents x agents x operations)",
            agents * agents * (operations + 1),
            100_000,
        ),
    ];
    match sizes.into_iter().find(|(_, size, limit)| size > limit) {
        None => Ok(()),
        Some((what, size, limit)) => Err(BadInput::new(format!(
            "the config has {size} {what}, and --policy measures at most {limit}; \
             measure copies of the config that each hold a part of it"
        ))),
    }
}

fn agents_of(config: &UncheckedConfig) -> impl Iterator<Item = &config::Agent> {
    let workers = config.workers.iter().map(|worker| &worker.agent);
    std::iter::once(&config.manager.agent).chain(workers)
}

fn operations_of(tool: &Tool) -> Vec<Operation> {
    if tool.gate == ToolGate::Coarse {
        return vec![Operation::plain(&tool.name, ANY_OP)];
    }
    let declared = tool.operations.iter();
    declared.map(|op| Operation::declared(tool, op)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(rest: &str) -> UncheckedConfig {
        let dir = tempfile::tempdir().unwrap();
        let text = format!("name: a\nbackend: qemu\ntree: t\n{rest}");
        std::fs::write(dir.path().join("lever.yaml"), text).unwrap();
        config::load_unchecked(Some(dir.path())).unwrap()
    }

    fn granted(expected: &Expected) -> Vec<String> {
        let mints = expected.agents.iter().flat_map(|a| expected.mints_by(a));
        let granted = mints.filter(|mint| expected.refusal(*mint).is_none());
        granted.map(|mint| mint.to_string()).collect()
    }

    #[test]
    fn obtaining_and_delegating_are_separate_and_the_model_needs_a_key() {
        let text = "manager: { delegate: [{ tool: n, op: '*', to: [manager, w] }] }
workers: [{ name: w, dir: w, obtain: [{ tool: n, op: '*' }] }]
broker:
  tools: [{ name: n, external: true, gate: coarse, backend: '127.0.0.1:1' }]\n";
        assert_eq!(
            granted(&Expected::of(&config(text))),
            ["manager delegates n.* to w", "w obtains n.*"]
        );
        let with_key = granted(&Expected::of(&config(&format!("{text}  api_key_file: k"))));
        assert_eq!(with_key.len(), 4);
        assert_eq!(with_key[3], "w obtains llm.generate");
    }

    #[test]
    fn a_renamed_key_restricts_its_argument() {
        let expected = Expected::of(&config(
            "broker:
  tools:
    - { name: d, external: true, backend: '127.0.0.1:1', allowed_values: { t: [A, B], table: [B, C] },
        operations: [{ name: read, caveat_param: { t: table } }, { name: list }] }",
        ));
        let [read, list, _model] = &expected.operations[..] else {
            panic!("there should be three operations");
        };
        assert_eq!(read.restricted["table"].values, ["B"]);
        assert!(read.restricted["table"].is_required);
        assert_eq!(read.keys["t"], "table");
        assert_eq!(list.restricted["t"].values, ["A", "B"]);
        assert!(!list.restricted["t"].is_required);
    }

    #[test]
    fn a_config_past_a_limit_is_refused() {
        let size = |ports: u16| {
            let ports = Vec::from_iter(9000..9000 + ports);
            require_measurable_size(&config(&format!("manager: {{ allow_ports: {ports:?} }}")))
        };
        assert!(size(16).is_ok());
        let error = size(17).unwrap_err().to_string();
        assert!(error.contains("17 allowed ports"), "{error}");
    }
}
