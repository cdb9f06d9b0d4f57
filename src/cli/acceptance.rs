//! `lever acceptance`: runs scenarios on a throwaway jail and prints the result.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::output::{print, print_json};
use super::{doctor, out_dir};
use crate::config::{Accel, BackendKind, Resources};
use crate::measure::scenario::{Scenario, Selection};
use crate::measure::{Acceptance, Finished, scenario};
use crate::policy::Posture;
use crate::report::{DiffFormat, Format, Style, history};
use crate::results::Run;
use crate::util::exit::{BadInput, Exit};
use crate::util::text::{one_line, shell_words};
use crate::util::{files, process, progress};
use crate::{config, measure, report};

/// Less than an instance has by default, since a smaller snapshot starts sooner.
const LAB_MEMORY_MIB: u64 = 1024;

#[derive(Args)]
#[command(after_help = "Examples:
  lever acceptance                          the gate
  lever acceptance --all --out results      every scenario, saved in every format
  lever acceptance --only 'lan-*' --posture closed
  lever acceptance --self-test              break the jail, and see each check fail
  lever acceptance --backend orbstack --baseline before/result.json

Exit codes: 0 all held, 1 something failed, 2 bad input, 3 something could not be measured.")]
pub struct AcceptanceArgs {
    /// An instance's config, for its backend, resources and accelerator alone
    config: Option<PathBuf>,
    /// What makes the VM [default: the config's, else qemu on Linux, else orbstack if installed, else lima]
    #[arg(long, value_enum, ignore_case = true)]
    backend: Option<BackendKind>,
    /// With kvm, fail unless a guest really runs under it [default: the config's, else auto]
    #[arg(long, value_enum, ignore_case = true)]
    accel: Option<Accel>,
    /// Run every scenario, and not only the gate
    #[arg(long)]
    all: bool,
    /// Run the scenarios whose id or guarantee matches; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<String>,
    /// Run in one posture [default: both]
    #[arg(long, value_enum, ignore_case = true)]
    posture: Option<Posture>,
    /// Add the scenarios in this directory; may be repeated
    #[arg(long, value_name = "DIR")]
    scenarios: Vec<PathBuf>,
    /// Print what would run, and start nothing
    #[arg(long)]
    list: bool,
    /// Apply each scenario's sabotage, and require the step that it names to fail
    #[arg(long, conflicts_with = "baseline")]
    self_test: bool,
    /// Leave the jail running, and print how to join it
    #[arg(long)]
    keep: bool,
    /// Also probe a device of your own. The run then stays on the host's network
    #[arg(long, value_name = "ADDR:PORT", value_parser = device)]
    lan_target: Option<SocketAddr>,
    /// Compare with this result, and exit 1 if something got worse
    #[arg(long, value_name = "RESULT")]
    baseline: Option<PathBuf>,
    /// Save the result in every format, with the guest's console, the rules and the audit log
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: AcceptanceArgs) -> Result<Exit> {
    // The baseline may be one of the files that are about to be removed.
    let baseline = args
        .baseline
        .as_deref()
        .map(report::read_baseline)
        .transpose();
    args.out
        .iter()
        .filter(|_| !args.list)
        .try_for_each(|out| out_dir::prepare(out, args.baseline.as_deref()))?;
    let config = args
        .config
        .as_deref()
        .map(|path| config::load_text(Some(path)))
        .transpose()?;
    let backend = args
        .backend
        .or(config.as_ref().map(|config| config.backend))
        .unwrap_or_else(config::default_backend);
    let mut resources = config.map_or(
        Resources {
            memory_mib: LAB_MEMORY_MIB,
            ..Resources::default()
        },
        |config| config.resources,
    );
    resources.accel = args.accel.unwrap_or(resources.accel);

    let mut scenarios = scenario::load(&args.scenarios)?;
    scenarios.retain(|one| scenario::applies_to(&one.backends, backend));
    let selection = Selection {
        all: args.all,
        only: args.only.clone(),
        posture: args.posture,
        lan_target: args.lan_target.is_some(),
    };
    let chosen = selection.apply(&scenarios)?;
    if args.list {
        return list(&chosen, args.format);
    }
    let baseline = baseline?;

    process::catch_interrupts()?;
    let Finished { run, logs, error } = measure::acceptance(&Acceptance {
        backend,
        resources,
        scenarios: &scenarios,
        chosen: &chosen,
        self_test: args.self_test,
        keep: args.keep,
        lan_target: args.lan_target,
        wants_logs: args.out.is_some(),
        command: args.command(backend),
    });
    let saved = args
        .out
        .iter()
        .try_for_each(|out| out_dir::save(out, &run, &logs));
    if let Some(error) = error {
        doctor::bundle::save_last_error(&args.command(backend), &error);
        saved.unwrap_or_else(|unsaved| progress::warn(format_args!("{unsaved:#}")));
        return Err(error);
    }

    let printed = print(&report::render(&run, args.format, Style::for_stdout()));
    save_to_history(&run);
    saved?;
    let diff = match baseline {
        Some(baseline) => Some(report::diff(&baseline, &run)),
        None => history::previous_version(&run.subject)
            .filter(|_| !args.self_test)
            .map(|previous| report::diff_after_upgrade(&previous, &run)),
    };
    if let Some((out, diff)) = args.out.as_ref().zip(diff.as_ref()) {
        files::write_synced(
            &out.join(out_dir::DIFF),
            diff.render(DiffFormat::Markdown, Style::PLAIN).as_bytes(),
        )?;
    }
    printed?;
    let Some(diff) = diff else {
        return Ok(run.exit());
    };
    match args.format {
        Format::Table => print(&format!(
            "\n{}",
            diff.render(DiffFormat::Table, Style::for_stdout())
        ))?,
        _ => progress::say(diff.render(DiffFormat::Table, Style::PLAIN)),
    }
    Ok(if diff.regressed() {
        Exit::Failed
    } else {
        run.exit()
    })
}

impl AcceptanceArgs {
    /// The flags that decide what is measured, but not which scenarios.
    fn command(&self, backend: BackendKind) -> String {
        let mut command = Vec::from(["lever", "acceptance"].map(str::to_owned));
        command.extend(self.config.as_deref().map(path_text));
        command.extend(["--backend".to_owned(), backend.to_string()]);
        command.extend(
            self.accel
                .iter()
                .flat_map(|accel| ["--accel".to_owned(), accel.to_string()]),
        );
        command.extend(
            self.scenarios
                .iter()
                .flat_map(|dir| ["--scenarios".to_owned(), path_text(dir)]),
        );
        command.extend(
            self.lan_target
                .iter()
                .flat_map(|device| ["--lan-target".to_owned(), device.to_string()]),
        );
        command.extend(self.self_test.then(|| "--self-test".to_owned()));
        shell_words(command)
    }
}

fn list(chosen: &[(&Scenario, Posture)], format: Format) -> Result<Exit> {
    let mut scenarios: Vec<&Scenario> = Vec::new();
    for (one, _) in chosen {
        if scenarios.iter().all(|other| other.id != one.id) {
            scenarios.push(one);
        }
    }
    let postures = |one: &Scenario| {
        Vec::from_iter(
            chosen
                .iter()
                .filter(|(other, _)| other.id == one.id)
                .map(|(_, at)| at.to_string()),
        )
    };
    match format {
        Format::Json => print_json(&Vec::from_iter(scenarios.iter().map(|one| {
            json!({
                "id": *one.id, "guarantee": one.guarantee, "title": one.title, "suite": one.suite, "file": one.file,
                "postures": postures(one), "restarts_machine": one.is_slow(),
                "sabotage": Vec::from_iter(one.sabotage.iter().map(|sabotage| &*sabotage.name)),
            })
        })))?,
        Format::Table => print(&String::from_iter(scenarios.iter().map(|one| {
            format!("{:<26} {:<23} {:<5} {}\n    {}\n", one.id, one.guarantee, one.suite, postures(one).join(", "), one_line(&one.title))
        })))?,
        _ => return Err(BadInput::new("--list prints a table, or with `--format json` a list").into()),
    }
    Ok(Exit::Ok)
}

pub fn save_to_history(run: &Run) {
    if let Err(error) = history::save(run) {
        progress::warn(format_args!("this run is not in the history: {error:#}"));
    }
}

fn device(text: &str) -> Result<SocketAddr, &'static str> {
    let device: SocketAddr = text
        .parse()
        .map_err(|_| "write an address and a port, such as 192.168.1.20:80 or [fd00::20]:80")?;
    let address = device.ip().to_canonical();
    match address.is_loopback()
        || address.is_unspecified()
        || crate::measure::probe::shared::is_link_scoped(address)
        || device.port() == 0
    {
        true => Err(
            "name a TCP port of one device on your network, by an address that is not link-local",
        ),
        false => Ok((address, device.port()).into()),
    }
}

pub fn path_text(path: &Path) -> String {
    path.display().to_string()
}
