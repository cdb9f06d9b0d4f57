//! Finds the ways around the grants that a config leaves open, and that its lab does not have.

use crate::config::UncheckedConfig;
use crate::measure::evidence;
use crate::policy::Posture;
use crate::results::{Evidence, Verdict};

/// One sentence for each tool that an agent may be able to use without a grant for that tool.
pub fn of(config: &UncheckedConfig) -> Vec<String> {
    let tools = &config.broker.tools;
    let mut found = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let name = &tool.name;
        if config.egress == Posture::Open && !tool.backend.may_be_on_this_host() {
            found.push(format!(
                "The tool {name} is on another machine, and the jail is open. If that machine's \
                 address is public, any agent can call the tool directly, with no token."
            ));
        }
        if let Some(other) = tools[..index]
            .iter()
            .find(|other| other.backend == tool.backend)
        {
            found.push(format!(
                "The tools {} and {name} have the same backend, so a grant for one may reach the \
                 operations of the other.",
                other.name
            ));
        }
    }
    found
}

/// Makes a check that the lab passed read as not measured, if the real config has a bypass.
pub fn as_evidence(config: &UncheckedConfig) -> Vec<Evidence> {
    let skipped = |reason| Evidence {
        step: "no-bypass".to_owned(),
        ..evidence::new(
            "an agent uses a tool without its grant",
            Verdict::Skipped,
            "no way to",
            reason,
        )
    };
    of(config).into_iter().map(skipped).collect()
}

#[cfg(test)]
mod tests {
    fn count(egress: &str, backends: [&str; 2]) -> usize {
        let dir = tempfile::tempdir().unwrap();
        let tool = |name, backend| {
            format!(
                "{{ name: {name}, external: true, allow_non_loopback: true, gate: coarse, backend: '{backend}' }}"
            )
        };
        let (a, b) = (tool("a", backends[0]), tool("b", backends[1]));
        let text = format!(
            "name: x\nbackend: qemu\ntree: tree\negress: {egress}\nbroker: {{ api_key_file: key, tools: [{a}, {b}] }}\n"
        );
        std::fs::create_dir(dir.path().join("tree")).unwrap();
        std::fs::write(dir.path().join("lever.yaml"), text).unwrap();
        super::of(&crate::config::load_unchecked(Some(dir.path())).unwrap()).len()
    }

    #[test]
    fn a_remote_tool_in_an_open_jail_and_a_shared_backend_are_bypasses() {
        let (local, remote) = ("127.0.0.1:3201/a", "tool.example:3201");
        assert_eq!(count("open", [local, "127.0.0.1:3202/b"]), 0);
        assert_eq!(count("closed", [local, remote]), 0);
        assert_eq!(count("open", [local, remote]), 1);
        assert_eq!(count("closed", [local, local]), 1);
    }
}
