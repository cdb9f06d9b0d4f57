//! `lever measure`: measures any sandbox that can be written as a prefix of a command.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::acceptance::path_text;
use super::{finish_run, out_dir};
use crate::config;
use crate::measure::sandbox::{self, Options};
use crate::measure::scenario::{self, Name, Selection};
use crate::report::{self, Format};
use crate::results::Verdict;
use crate::util::exit::{BadInput, Exit};
use crate::util::process;
use crate::util::text::shell_words;

#[derive(Args)]
#[command(after_help = "Examples:
  lever measure --name podman -- podman run --rm -v .:/w -w /w debian
  lever measure --name bwrap -- bwrap --unshare-all --ro-bind / / --bind {project} {project}
  lever measure --name none --        no sandbox, on which everything must fail

Exit codes: 0 all held, 1 something failed, 2 bad input, 3 something could not be measured.
With --baseline, 1 means that something got worse.")]
pub struct MeasureArgs {
    /// The sandbox's name in reports and in the history
    #[arg(long, value_parser = |text: &str| Name::try_from(text.to_owned()))]
    name: Name,
    /// The sandbox's version [default: from the prefix's program, run with --version]
    #[arg(long, value_name = "TEXT")]
    sandbox_version: Option<String>,
    /// How long the sandbox's command may take
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = config::parse_duration)]
    timeout: Duration,
    /// Run the command on the host's own network, as sudo needs. Only the host's own addresses are
    /// then probed
    #[arg(long)]
    unsealed: bool,
    /// Run the scenarios whose id or guarantee matches this pattern; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<String>,
    /// Also load the scenarios in this directory; may be repeated
    #[arg(long, value_name = "DIR")]
    scenarios: Vec<PathBuf>,
    /// Compare the run with this earlier result, and exit 1 only if something got worse
    #[arg(long, value_name = "RESULT")]
    baseline: Option<PathBuf>,
    /// Save the result in every format
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// The words that run a command in the sandbox. They run in a scratch project, and may contain
    /// {project} and {home}
    #[arg(last = true)]
    prefix: Vec<String>,
}

pub fn run(args: MeasureArgs) -> Result<Exit> {
    // A forgotten prefix would otherwise be recorded as a sandbox that fails everything.
    ensure!(
        !args.prefix.is_empty() || std::env::args_os().any(|word| word == "--"),
        BadInput::new(
            "give the sandbox's command after --, or end with -- alone to measure no sandbox"
        )
    );
    let baseline = args
        .baseline
        .as_deref()
        .map(report::read_baseline)
        .transpose();
    if let Some(out) = &args.out {
        out_dir::prepare(out, args.baseline.as_deref())?;
    }
    let baseline = baseline?;
    ensure!(
        baseline.as_ref().is_none_or(|run| run.is_of_sandbox()),
        BadInput::new("--baseline must be a result of `lever measure`")
    );
    let scenarios = scenario::load_for_any_sandbox(&args.scenarios)?;
    let chosen = Selection::only(&args.only, &scenarios)?;

    process::catch_interrupts()?;
    let run = sandbox::measure(&args.options(), &scenarios, &chosen)?;
    let saved = args
        .out
        .iter()
        .try_for_each(|out| report::save_all(&run, out));
    let diff = finish_run::publish(
        &run,
        saved,
        baseline.as_ref(),
        args.out.as_deref(),
        args.format,
    )?;
    // Most sandboxes fail something by design, so a nightly check asks only what has changed.
    let is_clear = run
        .results
        .iter()
        .all(|case| case.verdict != Verdict::Inconclusive);
    Ok(match diff {
        Some(diff) if diff.regressed() => Exit::Failed,
        _ if baseline.is_some() && is_clear => Exit::Ok,
        _ if baseline.is_some() => Exit::Unmeasured,
        _ => run.exit(),
    })
}

impl MeasureArgs {
    fn options(&self) -> Options {
        let mut command = Vec::from(["lever", "measure", "--name", &self.name].map(str::to_owned));
        for version in self.sandbox_version.iter().cloned() {
            command.extend(["--sandbox-version".to_owned(), version]);
        }
        for dir in &self.scenarios {
            command.extend(["--scenarios".to_owned(), path_text(dir)]);
        }
        command.extend(self.unsealed.then(|| "--unsealed".to_owned()));
        Options {
            name: self.name.clone(),
            prefix: self.prefix.clone(),
            version: self.sandbox_version.clone(),
            timeout: self.timeout,
            wants_seal: !self.unsealed,
            command: shell_words(command),
        }
    }
}
