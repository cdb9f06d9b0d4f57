//! The first screen of `lever run`: what the agent can reach, and what was kept from it.

use anyhow::Result;

use crate::config::LlmAuth;
use crate::host::copy::{self, LeftOut, Record};
use crate::host::instance::Jail;
use crate::policy::Posture;
use crate::util::{progress, text};

/// Prints to stderr, because stdout belongs to the command.
pub fn print(jail: &Jail) -> Result<()> {
    let config = &jail.config;
    let tree = config.tree.display();
    let mut rows = Vec::new();
    if config.live_tree().is_some() {
        rows.push(("files", format!("{tree}, which the agent can change")));
    } else {
        let record = Record::read(config)?;
        rows.push((
            "files",
            format!("a private copy of {tree}; see `lever diff`, `pull` and `push`"),
        ));
        rows.extend(left_out_rows(&record.left_out));
        if copy::git_in(&config.tree).resolve("HEAD")?.as_ref() != record.sent_head() {
            rows.push((
                "behind",
                "you have other commits now; `lever push` sends them".to_owned(),
            ));
        }
    }
    let hosts = config.allow_hosts.iter().map(ToString::to_string);
    let ports = config
        .manager
        .allow_ports
        .iter()
        .map(|port| format!("this host's port {port}"));
    let internet = (config.egress == Posture::Open).then(|| "the public internet".to_owned());
    let reach = ["the model API".to_owned()]
        .into_iter()
        .chain(internet)
        .chain(hosts)
        .chain(ports);
    rows.push((
        "network",
        format!(
            "only {}; see `lever egress`",
            Vec::from_iter(reach).join(", ")
        ),
    ));
    let key = match (config.broker.llm_auth, &config.broker.api_key_file) {
        (LlmAuth::ApiKey, Some(_)) => "stays on this host",
        (LlmAuth::ApiKey, None) => "none, so model requests are refused; set ANTHROPIC_API_KEY",
        (LlmAuth::Subscription, _) => "the agent holds your subscription token",
    };
    rows.push(("key", key.to_owned()));
    for (label, value) in rows {
        progress::say(format_args!("{label:<9} {}", text::one_line(&value)));
    }
    Ok(())
}

fn left_out_rows(left_out: &LeftOut) -> Vec<(&'static str, String)> {
    let hidden = match &left_out.hidden[..] {
        [] => "no file matches `hide`".to_owned(),
        hidden => text::some_of(hidden),
    };
    let others = [left_out.ignored.as_slice(), &left_out.nested].concat();
    let mut rows = vec![("hidden", hidden)];
    if !others.is_empty() {
        rows.push((
            "left out",
            format!(
                "{} (ignored, or not in this repository)",
                text::some_of(&others)
            ),
        ));
    }
    if !left_out.in_history.is_empty() {
        let files = text::some_of(&Vec::from_iter(&left_out.in_history));
        rows.push((
            "exposed",
            format!("the committed versions of {files}, through the history"),
        ));
    }
    rows
}
