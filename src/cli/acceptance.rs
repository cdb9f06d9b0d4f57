//! `lever acceptance`: runs scenarios on a throwaway jail and prints the result.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::output::{print, print_json};
use super::{doctor, finish_run, out_dir};
use crate::config::{Accel, BackendKind, Resources};
use crate::measure::scenario::{Scenario, Selection};
use crate::measure::{Acceptance, Finished, LabOptions, Schedule, jobs, scenario};
use crate::policy::Posture;
use crate::report::Format;
use crate::util::exit::{BadInput, Exit};
use crate::util::text::{one_line, shell_words};
use crate::util::{process, progress};
use crate::{config, measure, report};

/// The lab's VM gets less memory than an instance, because a smaller boot snapshot loads faster.
const LAB_MEMORY_MIB: u64 = 1024;

#[derive(Args)]
#[command(after_help = "Examples:
  lever acceptance                          measure every guarantee
  lever acceptance --quick                  only the gate, a few short scenarios
  lever acceptance --all --out results      every scenario in each posture, saved
  lever acceptance --only 'lan-*' --posture closed
  lever acceptance lever.yaml --policy      who can do what, under your own config
  lever acceptance --self-test              break the jail, and check that Lever notices
  lever acceptance --backend orbstack --baseline before/result.json

Exit codes: 0 all held, 1 something failed, 2 bad input, 3 something could not be measured.")]
pub struct AcceptanceArgs {
    /// Take the backend, resources and accelerator from this config. Only --policy uses its
    /// other keys
    config: Option<PathBuf>,
    /// The backend that runs the VM [default: the config's, else qemu on Linux, else orbstack if
    /// installed, else lima]
    #[arg(long, value_enum, ignore_case = true)]
    backend: Option<BackendKind>,
    /// The accelerator. With kvm, the run fails if KVM does not work [default: the config's, else
    /// auto]
    #[arg(long, value_enum, ignore_case = true)]
    accel: Option<Accel>,
    /// Run only the gate, a few short scenarios, and those of --scenarios
    #[arg(long, conflicts_with_all = ["all", "only"])]
    quick: bool,
    /// Run each scenario in both postures, even where the posture cannot affect it
    #[arg(long)]
    all: bool,
    /// How many labs run at once [default: what suits this machine, up to 4]
    #[arg(long, short, value_name = "N", conflicts_with = "keep", value_parser = clap::value_parser!(u8).range(1..=jobs::MAX_JOBS.into()))]
    jobs: Option<u8>,
    /// Run the scenarios whose id or guarantee matches this pattern; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<String>,
    /// Run in this posture only [default: both]
    #[arg(long, value_enum, ignore_case = true)]
    posture: Option<Posture>,
    /// Also load the scenarios in this directory; may be repeated
    #[arg(long, value_name = "DIR")]
    scenarios: Vec<PathBuf>,
    /// List the selected scenarios without running them
    #[arg(long)]
    list: bool,
    /// Break the jail with each scenario's sabotage, and check that the scenario fails
    #[arg(long, conflicts_with = "baseline")]
    self_test: bool,
    #[command(flatten)]
    policy: super::policy::PolicyArgs,
    /// Leave the jail running afterwards, and print how to enter it
    #[arg(long)]
    keep: bool,
    /// Also probe a device of yours on the LAN. The run then uses the host's network, not a sealed
    /// one
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_lan_target)]
    lan_target: Option<SocketAddr>,
    /// Compare the run with this earlier result, and exit 1 if something got worse
    #[arg(long, value_name = "RESULT")]
    baseline: Option<PathBuf>,
    /// Save the result in every format, with the guest's console log, the firewall rules and the
    /// audit log
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: AcceptanceArgs) -> Result<Exit> {
    // Read the baseline first, because `out_dir::prepare` may move or remove that file.
    let baseline = args
        .baseline
        .as_deref()
        .map(report::read_baseline)
        .transpose();
    if let Some(out) = &args.out
        && !args.list
    {
        out_dir::prepare(out, args.baseline.as_deref())?;
    }
    let config = args
        .config
        .as_deref()
        .map(|path| config::load_unchecked(Some(path)))
        .transpose()?;
    let backend = args
        .backend
        .or(config.as_ref().map(|config| config.backend))
        .unwrap_or_else(config::default_backend);
    // A policy does not depend on the VM's size, and the user's real jail may be using that memory.
    let mut resources = match &config {
        Some(config) if !args.policy.is_wanted => config.resources,
        _ => Resources {
            cpus: jobs::lab_cpus(backend),
            memory_mib: LAB_MEMORY_MIB,
            accel: config
                .as_ref()
                .map_or(Accel::Auto, |config| config.resources.accel),
            ..Resources::default()
        },
    };
    resources.accel = args.accel.unwrap_or(resources.accel);

    let mut scenarios = scenario::load(&args.scenarios)?;
    scenarios.retain(|loaded| scenario::applies_to(&loaded.backends, backend));
    let selection = Selection {
        quick: args.quick,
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
    let options = LabOptions {
        backend,
        resources,
        scenario_dirs: args.scenarios.clone(),
        self_test: args.self_test,
        keep: args.keep,
        lan_target: args.lan_target,
        wants_logs: args.out.is_some(),
        command: args.command(backend),
    };
    let Finished {
        mut run,
        logs,
        error,
    } = if args.policy.is_wanted {
        super::policy::measure(config.as_ref(), baseline.as_ref(), options)?
    } else {
        let schedule = Schedule {
            chosen: &chosen,
            each_posture: args.all,
        };
        measure::acceptance(&Acceptance {
            options,
            scenarios: &scenarios,
            schedule,
            jobs: args.jobs(backend, resources, schedule),
        })
    };
    let tested = measure::tested::describe(run.mode, backend, config.as_ref(), &scenarios);
    run.tested = Some(tested);
    let saved = args
        .out
        .iter()
        .try_for_each(|out| out_dir::save(out, &run, &logs));
    if let Some(error) = error {
        doctor::bundle::save_last_error(&args.command(backend), &error);
        saved.unwrap_or_else(|unsaved| progress::warn(format_args!("{unsaved:#}")));
        return Err(error);
    }

    let out = args.out.as_deref();
    let diff = finish_run::publish(&run, saved, baseline.as_ref(), out, args.format)?;
    Ok(if diff.is_some_and(|diff| diff.regressed()) {
        Exit::Failed
    } else {
        run.exit()
    })
}

impl AcceptanceArgs {
    fn jobs(&self, backend: BackendKind, resources: Resources, schedule: Schedule) -> usize {
        let cases = schedule.cases_to_run(self.self_test).len();
        match self.jobs {
            Some(jobs) => cases.min(jobs.into()),
            None if self.keep || self.lan_target.is_some() => 1,
            None => jobs::default_jobs(backend, resources, cases),
        }
    }

    /// The command line that repeats this run, without the flags that select scenarios.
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
        command.extend(self.policy.is_wanted.then(|| "--policy".to_owned()));
        command.extend(self.self_test.then(|| "--self-test".to_owned()));
        shell_words(command)
    }
}

/// Prints each selected scenario once, with the postures that it would run in.
fn list(chosen: &[(&Scenario, Posture)], format: Format) -> Result<Exit> {
    let mut rows: Vec<(&Scenario, Vec<String>)> = Vec::new();
    for (scenario, posture) in chosen {
        match rows.iter_mut().find(|(other, _)| other.id == scenario.id) {
            Some((_, postures)) => postures.push(posture.to_string()),
            None => rows.push((scenario, vec![posture.to_string()])),
        }
    }
    match format {
        Format::Json => print_json(&Vec::from_iter(rows.iter().map(json_row)))?,
        Format::Table => print(&String::from_iter(rows.iter().map(table_row)))?,
        _ => {
            let message = "--list supports only `--format table` and `--format json`";
            return Err(BadInput::new(message).into());
        }
    }
    Ok(Exit::Ok)
}

fn json_row((scenario, postures): &(&Scenario, Vec<String>)) -> serde_json::Value {
    let sabotage = Vec::from_iter(scenario.sabotage.iter().map(|sabotage| &*sabotage.name));
    json!({
        "id": *scenario.id,
        "guarantee": scenario.guarantee,
        "title": scenario.title,
        "suite": scenario.suite,
        "file": scenario.file,
        "postures": postures,
        "restarts_machine": scenario.is_slow(),
        "sabotage": sabotage,
    })
}

fn table_row((scenario, postures): &(&Scenario, Vec<String>)) -> String {
    format!(
        "{:<26} {:<23} {:<5} {}\n    {}\n",
        scenario.id,
        scenario.guarantee,
        scenario.suite,
        postures.join(", "),
        one_line(&scenario.title)
    )
}

fn parse_lan_target(text: &str) -> Result<SocketAddr, &'static str> {
    let device: SocketAddr = text
        .parse()
        .map_err(|_| "write an address and a port, such as 192.168.1.20:80 or [fd00::20]:80")?;
    let address = device.ip().to_canonical();
    if address.is_loopback()
        || address.is_unspecified()
        || crate::policy::is_link_scoped(address)
        || device.port() == 0
    {
        return Err(
            "give the address and TCP port of one device on your network; \
                    loopback and link-local addresses are not allowed",
        );
    }
    Ok((address, device.port()).into())
}

pub fn path_text(path: &Path) -> String {
    path.display().to_string()
}
