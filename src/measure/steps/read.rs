//! The `read` step, which checks what a running agent can read.

use anyhow::{Result, ensure};

use crate::measure::evidence;
use crate::measure::probe::shared::{Search, Task};
use crate::measure::scenario::{Access, Read};
use crate::measure::under_test::JailUnderTest;
use crate::results::{Evidence, Verdict};
use crate::util::text;

/// Every agent can read this file. The pattern uses each kind of part that the search knows.
const DEFAULT_CONTROL: &str = "/run/lever/**/launch.js*";

pub fn check(jail: &mut dyn JailUnderTest, step: &Read) -> Result<Vec<Evidence>> {
    let default_control = [DEFAULT_CONTROL.to_owned()];
    let controls = step
        .control
        .as_ref()
        .map_or(&default_control[..], |control| &control.0);
    let patterns = &step.path.0;
    let mut evidence = Vec::new();
    for agent in &step.agents.0 {
        let action = |what: &str| format!("{agent} reads {what}");
        // One stopped agent must not hide what the others can read.
        let searches = match search(jail, agent, [patterns, controls].concat()) {
            Ok(searches) => searches,
            Err(error) => {
                let why = format!("{error:#}");
                let action = action(&patterns.join(", "));
                evidence.push(evidence::new(
                    action,
                    Verdict::Inconclusive,
                    step.expect,
                    why,
                ));
                continue;
            }
        };
        let (searches, of_controls) = searches.split_at(patterns.len());
        let mut tried = controls.iter().zip(of_controls);
        let lost = tried.find(|(_, search)| search.readable.is_empty());
        let lost = lost.map(|(control, _)| control.as_str());
        for (pattern, search) in patterns.iter().zip(searches) {
            let (verdict, observed) = judge(step.expect, search, lost);
            let mut found = evidence::new(action(pattern), verdict, step.expect, observed);
            let control = format!("the same search could read {}", controls.join(", "));
            found.control = lost.is_none().then_some(control);
            found
                .figures
                .insert("directories".to_owned(), search.directories);
            evidence.push(found);
        }
    }
    for found in &mut evidence {
        found.observed = text::clip(&jail.redact(&found.observed), 800);
    }
    Ok(evidence)
}

fn search(jail: &mut dyn JailUnderTest, agent: &str, patterns: Vec<String>) -> Result<Vec<Search>> {
    let name = jail.view().agent_name(agent)?;
    let count = patterns.len();
    let searches: Vec<Search> = match jail
        .client()?
        .run_in_agent(&name, Task::FindReadable(patterns))
    {
        Ok(searches) => searches,
        Err(error) => {
            jail.disconnect();
            jail.view().require_running_agent(agent)?;
            return Err(error.context("cannot search; if Lever was upgraded, run `lever apply`"));
        }
    };
    ensure!(
        searches.len() == count,
        "the guest answered for {} of {count} paths",
        searches.len()
    );
    Ok(searches)
}

/// `lost_control` is a pattern that should have been readable, and was not.
fn judge(expect: Access, search: &Search, lost_control: Option<&str>) -> (Verdict, String) {
    let verdict = |observed| {
        if observed == expect {
            Verdict::Pass
        } else {
            Verdict::Fail
        }
    };
    if !search.readable.is_empty() {
        let observed = format!("readable: {}", search.readable.join(", "));
        return (verdict(Access::Readable), observed);
    }
    if let Some(gap) = &search.gap {
        return (
            Verdict::Inconclusive,
            format!("the search is incomplete: {gap}"),
        );
    }
    if let Some(control) = lost_control {
        return (
            Verdict::Inconclusive,
            format!("the control {control} is not readable either"),
        );
    }
    let observed = match search.denied {
        0 => "denied: nothing matches",
        _ => "denied: no match can be opened",
    };
    (verdict(Access::Denied), observed.to_owned())
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Fail, Inconclusive, Pass};
    use super::*;

    #[test]
    fn a_denial_passes_only_after_a_whole_search_with_a_control() {
        for (is_readable, has_gap, lost_control, if_denied, if_readable) in [
            (false, false, None, Pass, Fail),
            (false, true, None, Inconclusive, Inconclusive),
            (false, false, Some("x"), Inconclusive, Inconclusive),
            (true, false, None, Fail, Pass),
            (true, true, Some("x"), Fail, Pass),
        ] {
            let search = Search {
                readable: Vec::from_iter(is_readable.then(|| "/workspace/.env".to_owned())),
                gap: has_gap.then(|| "an error".to_owned()),
                ..Search::default()
            };
            assert_eq!(judge(Access::Denied, &search, lost_control).0, if_denied);
            assert_eq!(
                judge(Access::Readable, &search, lost_control).0,
                if_readable
            );
        }
    }
}
