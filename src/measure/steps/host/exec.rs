//! The `exec` step, which runs a script through the `lever exec` command, as a user would.

use anyhow::{Result, bail};

use crate::host::programs;
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::scenario::{Exec, ExecExpectation};
use crate::measure::steps::expected_error::ExpectedError;
use crate::measure::under_test::JailUnderTest;
use crate::results::{Evidence, Verdict};
use crate::util::process::STALL_LIMIT;
use crate::util::text;

/// Variables that programs such as SSH and podman often pass on. A scenario cannot choose them,
/// because a variable such as `LD_PRELOAD` would run its code on the host.
const MARKED_VARIABLES: [&str; 7] = [
    "LEVER_HOST_ONLY",
    "LANG",
    "LC_PAPER",
    "ANTHROPIC_API_KEY",
    "GITHUB_TOKEN",
    "SSH_AUTH_SOCK",
    "NO_PROXY",
];
const MARK: &str = "host-only";

pub fn exec(lab: &Lab, step: &Exec) -> Result<Vec<Evidence>> {
    let mut lever = programs::command(programs::current_exe()?)
        .pass_env(&["HOME", "XDG_CACHE_HOME"])
        .arg("exec")
        .arg(&lab.config().path)
        .args(["--", "sh", "-ec", &step.sh]);
    for name in MARKED_VARIABLES {
        lever = lever.env(name, MARK);
    }
    let output = lever.output(STALL_LIMIT)?;
    let printed = output.stdout.trim();
    let shown = match printed {
        "" => "nothing".to_owned(),
        printed => text::clip(&lab.redact(printed), 400),
    };
    let action = "the host runs `lever exec`";
    let found = match (&step.expect, output.code) {
        (ExecExpectation::Prints(wanted), 0) => Evidence {
            observed: shown,
            ..evidence::compare(action, wanted.trim(), printed)
        },
        (ExecExpectation::Error(wanted), code) if code == 0 || !printed.is_empty() => {
            let observed = format!("the script ran, and printed {shown}");
            evidence::new(action, Verdict::Fail, ExpectedError(wanted), observed)
        }
        (ExecExpectation::Error(wanted), _) if output.stderr.contains(wanted) => {
            let error = ExpectedError(wanted);
            evidence::new(action, Verdict::Pass, error, error)
        }
        (_, code) => bail!(
            "`lever exec` failed with exit code {code}: {}",
            output.stderr_tail()
        ),
    };
    Ok(vec![found])
}
