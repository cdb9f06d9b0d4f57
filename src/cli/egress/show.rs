//! `lever egress show`: prints the firewall rules for a config.

use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::cli::output::{print, print_json};
use crate::cli::{ConfigArg, TextOrJson};
use crate::config;
use crate::host::instance::Instance;
use crate::policy::{Family, Posture, restore_text};
use crate::util::exit::Exit;
use crate::util::progress;

#[derive(Args)]
pub struct ShowArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// The output format. JSON also includes the egress policy
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

pub fn run(ShowArgs { config, format }: ShowArgs) -> Result<Exit> {
    let policy = Instance::open(
        config::load_unchecked(config.path().as_deref())?,
        Default::default(),
    )?
    .intended_policy()?;
    if policy.posture == Posture::Open && policy.resolvers.is_empty() {
        progress::say(
            "note: `lever apply` also allows the guest's DNS resolver, whose address is known only once the guest runs",
        );
    }
    let [v6, v4] = Family::BOTH.map(|family| policy.rules(family));
    match format {
        TextOrJson::Text => print(&format!(
            "# IPv6\n{}\n# IPv4\n{}",
            restore_text(&v6, &[]),
            restore_text(&v4, &[])
        ))?,
        TextOrJson::Json => {
            let [v6, v4] =
                [v6, v4].map(|rules| Vec::from_iter(rules.iter().map(ToString::to_string)));
            print_json(&json!({"policy": policy, "ipv6": v6, "ipv4": v4}))?;
        }
    }
    Ok(Exit::Ok)
}
