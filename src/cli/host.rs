//! `lever backends`, `doctor` and `image`.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Subcommand, ValueEnum};
use serde_json::json;

use super::{ConfigArg, TextOrJson, print, print_json};
use crate::cli::doctor;
use crate::cli::doctor::Status;
use crate::config::BackendKind;
use crate::host::backend;
use crate::host::backend::{cache, image};
use crate::host::instance::agent_build;
use crate::measure::lab::apparmor;
use crate::report::{Matrix, Style, history};
use crate::util::exit::{BadInput, Exit};
use crate::util::{ci_log, process, progress, text};
use crate::{config, report};

#[derive(Args)]
#[command(after_help = "Example:\n  lever backends --format json")]
pub struct BackendsArgs {
    /// How to print them
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lever doctor\n  lever doctor shop/lever.yaml --format json\n  lever doctor --bundle report.txt"
)]
pub struct DoctorArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Also write what a bug report needs to this new file. It holds no secret
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// Print an AppArmor profile that lets this program make user namespaces on Ubuntu, and check nothing
    #[arg(long, exclusive = true)]
    apparmor_profile: bool,
    /// How to print the checks
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Build the Debian guest, unless it is cached. A first start does this by itself
    #[command(after_help = "Example:\n  lever image build --force")]
    Build {
        /// Build it again, with today's packages
        #[arg(long)]
        force: bool,
        /// Run mmdebstrap with sudo, if this user cannot make user namespaces
        #[arg(long)]
        sudo: bool,
    },
    /// On a Mac, build the Linux lever-agent in a throwaway machine, unless it is there. A first start does this by itself
    #[command(after_help = "Example:\n  lever image agent --backend lima")]
    Agent {
        /// What makes the machine [default: orbstack if installed, else lima]
        #[arg(long, value_enum, ignore_case = true)]
        backend: Option<BackendKind>,
    },
    /// List the cached images and boot snapshots
    #[command(after_help = "Example:\n  lever image list")]
    List {
        /// How to print them
        #[arg(long, value_enum, default_value = "text")]
        format: TextOrJson,
    },
    /// Remove the images that this version of Lever would not build, and their snapshots. Instances keep their own disks
    #[command(after_help = "Example:\n  lever image prune --all")]
    Prune {
        /// Remove the current image and its snapshots too
        #[arg(long)]
        all: bool,
    },
}

pub fn backends(args: BackendsArgs) -> Result<Exit> {
    let (mut lines, mut records) = (String::new(), Vec::new());
    for &kind in BackendKind::value_variants() {
        let version = backend::installed_version(kind).map_err(|error| format!("{error:#}"));
        let notice = version
            .as_ref()
            .ok()
            .and_then(|version| history::upgrade_notice(&kind.to_string(), version));
        let state = match &version {
            Ok(version) => format!("usable, version {version}"),
            Err(reason) => format!("not usable: {reason}"),
        };
        lines += &format!("{kind:<9} {}\n", text::one_line(&state));
        lines.extend(
            notice
                .iter()
                .map(|notice| format!("{:<9} {}\n", "", text::one_line(notice))),
        );
        records.push(json!({
            "name": kind, "usable": version.is_ok(), "version": version.as_ref().ok(),
            "reason": version.as_ref().err(), "notice": notice,
        }));
    }
    let matrix = Matrix::latest()?;
    match args.format {
        TextOrJson::Text => {
            print_text(&format!("{lines}\n{}", matrix.summary(Style::for_stdout())))?
        }
        TextOrJson::Json => print(&report::json(
            &json!({"backends": records, "matrix": matrix.to_json()}),
        ))?,
    }
    Ok(Exit::Ok)
}

pub fn doctor(args: DoctorArgs) -> Result<Exit> {
    if args.apparmor_profile {
        return print(&apparmor::profile()?).map(|()| Exit::Ok);
    }
    process::catch_interrupts()?;
    let checks = doctor::examine(args.config.config.as_deref());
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
            &doctor::bundle::collect(args.config.config.as_deref(), &checks),
        )?;
    }
    Ok(if healthy { Exit::Ok } else { Exit::Failed })
}

/// Prints text that may quote a guest or a result file.
fn print_text(text: &str) -> Result<()> {
    print(&ci_log::escape_commands(text, ci_log::TEXT))
}

/// Replaces no file: in `lever doctor --bundle lever.yaml`, the name was meant as the config.
fn save_bundle(path: &Path, text: &str) -> Result<()> {
    let name = path.display();
    let mut file = File::create_new(path).map_err(|error| {
        BadInput::new(format!(
            "--bundle: cannot create {name}: {error}; name a new file"
        ))
    })?;
    writeln!(file, "{text}").with_context(|| format!("cannot write {name}"))?;
    progress::say(format_args!(
        "Wrote {name}. It has paths and versions of this machine, so read it before you share it."
    ));
    Ok(())
}

pub fn image(command: ImageCommand) -> Result<Exit> {
    process::catch_interrupts()?;
    match command {
        ImageCommand::Build { force, sudo } => {
            let sudo = if sudo {
                image::Sudo::IfNeeded
            } else {
                image::Sudo::Never
            };
            let entry = if force {
                image::rebuild(sudo)
            } else {
                image::ensure_with(sudo)
            }?;
            print(&entry.dir().display().to_string())?;
        }
        ImageCommand::Agent { backend } => {
            let program = agent_build::ensure(backend.unwrap_or_else(config::default_backend))?;
            print(&program.display().to_string())?;
        }
        ImageCommand::List {
            format: TextOrJson::Json,
        } => print_json(&cache::list()?)?,
        ImageCommand::List {
            format: TextOrJson::Text,
        } => print_entries(&cache::list()?, "The cache is empty.")?,
        ImageCommand::Prune { all } => print_entries(
            &image::prune(all, &agent_build::cache_entry()?)?,
            "There is nothing to remove.",
        )?,
    }
    Ok(Exit::Ok)
}

fn print_entries(entries: &[cache::Listed], if_none: &str) -> Result<()> {
    if entries.is_empty() {
        progress::say(if_none);
        return Ok(());
    }
    print(&String::from_iter(entries.iter().map(|entry| {
        let built = entry.built_at.map_or("unfinished".to_owned(), |time| {
            time.strftime("%F").to_string()
        });
        format!(
            "{:>5} MiB  {built}  {}\n",
            entry.bytes >> 20,
            text::one_line(&entry.path.display().to_string())
        )
    })))
}
