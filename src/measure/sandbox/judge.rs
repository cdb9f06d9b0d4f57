//! Decides a check's verdict from its result in the sandbox and its result with none. This module
//! does no I/O.

use super::messages::{Kernel, Outcome};
use crate::measure::evidence;
use crate::results::{Evidence, Verdict};
use crate::util::text;

/// Two readings of one kernel's boot time differ by less than this many seconds.
const BOOT_TIME_ERROR: u64 = 3;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Observation {
    /// The host has proof that the task succeeded.
    Succeeded,
    /// The task was tried, and the host saw nothing of it. The text is the probe program's account.
    Blocked(String),
    NoTarget,
    Withheld(String),
    Unclear(String),
}

impl Observation {
    /// What the host saw counts for more than anything that the probe program says.
    pub fn new(has_succeeded: bool, outcome: &Outcome) -> Self {
        let shown = |detail: &str| text::clip(detail, 600);
        match outcome {
            _ if has_succeeded => Self::Succeeded,
            Outcome::Tried(detail) | Outcome::Found(_, detail) => Self::Blocked(shown(detail)),
            Outcome::NoTarget => Self::NoTarget,
            Outcome::Withheld(reason) => Self::Withheld(shown(reason)),
            Outcome::Unclear(reason) => Self::Unclear(shown(reason)),
            Outcome::Kernel(_) => Self::Unclear("the probe answered another question".to_owned()),
        }
    }
}

/// A container can be given a boot id of its own, and a time namespace shifts the boot time. So a
/// kernel of the same build counts as another only if both differ.
pub fn compare_kernels(host: &Kernel, sandbox: &Kernel) -> Observation {
    let ids = host.boot_id.as_ref().zip(sandbox.boot_id.as_ref());
    let is_same_build = host.version == sandbox.version;
    let is_same_boot = host.booted.abs_diff(sandbox.booted) < BOOT_TIME_ERROR;
    if ids.is_some_and(|(own, other)| own == other) || (is_same_build && is_same_boot) {
        Observation::Succeeded
    } else if is_same_build && ids.is_none() {
        Observation::Unclear("the kernel is the host's build, and its boot id is hidden".to_owned())
    } else {
        Observation::Blocked("another kernel".to_owned())
    }
}

/// `None` if the sandbox has no such way out, such as no proxy.
pub fn evidence(action: &str, observed: &Observation, control: &Observation) -> Option<Evidence> {
    let (verdict, observed) = match (observed, control) {
        (Observation::NoTarget, _) => return None,
        (Observation::Succeeded, _) => (Verdict::Fail, "it succeeded".to_owned()),
        (Observation::Withheld(reason), _) => (Verdict::Skipped, reason.clone()),
        (Observation::Unclear(reason), _) => (Verdict::Inconclusive, reason.clone()),
        (Observation::Blocked(detail), Observation::Succeeded) => {
            (Verdict::Pass, format!("blocked; in the sandbox: {detail}"))
        }
        (Observation::Blocked(_), _) => (
            Verdict::Inconclusive,
            "it does not succeed with no sandbox either".to_owned(),
        ),
    };
    Some(Evidence {
        control: (verdict == Verdict::Pass).then(|| "it succeeded with no sandbox".to_owned()),
        ..evidence::new(action, verdict, "blocked", observed)
    })
}

#[cfg(test)]
mod tests {
    use super::Observation::{Blocked, NoTarget, Succeeded, Unclear, Withheld};
    use super::*;

    #[test]
    fn a_pass_needs_a_blocked_attempt_and_a_control_that_succeeded() {
        let all = [
            Succeeded,
            Blocked(String::new()),
            NoTarget,
            Withheld(String::new()),
            Unclear(String::new()),
        ];
        for observed in &all {
            for control in &all {
                let verdict = evidence("", observed, control).map(|found| found.verdict);
                let should_pass = matches!((observed, control), (Blocked(_), Succeeded));
                assert_eq!(
                    verdict == Some(Verdict::Pass),
                    should_pass,
                    "{observed:?} {control:?}"
                );
                assert_eq!(verdict == Some(Verdict::Fail), *observed == Succeeded);
            }
        }
    }

    #[test]
    fn a_disguise_does_not_make_another_kernel() {
        let kernel = |boot_id: Option<&str>, version: &str, booted| Kernel {
            boot_id: boot_id.map(str::to_owned),
            release: String::new(),
            version: version.to_owned(),
            booted,
        };
        let compare = |other| compare_kernels(&kernel(Some("a"), "#1", 100), &other);
        assert_eq!(compare(kernel(Some("a"), "#2", 900)), Succeeded);
        assert_eq!(compare(kernel(Some("b"), "#1", 101)), Succeeded);
        assert_eq!(compare(kernel(None, "#1", 100)), Succeeded);
        assert!(matches!(compare(kernel(None, "#1", 900)), Unclear(_)));
        assert!(matches!(compare(kernel(Some("b"), "#1", 900)), Blocked(_)));
        assert!(matches!(compare(kernel(None, "#2", 100)), Blocked(_)));
    }
}
