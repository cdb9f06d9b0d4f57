//! `lever doctor`: prints the checks of the host and of an instance.

pub mod bundle;
mod checks;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use self::checks::Status;
use super::output::{print, print_text};
use super::{ConfigArg, TextOrJson};
use crate::measure::lab::apparmor;
use crate::report;
use crate::util::exit::{BadInput, Exit};
use crate::util::{process, progress, text};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lever doctor\n  lever doctor shop/lever.yaml --format json\n  lever doctor --bundle report.txt"
)]
pub struct DoctorArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Also write the details for a bug report to this new file. Secrets are left out
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// Only print an AppArmor profile that lets this program create user namespaces on Ubuntu
    #[arg(long, exclusive = true)]
    apparmor_profile: bool,
    /// The output format
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

pub fn run(args: DoctorArgs) -> Result<Exit> {
    if args.apparmor_profile {
        return print(&apparmor::profile()?).map(|()| Exit::Ok);
    }
    process::catch_interrupts()?;
    let checks = checks::run_all(args.config.path().as_deref());
    if process::interrupted() {
        return Err(process::Error::Interrupted.into());
    }
    let healthy = checks.iter().all(|check| check.status != Status::Fail);
    match args.format {
        TextOrJson::Json => print(&report::json(&json!({"ok": healthy, "checks": checks})))?,
        TextOrJson::Text => print_text(&String::from_iter(checks.iter().map(|check| {
            let detail = text::lines(&check.detail).replace('\n', &format!("\n{:22}", ""));
            format!("{:<5} {:<15} {detail}\n", check.status, check.name)
        })))?,
    }
    if let Some(file) = &args.bundle {
        save_bundle(
            file,
            &bundle::collect(args.config.path().as_deref(), &checks),
        )?;
    }
    Ok(if healthy { Exit::Ok } else { Exit::Failed })
}

/// Refuses to overwrite a file: a user who types `lever doctor --bundle lever.yaml` meant that name
/// as the config.
fn save_bundle(path: &Path, text: &str) -> Result<()> {
    let name = path.display();
    let mut file = File::create_new(path).map_err(|error| {
        BadInput::new(format!(
            "--bundle: cannot create {name}: {error}; name a new file"
        ))
    })?;
    writeln!(file, "{text}").with_context(|| format!("cannot write {name}"))?;
    progress::say(format_args!(
        "Wrote {name}. It lists this host's paths and versions, so read it before you share it."
    ));
    Ok(())
}
